"""A made-up checkpoint is empty, so any code that renames or converts its keys passes. The model that loads it gets
weights of its own shapes."""

import os
from typing import Any

import torch
from torch import nn

from dryfit._hooks.process import Process
from dryfit._torch import Front
from dryfit._torch.weights import without_contents


class AnyWeights(dict[Any, Any]):
    """It also stands for each of its parts, such as `checkpoint["model"]` or `checkpoint["epoch"]`."""

    def __missing__(self, _key: object) -> "AnyWeights":
        return self

    def __index__(self) -> int:
        return 0

    def __add__(self, other: Any) -> Any:
        return other

    def pop(self, key: object, *default: Any) -> Any:
        return super().pop(key, *(default or (self,)))


def _weight_like(own: torch.Tensor, device: torch.device) -> torch.Tensor:
    if hasattr(own, "device_mesh"):  # A DTensor's shard is on its GPU.
        return torch.empty_like(own, device="cuda")
    return without_contents(own.shape, own.dtype).to(device)


def install(process: Process, front: Front) -> None:
    places = [torch.device("cpu")]

    def load(original: Any, /, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        if process.has_made_up_weights and isinstance(f, str | os.PathLike):
            os.path.exists(f)  # In a made-up folder, asking makes it.
        loaded = original(f, map_location, *args, **kwargs)
        if not (process.has_made_up_weights and type(loaded) is dict and not loaded):
            return loaded
        places[0] = torch.device(map_location if isinstance(map_location, str | torch.device) else "cpu")
        return AnyWeights()

    def load_state_dict(original: Any, model: nn.Module, /, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        if not process.has_made_up_weights or (len(state_dict) and not isinstance(state_dict, AnyWeights)):
            return original(model, state_dict, *args, **kwargs)
        made: dict[int, torch.Tensor] = {}
        weights = model.state_dict(keep_vars=True)
        for name, own in weights.items():
            if name not in state_dict and isinstance(own, torch.Tensor) and not nn.parameter.is_lazy(own):
                weights[name] = made[id(own)] = made[id(own)] if id(own) in made else _weight_like(own, places[0])
        weights.update(state_dict)  # The script may have added real ones.
        if isinstance(state_dict, AnyWeights):  # Like a real checkpoint's, they live for as long as it does.
            vars(state_dict).setdefault("loaded", []).append(weights)
        return original(model, weights, *args, **kwargs)

    def resume_optimizer(original: Any, optimizer: Any, /, state_dict: Any) -> None:
        if not isinstance(state_dict, AnyWeights):
            original(optimizer, state_dict)

    for owner in (torch, torch.serialization):
        front.patches.wrap(owner, "load", load)
    front.patches.wrap(nn.Module, "load_state_dict", load_state_dict)
    front.patches.wrap(torch.optim.Optimizer, "load_state_dict", resume_optimizer)
