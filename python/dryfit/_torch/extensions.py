"""CUDA extensions, whose kernels bypass torch's dispatcher."""

import functools
import os
import types
from typing import Any

import torch

from dryfit import _C, _errors, _rules
from dryfit._hooks.imports import ImportHooks
from dryfit._hooks.patches import Patches
from dryfit._tensors import tensors_in

_CUDA_LIBRARIES = (b"libcudart.so", b"libc10_cuda.so", b"libtorch_cuda.so")
_HEADER_BYTES = 4 << 20  # A shared library names the ones it needs near its start.


@functools.cache
def _links_cuda(path: str) -> bool:
    if _errors.is_plumbing(path) or path == _C.__file__ or not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        header = file.read(_HEADER_BYTES)
    return any(library in header for library in _CUDA_LIBRARIES)


def _catch_extensions(patches: Patches, imports: ImportHooks) -> None:
    def guarded(name: str, function: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            if any(map(_C.is_virtual, tensors_in((args, kwargs)))):
                return _rules.run_raw_kernel("CUDA", name, args, kwargs)
            return function(*args, **kwargs)

        return call

    def guard(module: Any) -> None:
        if _links_cuda(module.__file__):
            for name, function in list(vars(module).items()):
                if isinstance(function, types.BuiltinFunctionType):
                    patches.set(module, name, guarded(f"{module.__name__}.{name}", function))

    imports.after_each_extension(guard)


def install(patches: Patches, imports: ImportHooks) -> None:
    patches.enter_context(torch.jit.optimized_execution(False))  # TorchScript's fuser would compile CUDA code.
    _catch_extensions(patches, imports)
