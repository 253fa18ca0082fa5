"""bitsandbytes: its CUDA back end runs and allocates for real, on a stand-in for its compiled library."""

import functools
import importlib
import math
import re
import sys
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from dryfit import _C
from dryfit._errors import Error
from dryfit._torch import Front, foreign
from dryfit._torch.packing import Packed


class _Kernel(NamedTuple):
    """Its fields are positions among the C function's arguments."""

    writes: tuple[int, ...]
    kind: str = "elementwise"
    matrix: tuple[int, ...] = ()
    reads_them_too: bool = False


_KERNELS = {
    r"cquantize_blockwise": _Kernel((2, 3)),
    r"cdequantize_blockwise": _Kernel((3,)),
    r"cgemm_4bit_inference": _Kernel((7,), "matmul", matrix=(1, 0, 2)),
    r"cgemm_4bit": _Kernel((6,), "matmul", matrix=(8, 9, 10)),
    r"cigemmlt": _Kernel((6,), "matmul", matrix=(2, 3, 1)),
    r"cint8_vector_quant": _Kernel((1, 2), "reduction"),
    r"cdequant_mm_int32": _Kernel((3,)),
    r"c\w+32bit_grad": _Kernel((1, 2, 3, 4), reads_them_too=True),
    r"c\w+_8bit_blockwise_grad": _Kernel((0, 2, 3, 13, 14), reads_them_too=True),
    r"cfill": _Kernel((0,)),
    r"c_mul": _Kernel((0,), reads_them_too=True),
}
_ONLY_FOR_MANAGED_MEMORY = ("cfill", "c_mul")
_NO_OUTLIERS = (
    "8-bit layers meet no outliers. Real ones add a few columns of 16-bit input to each layer, and a second product."
)


@functools.cache
def _kernel_named(name: str) -> _Kernel:
    for pattern, kernel in _KERNELS.items():
        if re.match(pattern, name):
            return kernel
    raise Error(f"dryfit does not know bitsandbytes' kernel {name}. Use its Linear4bit, Linear8bitLt or optimizers.")


class _Function:
    """One function of the compiled library. With tensors on the host, the real one runs."""

    def __init__(self, name: str, real: Any) -> None:
        self._name = name
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __call__(self, *arguments: Any) -> Any:
        if not (foreign.has_virtual_pointer(arguments) or self._name.startswith(_ONLY_FOR_MANAGED_MEMORY)):
            return self._real(*arguments)
        kernel, given = _kernel_named(self._name), foreign.with_tensors(arguments, sys._getframe(1))
        tensors = {position: value for position, value in enumerate(given) if hasattr(value, "nbytes")}
        writes = [tensors[position] for position in kernel.writes if position in tensors]
        reads = [tensors[position] for position in tensors if kernel.reads_them_too or position not in kernel.writes]
        work = _C.Work(
            kind=kernel.kind,
            matrix=[given[position] for position in kernel.matrix],
            dtype=reads[0].dtype if kernel.matrix else None,
            bytes_moved=sum(tensor.nbytes for tensor in (*reads, *writes)),  # Paged state looks like a host tensor.
        )
        _C.record_kernel(self._name[1:], work, reads, writes)
        return 0


class _CompiledLibrary:
    def __init__(self, real: Any) -> None:
        self._real = real
        self._managed: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        real = getattr(self._real, name)
        found = vars(self)[name] = _Function(name, real) if callable(real) else real
        return found

    def get_context(self) -> int:
        return 0

    def cprefetch(self, *_arguments: Any) -> None:
        pass

    def cget_managed_ptr(self, size: Any) -> int:
        """Host memory that nothing touches, so it takes none. Like the real library, this never frees it."""
        self._managed.append(torch.empty(size.value, dtype=torch.uint8, device="cpu"))
        return int(self._managed[-1].data_ptr())


