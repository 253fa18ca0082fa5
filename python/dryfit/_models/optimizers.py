"""Runs the optimizers that exist only in Python, from the source that `fit` prints."""

import inspect
import types
from typing import Any

import torch

from dryfit._models.libraries import require_imports
from dryfit._tensors import tensors_in

_RATE = 1e-3


def _step(optimizer: torch.optim.Optimizer) -> None:
    """It skips the hooks by which a script's steps are found, because here the C++ library marks the steps."""
    inspect.unwrap(type(optimizer).step, stop=lambda step: not getattr(step, "hooked", False))(optimizer)


class LibraryOptimizer:
    def __init__(self, source: str, parameters: list[tuple[str, torch.Tensor]]) -> None:
        model = types.SimpleNamespace(named_parameters=lambda: parameters, parameters=dict(parameters).values)
        names: dict[str, Any] = {"model": model, "torch": torch, "lr": _RATE}
        with require_imports("--optimizer"):
            exec(compile(source, __file__, "exec"), names)
        made = names["optimizers"] if "optimizers" in names else [names["optimizer"]]
        self._optimizers = list(made.values() if isinstance(made, dict) else made)
        self._owners = {
            parameter: optimizer
            for optimizer in self._optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
        }
        names.clear()  # Its functions refer back to it, which would keep the model until the next collection.

    def update(self, parameter: torch.Tensor | None = None) -> None:
        for optimizer in self._optimizers if parameter is None else [self._owners[parameter]]:
            _step(optimizer)

    def state_of(self, parameter: torch.Tensor) -> list[torch.Tensor]:
        return list(tensors_in(self._owners[parameter].state.get(parameter)))
