"""Leaves large weights without contents when a script builds or loads them on the host."""

import functools
import os
import zipfile
from typing import Any

import torch
from torch import nn

from dryfit import _C, _weight_files
from dryfit._hooks.patches import Patches
from dryfit._hooks.process import Process
from dryfit._tensors import tensors_in
from dryfit._torch import Front


def _empty_parameter(_module: nn.Module, _name: str, parameter: nn.Parameter | None) -> None:
    if parameter is not None and not nn.parameter.is_lazy(parameter):
        _C.leave_without_contents(parameter)


def without_contents(shape: Any, dtype: torch.dtype) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if not _C.leave_without_contents(tensor):
        # Small tensors do get read. One is safe to divide by, and zero is a valid index.
        (tensor.view(torch.uint8) if dtype == torch.float4_e2m1fn_x2 else tensor).fill_(int(dtype.is_floating_point))
        _C.leave_without_contents(tensor, True)
    return tensor


def forget_all(model: Any) -> Any:
    """Marks every weight as without contents, small ones too, in a model whose checkpoint was not loaded."""
    for tensor in model.state_dict().values():
        _C.leave_without_contents(tensor, True)
    return model


def _guard_initialisers(patches: Patches) -> None:
    """These two compute on ordinary temporaries, so they would not notice that the weight has no contents."""
    for name in ("_no_grad_trunc_normal_", "orthogonal_"):
        original = getattr(nn.init, name)

        def initialise(tensor: torch.Tensor, *args: Any, _original: Any = original, **kwargs: Any) -> Any:
            is_empty = tensor.is_cpu and not _C.has_contents(tensor.untyped_storage())
            return tensor if is_empty else _original(tensor, *args, **kwargs)

        patches.set(nn.init, name, initialise)


def _count_as_read(tensor: torch.Tensor) -> None:
    """We map a file that a real run reads into memory. Untouched pages of the same size and lifetime count for it."""
    if tensor.is_cpu and torch._C._has_storage(tensor):
        storage = tensor.untyped_storage()
        if "_as_read" not in vars(storage):
            vars(storage)["_as_read"] = torch.empty(storage.nbytes(), dtype=torch.uint8, device="cpu")


def _empty_weights(path: Any, loaded: Any) -> None:
    """A checkpoint may hold several state dicts, and data beside them."""
    if isinstance(loaded, dict):
        tensors = {name: value for name, value in loaded.items() if isinstance(name, str) and torch.is_tensor(value)}
        for name in _weight_files.weights_among(path, {name: each.numel() for name, each in tensors.items()}):
            _C.leave_without_contents(tensors[name])
        for value in loaded.values():
            _empty_weights(path, value)


def _guard_load(process: Process, patches: Patches) -> None:
    load = torch.load

    @functools.wraps(load)
    def load_lightly(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_mappable = isinstance(f, (str, os.PathLike)) and zipfile.is_zipfile(f)
        is_light = is_mappable and _weight_files.is_large(f)
        loaded = load(f, map_location, *args, **({**kwargs, "mmap": True} if is_light else kwargs))
        if is_light:
            _empty_weights(f, loaded)
            for tensor in () if kwargs.get("mmap") else tensors_in(loaded):
                _count_as_read(tensor)
        if isinstance(f, (str, os.PathLike)) and isinstance(loaded, dict):
            again = {**kwargs, "mmap": is_mappable}
            process.checkpoints.update(dict.fromkeys(loaded, lambda name: load(f, "cpu", *args, **again)[name]))
        return loaded

    for owner in (torch, torch.serialization):
        patches.set(owner, "load", load_lightly)


def _watch_reads(process: Process, patches: Patches) -> None:
    """These read a tensor's memory directly. The virtual GPU notices every other way."""

    def read(original: Any, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if tensor.is_cpu and torch._C._has_storage(tensor) and not _C.has_contents(tensor.untyped_storage()):
            process.made_up()
        return original(tensor, *args, **kwargs)

    for name in ("numpy", "tolist", "__dlpack__"):
        patches.wrap(torch.Tensor, name, read)


def install(process: Process, front: Front) -> None:
    front.patches.enter_context(nn.modules.module.register_module_parameter_registration_hook(_empty_parameter))
    _guard_initialisers(front.patches)
    _guard_load(process, front.patches)
    _watch_reads(process, front.patches)
