"""Kernels that bypass torch's dispatcher: compiled graphs and CUDA extensions."""

import functools
import itertools
import os
import sys
import traceback
import types
from typing import Any

import torch

from dryfit import _C, _errors, _rules
from dryfit._imports import ImportHooks
from dryfit._patches import Patches
from dryfit._tensors import tensors_in

RUNS_EAGERLY = "torch.compile runs eagerly. Compiled code fuses operations, and usually needs less memory and time."
_CUDA_LIBRARIES = (b"libcudart.so", b"libc10_cuda.so", b"libtorch_cuda.so")
_HEADER_BYTES = 4 << 20  # A shared library names the ones it needs near its start.


def _run_eagerly(patches: Patches, gpu: _C.VirtualGpu, imports: ImportHooks) -> None:
    compile_function = torch.compile

    @functools.wraps(compile_function)
    def compile_nothing(model: Any = None, **_settings: Any) -> Any:
        if model is None:
            return compile_nothing
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
        caller = next(itertools.filterfalse(_errors.is_ours, files), __file__)
        if not _errors.is_plumbing(caller) or isinstance(model, torch.nn.Module):
            gpu.assume(RUNS_EAGERLY)
        return compile_function(model, backend="eager")

    def set_stance(frames: Any) -> None:
        patches.callback(frames._set_stance, frames._set_stance(frames.DynamoStance("force_eager")))

    patches.set(torch, "compile", compile_nothing)
    imports.after("torch._dynamo.eval_frame", set_stance)
    patches.enter_context(torch.jit.optimized_execution(False))  # TorchScript's fuser would compile CUDA code.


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


def install(patches: Patches, gpu: _C.VirtualGpu, imports: ImportHooks) -> None:
    _run_eagerly(patches, gpu, imports)
    _catch_extensions(patches, imports)
