"""Triton: a driver that only describes the card, and launches that are recorded and do nothing."""

import gc
import inspect
import types
from typing import Any

import torch
from torch._library import custom_ops

from dryfit import _C, _errors, _rules
from dryfit._torch import Front
from dryfit._torch.triton_source import Accesses, source_of

_accesses_by_function: dict[object, Accesses] = {}  # Hashing a kernel itself would compile its dependencies.


class _Compiled:
    """What a launch or a warm-up returns. Callers size their grids by its figures, and those take no memory."""

    n_regs, n_spills = 32, 0
    metadata = types.SimpleNamespace(shared=1, num_warps=4, num_ctas=1)

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def _init_handles(self) -> None:
        pass

    def __getitem__(self, _grid: Any) -> Any:
        return lambda *args, stream=None: _launch(self._kernel, *args)


def _launch(kernel: Any, /, *args: Any, grid: Any = None, warmup: Any = None, **kwargs: Any) -> _Compiled:

    while not inspect.isfunction(kernel.fn):  # Autotuners and heuristics wrap the kernel.
        kernel = kernel.fn
    if not warmup:
        if (accesses := _accesses_by_function.get(kernel.fn)) is None:
            accesses = _accesses_by_function[kernel.fn] = Accesses(source_of(kernel))
        given = {**dict(zip(kernel.arg_names, args, strict=False)), **kwargs}
        _rules.run_triton_kernel(_rules.full_name(kernel), kernel.fn.__name__, args, kwargs, given, accesses)
    return _Compiled(kernel)


def record_launch(_front: Front, _original: Any, /, *args: Any, **kwargs: Any) -> _Compiled:
    return _launch(*args, **kwargs)


def skip_autotuning(front: Front, _original: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> _Compiled:
    tuner.best_config = tuner.configs[0]  # Some callers read their block sizes from it.
    if len(tuner.configs) > 1 and tuner.restore_value:
        front.gpu.assume_throughout("Uncounted: the copies of tensors that Triton holds while it tunes a kernel.")
    return _launch(tuner, *args, **kwargs)


def _launches_kernels(function: Any, seen: set[int]) -> bool:
    """Whether it names a Triton kernel, or a function outside torch that does."""
    if hasattr(type(function), "warmup"):
        return True
    if not inspect.isfunction(function) or id(function) in seen:
        return False
    seen.add(id(function))
    named = [value for cell in function.__closure__ or () for value in gc.get_referents(cell)]  # One may be empty.
    if not _errors.is_plumbing(function.__code__.co_filename):
        names = function.__code__.co_names
        named += map(function.__globals__.get, names)
        named += [vars(each).get(name) for each in named if type(each) is types.ModuleType for name in names]
    return any(_launches_kernels(each, seen) for each in named)


def run_operators_that_launch_kernels(front: Front, _module: Any) -> None:
    """A custom operator's own code then runs in place of its fake kernel, so its temporaries and launches count."""

    def look_at(operator: Any) -> None:
        if _launches_kernels(operator._init_fn, set()):
            _C.run_own_kernels(operator._qualname)

    def define(original: Any, operator: Any, /, *args: Any, **kwargs: Any) -> None:
        original(operator, *args, **kwargs)
        look_at(operator)

    for operator in list(custom_ops.OPDEFS.values()):
        look_at(operator)
    front.patches.wrap(custom_ops.CustomOpDef, "__init__", define)


def _device_properties(device: int) -> dict[str, int]:

    card = torch.cuda.get_device_properties(device)
    return {
        "max_shared_mem": card.shared_memory_per_block_optin,
        "max_num_regs": card.regs_per_multiprocessor,
        "multiprocessor_count": card.multi_processor_count,
        "warpSize": card.warp_size,
        "sm_clock_rate": card.clock_rate,
        "mem_clock_rate": card.memory_clock_rate,
        "mem_bus_width": card.memory_bus_width,
    }


def describe_the_card(front: Front, module: Any) -> None:
    """The driver's Python asks torch about the card. Only its utilities are compiled against the real driver."""
    utilities = types.SimpleNamespace(get_device_properties=_device_properties)
    front.patches.set(module, "CudaUtils", lambda: utilities)
    front.patches.set(module.CudaDriver, "is_active", staticmethod(lambda: True))
