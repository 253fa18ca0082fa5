"""Calls through ctypes, which get bare pointers in place of tensors."""

import ctypes
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch

from dryfit import _C, _rules
from dryfit._hooks.patches import Patches
from dryfit._tensors import tensors_in
from dryfit._torch.extensions import links_cuda

# As in src/driver/contract.h. No real memory can lie there.
_VIRTUAL_POINTERS = range(1 << 61, (1 << 61) + (1 << 52))


def _number(argument: Any) -> Any:
    if isinstance(argument, ctypes._Pointer):
        argument = ctypes.cast(argument, ctypes.c_void_p)
    return argument.value if isinstance(argument, ctypes._SimpleCData) else argument


def has_virtual_pointer(arguments: Sequence[Any]) -> bool:
    return any(type(number) is int and number in _VIRTUAL_POINTERS for number in map(_number, arguments))


def with_tensors(arguments: Sequence[Any], caller: FrameType) -> list[Any]:
    """The arguments as plain numbers, with each pointer replaced by the caller's tensor that starts there, if any."""
    with torch._C.DisableTorchFunction():
        tensors = {
            value.data_ptr(): value
            for value in caller.f_locals.values()
            if isinstance(value, torch.Tensor) and torch._C._has_storage(value) and value.numel()
        }
    return [tensors.get(number, number) if type(number) is int else number for number in map(_number, arguments)]


def install(patches: Patches) -> None:
    call_for_real = ctypes._CFuncPtr.__call__  # type: ignore[attr-defined]

    def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        name, library = getattr(function, "__name__", "ctypes function"), (function._objects or {}).get("0")
        runs = _C.has_virtual_driver() and not _rules.has_rule(name) and links_cuda(str(getattr(library, "_name", "")))
        if not runs and not has_virtual_pointer(args):
            return call_for_real(function, *args, **kwargs)
        given = with_tensors(args, sys._getframe(1))
        if runs:
            return _C.call_extension(
                name, lambda *_: call_for_real(function, *args, **kwargs), tuple(given), {}, tensors_in
            )
        result = _rules.run_raw_kernel("ctypes", name, given, kwargs)
        return 0 if result is None and function.restype else result  # C says "no error" with 0.

    def guard(function_type: Any) -> None:
        function_type.__call__ = call
        patches.callback(delattr, function_type, "__call__")

    def load(original: Any, library: ctypes.CDLL, /, *args: Any, **kwargs: Any) -> None:
        original(library, *args, **kwargs)
        guard(library._FuncPtr)

    for function_type in ctypes._CFuncPtr.__subclasses__():  # type: ignore[attr-defined]
        if function_type.__name__ == "_FuncPtr":  # Each library that is loaded has a class of this name.
            guard(function_type)
    patches.wrap(ctypes.CDLL, "__init__", load)
