"""Notices an update that is written by hand: after a backward pass, something changes the weights that it reached."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from dryfit import _C


def _leaves(outputs: Any, skipped_weights: Callable[[], list[Any]]) -> list[torch.Tensor]:
    waiting = [output.grad_fn for output in outputs if isinstance(output, torch.Tensor)]
    seen, leaves = set(), []
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            if node.name() == "torch::autograd::AccumulateGrad":
                leaves.append(node.variable)  # type: ignore[attr-defined]
            elif node.name() == _C.STAND_IN_NAME:
                leaves += skipped_weights()
    return [leaf for leaf in leaves if type(leaf) in (torch.Tensor, torch.nn.Parameter) and torch._C._has_storage(leaf)]


def _state(weight: torch.Tensor) -> tuple[int, ...]:
    """A write through `.data` leaves the version as it is, but the virtual GPU counts it."""
    return weight._version, weight.untyped_storage()._cdata, _C.write_count(weight)


class ManualUpdates:
    def __init__(self, on_update: Callable[[], None]) -> None:
        self._on_update = on_update
        self._weights: list[tuple[weakref.ref[torch.Tensor], tuple[int, ...]]] = []
        self._hook: Any = None

    def watch(self, outputs: Any, skipped_weights: Callable[[], list[Any]]) -> None:
        """Looks again when the next module is called, or else before the next backward pass."""
        self.forget()
        self._weights = [(weakref.ref(leaf), _state(leaf)) for leaf in _leaves(outputs, skipped_weights)]
        self._hook = torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: self.check())

    def has_happened(self) -> bool:
        changed = [_state(weight) != state for reference, state in self._weights if (weight := reference()) is not None]
        # If all are gone, new tensors have taken their place.
        return any(changed) or (bool(self._weights) and not changed)

    def check(self) -> None:
        if not self._weights:
            return
        self._remove_hook()
        if self.has_happened():
            self.forget()
            self._on_update()

    def forget(self) -> None:
        self._remove_hook()
        self._weights = []

    def _remove_hook(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None
