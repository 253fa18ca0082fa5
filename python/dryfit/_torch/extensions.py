"""CUDA extensions, whose kernels bypass torch's dispatcher."""

import functools
import os
import types
from importlib import machinery
from typing import Any

import torch

from dryfit import _C, _errors, _rules
from dryfit._hooks.imports import ImportHooks
from dryfit._hooks.patches import Patches
from dryfit._tensors import tensors_in

# The last two are in the names of torch's CUDA functions, which a library may use without naming their files.
_CUDA_LIBRARIES = (
    b"libcudart.",
    b"libcuda.so",
    b"libc10_cuda.so",
    b"libtorch_cuda.so",
    b"_ZN3c104cuda",
    b"_ZN2at4cuda",
)
_HEADER_BYTES = 4 << 20  # A shared library names the ones it needs near its start.


@functools.cache
def links_cuda(path: str) -> bool:
    if _errors.is_plumbing(path) or path == _C.__file__ or not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        header = file.read(_HEADER_BYTES)
    return any(library in header for library in _CUDA_LIBRARIES)


def _is_part_of(value: Any, name: str) -> bool:
    """For a class or a module."""
    return value.__module__ == name if isinstance(value, type) else str(value.__name__).startswith(f"{name}.")


def note_fallback(gpu: _C.VirtualGpu, name: str, verb: str) -> None:
    gpu.assume(
        f"The extension {name} could not be {verb} here, so any fallback ran in its place. Where it works, the memory "
        "and the time differ."
    )


def _catch_extensions(patches: Patches, imports: ImportHooks) -> None:
    def guarded(name: str, function: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            if _C.has_virtual_driver() and not _rules.has_rule(name):
                return _C.call_extension(name, function, args, kwargs, tensors_in)
            if any(map(_C.is_virtual, tensors_in((args, kwargs)))):
                return _rules.run_raw_kernel("CUDA", name, args, kwargs)
            return function(*args, **kwargs)

        return call

    def guard_all(owner: Any, prefix: str) -> None:
        for name, value in list(vars(owner).items()):
            is_method = type(value).__name__ == "instancemethod" and not name.startswith(("_pybind11", "__hash__"))
            if is_method or (isinstance(value, types.BuiltinFunctionType) and not isinstance(owner, type)):
                patches.set(
                    owner, name, guarded(f"{prefix}.{name}", getattr(value, "__func__", value) if is_method else value)
                )
            elif isinstance(value, type | types.ModuleType) and _is_part_of(value, prefix):
                guard_all(value, f"{prefix}.{name}")

    def guard(module: Any) -> None:
        if links_cuda(module.__file__):
            guard_all(module, module.__name__)

    imports.after_each_extension(guard)


def install(patches: Patches, gpu: _C.VirtualGpu, imports: ImportHooks) -> None:
    def load(original: Any, loader: Any, spec: Any) -> Any:
        try:
            return original(loader, spec)
        except ImportError:
            if links_cuda(loader.path):
                note_fallback(gpu, loader.name, "loaded")
            raise

    patches.enter_context(torch.jit.optimized_execution(False))  # TorchScript's fuser would compile CUDA code.
    patches.wrap(machinery.ExtensionFileLoader, "create_module", load)
    _catch_extensions(patches, imports)