def replace_compiled_calls(front: Front, module: Any) -> None:

    # If the package was imported while there was no GPU, it has left its CUDA back end out.
    backend = importlib.import_module("bitsandbytes.backends.cuda.ops")
    _C.run_own_kernels("bitsandbytes::")
    compiled = _CompiledLibrary(module.cextension.lib)
    for owner in (backend, module.functional):
        front.patches.set(owner, "lib", compiled)
    front.patches.set(module.functional, "name2qmap", {})  # It keeps tensors on the GPU.
    front.patches.set(module.functional.CUBLAS_Context, "_instance", None)
    front.patches.set(module.functional.GlobalPageManager, "_instance", None)
    # The back end looked these up as it was imported.
    if hasattr(backend, "_get_raw_stream"):
        front.patches.set(backend, "_get_raw_stream", torch._C._cuda_getCurrentRawStream)
    for table, suffix in (
        ("str2optimizer32bit", "32bit_grad"),
        ("str2optimizer8bit_blockwise", "_8bit_blockwise_grad"),
    ):
        functions = {
            rule: tuple(_Function(f"c{rule}{suffix}", real) for real in for_each_dtype)
            for rule, for_each_dtype in getattr(backend, table).items()
        }
        front.patches.set(backend, table, functions)


def describe_packed_weights(front: Front, module: Any) -> None:

    def scales_of(state: Any) -> list[Any]:
        own = [] if state is None else [state.absmax, state.code, state.offset, *scales_of(state.state2)]
        return [tensor for tensor in own if hasattr(tensor, "is_cuda")]

    def four_bits(weight: Any) -> Packed | None:
        state = getattr(weight, "quant_state", None) if isinstance(weight, module.Params4bit) else None
        return None if state is None else Packed(math.prod(state.shape), scales_of(state))

    def eight_bits(weight: Any) -> Packed | None:
        has_scales = isinstance(weight, module.Int8Params) and weight.SCB is not None
        return Packed(weight.numel(), [weight.SCB]) if has_scales else None

    front.packing.readers += [four_bits, eight_bits]


def assume_no_outliers(front: Front, original: Any, layer: Any) -> None:
    if layer.state.threshold > 0 and layer.weight.is_cuda:
        front.gpu.assume(_NO_OUTLIERS)
    original(layer)


def load_without_contents(
    _front: Front, load: Any, cls: Any, /, data: Any, quantized_stats: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    """A 4-bit checkpoint keeps each weight's shape as JSON inside a tensor. The layer and the scales tell it too."""
    layer, key = kwargs.get("module"), next((key for key in quantized_stats if "bitsandbytes__" in key), None)
    if layer is None or key is None or _C.known_values(quantized_stats[key]) is not None:
        return load(cls, data, quantized_stats, *args, **kwargs)
    stats = {name.rpartition(".")[2]: value for name, value in quantized_stats.items() if name != key}
    shape = (layer.out_features, layer.in_features)
    stats |= {
        "quant_type": key.rpartition("__")[2],
        "blocksize": 1 << round(math.log2(math.prod(shape) / stats["absmax"].numel())),
        "dtype": "float16" if layer.compute_dtype == torch.float16 else "bfloat16",
        "shape": shape,
    }
    if "nested_absmax" in stats:
        stats |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": 0}
    return load(cls, data, stats, *args, **kwargs)


def report_paged_state(front: Front, module: Any) -> None:
    """The driver moves managed memory to the host when the card is full, so it cannot be what runs a card out."""

    gpu, said = front.gpu, set()

    def report(optimizer: Any, *_arguments: Any) -> None:
        if not (isinstance(optimizer, module.Optimizer8bit) and optimizer.is_paged) or "too large" in said:
            return
        paged = optimizer.page_mng.paged_tensors
        if not paged or (len(optimizer.state) == 1 and front.steps.done < 2):  # Others, one a parameter, may follow.
            return
        for tensor in paged if "counted" not in said else ():
            _C.leave_without_contents(tensor, True)
        said.add("counted")
        size = sum(tensor.nbytes for tensor in paged)
        text = f"The paged optimizer keeps {size / 2**20:,.0f} MiB of state in managed memory, outside these figures."
        if size <= gpu.total_bytes - gpu.gpu.context_bytes - gpu.peak_reserved_bytes:
            gpu.assume(f"{text} It stays on the card while there is room.")
        else:
            said.add("too large")
            gpu.warn(
                f"{text} The card has no room for it all, so it moves to the host and back, which slows each step."
            )

    front.patches.enter_context(register_optimizer_step_post_hook(report))
