"""Gives modules their weights back when the virtual GPU closes: `model.cuda()` would otherwise lose them."""

import weakref
from typing import Any

import torch
from torch import nn

from dryfit import _C
from dryfit._hooks.patches import Patches
from dryfit._tensors import modules_in


class _HostState:
    """A module's own tensors, as they were before it first moved."""

    def __init__(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)
        self._buffers = {name: buffer for name, buffer in module._buffers.items() if _is_on_host(buffer)}
        self._parameters = {
            name: (parameter, parameter.data, None if parameter.grad is None else parameter.grad.data)
            for name, parameter in module._parameters.items()
            if parameter is not None and _is_on_host(parameter)
        }

    def holds_weights(self) -> bool:
        return bool(self._parameters or self._buffers)

    def restore(self) -> None:
        if (module := self.module()) is None:
            return
        for name, buffer in self._buffers.items():
            if _is_emptied(module._buffers.get(name)):
                module._buffers[name] = buffer
        for name, (parameter, data, gradient) in self._parameters.items():
            if _is_emptied(parameter) or _is_emptied(module._parameters.get(name)):
                parameter.grad = None
                parameter.data = data
                parameter.grad = gradient
                module._parameters[name] = parameter


def _is_emptied(tensor: torch.Tensor | None) -> bool:
    """Whether it has lost its contents, by moving to the virtual GPU or back from it."""
    if tensor is None or tensor.layout != torch.strided:
        return False
    is_plain_host = tensor.is_cpu and type(tensor) in (torch.Tensor, nn.Parameter)
    return _C.is_virtual(tensor) or (is_plain_host and not _C.has_contents(tensor.untyped_storage()))


def _is_on_host(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and tensor.is_cpu and not nn.parameter.is_lazy(tensor)


class Moves:
    def __init__(self, patches: Patches) -> None:
        self.restores = True
        self._states: dict[int, _HostState] = {}
        apply = nn.Module._apply

        def remembering_apply(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            known = self._states.get(id(module))
            if self.restores and (known is None or known.module() is not module):
                self._states[id(module)] = _HostState(module)
            return apply(module, *args, **kwargs)

        patches.set(nn.Module, "_apply", remembering_apply)
        patches.callback(self._restore)

    def were_on_host(self, model: nn.Module) -> bool:
        return bool(self._states) and any(state.holds_weights() for state in self._states_of(model))

    def give_back(self, model: nn.Module) -> None:
        for state in self._states_of(model):
            state.restore()

    def _states_of(self, model: nn.Module) -> list[_HostState]:
        known = ((module, self._states.get(id(module))) for _, module in modules_in(model))
        return [state for module, state in known if state is not None and state.module() is module]

    def _restore(self) -> None:
        while self._states:
            self._states.popitem()[1].restore()
