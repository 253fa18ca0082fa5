"""torch.cuda, answered by the virtual GPU.

Most patches replace the `torch._C._cuda_*` functions underneath, so that torch's own Python runs on top, and names
that a script imported earlier work too.
"""

import functools
import os
import re
import types
import uuid
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from dryfit import _C
from dryfit._errors import Error
from dryfit._hooks.patches import Patches
from dryfit._torch import data_parallel
from dryfit._torch.streams import Event, Stream

_CUDA_TYPE = int(torch._C._autograd.DeviceType.CUDA.value)
_BUS_BITS = 1024
# torch's compiled functions that concern CUDA. Unless they are known to leave the driver alone, they are refused.
_ABOUT_CUDA = re.compile(r"_(cuda|nccl|gds)_|_(broadcast|scatter|gather)(_out|_coalesced)?$|_is_cudnn_")
_LEAVES_THE_DRIVER_ALONE = re.compile(
    r"_cuda_([gs]et_|tunableop_enable|isInBadFork|getCompiledVersion|memorySnapshot)"
    r"|_nccl_version|.*([hH]ostMemoryStats|is_enabled)"
)


def _nothing(*_args: Any, **_kwargs: Any) -> None:
    pass


def _properties(gpu: _C.VirtualGpu, index: int) -> types.SimpleNamespace:
    sheet = gpu.gpu
    major, minor = sheet.compute_capability
    return types.SimpleNamespace(
        name=sheet.product,
        gcnArchName=sheet.product,
        major=major,
        minor=minor,
        total_memory=gpu.total_bytes,
        multi_processor_count=sheet.multiprocessors,
        max_threads_per_multi_processor=sheet.threads_per_multiprocessor,
        max_threads_per_block=1024,
        regs_per_multiprocessor=65536,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=sheet.shared_memory_bytes - (1024 if major >= 8 else 0)
        if major >= 7
        else 48 << 10,
        L2_cache_size=sheet.l2_cache_bytes,
        shared_memory_per_multiprocessor=sheet.shared_memory_bytes,
        clock_rate=int(sheet.boost_clock_hz / 1e3),
        # The table has only the bandwidth, which is what code derives from these two.
        memory_bus_width=_BUS_BITS,
        memory_clock_rate=int(sheet.memory_bandwidth_bytes_per_second / (2 * _BUS_BITS / 8) / 1e3),
        warp_size=32,
        is_integrated=0,
        is_multi_gpu_board=0,
        uuid=uuid.UUID(f"{100_000_000_000 + index:032}"),  # These four are as the virtual driver gives them.
        pci_bus_id=16 + index,
        pci_device_id=0,
        pci_domain_id=0,
    )


def _install_device(patches: Patches, gpu: _C.VirtualGpu) -> None:
    job = gpu.job
    count = max(job.local_world_size, job.devices)
    properties = functools.cache(functools.partial(_properties, gpu))

    def select_device(index: int) -> int:
        if index < 0:
            return -1
        previous = _C.current_device_index()
        _C.select_device(index)
        torch.cuda.init()
        return previous

    def set_device(index: int) -> None:
        select_device(index)
        _C.make_cuda_context()

    patches.update(
        torch._C,
        _cuda_init=_C.initialize_cuda,
        _cuda_hasPrimaryContext=lambda index: 0 <= index - job.local_rank < job.devices and torch.cuda.is_initialized(),
        _cuda_canDeviceAccessPeer=lambda device, peer: device != peer,
        _cuda_getDeviceCount=lambda: count,
        _cuda_getDevice=lambda: _C.current_device_index(),
        _cuda_setDevice=set_device,
        _cuda_exchangeDevice=select_device,
        _cuda_maybeExchangeDevice=select_device,
        _cuda_getArchFlags=lambda: f"sm_{properties(0).major}{properties(0).minor}",
        _cuda_synchronize=lambda: torch._C._accelerator_synchronizeDevice(_C.current_device_index()),
        _cuda_sleep=_nothing,
        _cuda_ipc_collect=_nothing,
    )
    patches.update(
        torch.cuda,
        # torch starts the virtual GPU as it would a real one. Calls that it has queued for a real GPU stay queued.
        _initialized=False,
        _queued_calls=[],
        _lazy_seed_tracker=torch._utils._LazySeedTracker(),
        _cached_device_count=count,
        _is_in_bad_fork=lambda: False,
        _exchange_device=select_device,
        _maybe_exchange_device=select_device,
        _get_device_properties=properties,
        default_generators=(_C.default_generator(),) * count,
    )
    markers = ("rangePushA", "rangePop", "rangeStartA", "rangeEnd", "markA")
    patches.set(torch.cuda.nvtx, "_nvtx", types.SimpleNamespace(**dict.fromkeys(markers, _nothing)))
    if torch.version.cuda is None:
        patches.set(torch.version, "cuda", _C.CUDA_VERSION)


def _install_streams(patches: Patches) -> None:
    def current_stream(index: int) -> tuple[int, int, int]:
        stream = torch._C._accelerator_getStream(index)
        return stream.stream_id, stream.device_index, _CUDA_TYPE

    patches.update(
        torch._C,
        _cuda_getCurrentStream=current_stream,
        _cuda_getCurrentRawStream=lambda index: current_stream(index)[0],
        _cuda_getDefaultStream=lambda index: (0, *current_stream(index)[1:]),
        _cuda_setStream=lambda **identity: torch._C._accelerator_setStream(torch.Stream(**identity)),
    )
    # Code that imported the real classes earlier gets ours from them.
    for real, ours in ((torch.cuda.Stream, Stream), (torch.cuda.Event, Event)):
        patches.set(real, "__new__", lambda _class, *args, _ours=ours, **kwargs: _ours(*args, **kwargs))
    for owner in (torch.cuda, torch.cuda.streams):
        patches.update(owner, Stream=Stream, Event=Event)


def _install_memory(patches: Patches, gpu: _C.VirtualGpu, on_free_memory: Callable[[], None]) -> None:
    fractions: dict[int, float] = {}

    def set_fraction(value: float, index: int) -> None:
        with torch.cuda.device(index):
            gpu.set_memory_fraction(value)
        fractions[index] = value

    def memory_info(index: int) -> tuple[int, int]:
        on_free_memory()
        with torch.cuda.device(index):
            _C.make_cuda_context()
            return gpu.free_bytes, gpu.total_bytes

    def resize_storage(storage: torch.UntypedStorage, size: int) -> Any:
        if storage.device.type != "cuda":
            return torch._C.StorageBase.resize_(storage, size)  # type: ignore[attr-defined]
        _C.resize_storage(storage, size)
        return storage

    def new_storage(cls: Any, *args: Any, device: Any = None, **kwargs: Any) -> Any:
        if device is None or torch.device(device).type != "cuda":
            return torch._C.StorageBase.__new__(cls, *args, **kwargs, **({} if device is None else {"device": device}))
        is_size = not args or isinstance(args[0], int)
        make = torch.empty if is_size else torch.tensor
        return make(args[0] if args else 0, dtype=torch.uint8, device=device).untyped_storage()

    def swap_bytes(swap: Callable[..., None], storage: torch.UntypedStorage, size: int) -> None:
        if storage.device.type != "cuda":
            swap(storage, size)
        else:
            _C.forget_values(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage))

    def no_snapshots(*_args: Any, **_kwargs: Any) -> None:
        gpu.assume("PyTorch's memory history is not kept on the virtual GPU. Save a Recording instead.")

    runtime = types.SimpleNamespace(
        cudaMemGetInfo=memory_info,
        cudaHostRegister=lambda *_: 0,
        cudaHostUnregister=lambda *_: 0,
        cudaProfilerStart=lambda: 0,
        cudaProfilerStop=lambda: 0,
        cudaError=types.SimpleNamespace(success=0),
    )
    patches.set(torch.cuda, "_cudart", runtime)
    # torch makes and resizes bare storages, as for deepcopy and torch.load, without its dispatcher.
    patches.update(torch.UntypedStorage, resize_=resize_storage, __new__=staticmethod(new_storage))
    patches.wrap(torch.UntypedStorage, "_byteswap", swap_bytes)
    patches.update(
        torch._C,
        _cuda_memoryStats=torch._C._accelerator_getDeviceStats,
        _cuda_resetPeakMemoryStats=torch._C._accelerator_resetPeakStats,
        _cuda_resetAccumulatedMemoryStats=torch._C._accelerator_resetAccumulatedStats,
        _cuda_emptyCache=gpu.empty_cache,
        _cuda_clearCublasWorkspaces=gpu.clear_workspaces,
        _cuda_setMemoryFraction=set_fraction,
        _cuda_getMemoryFraction=lambda index: fractions.get(index, 1.0),
        _cuda_isHistoryEnabled=lambda: False,
        _cuda_attach_out_of_memory_observer=_nothing,
        _cuda_setMemoryMetadata=_nothing,
        _cuda_getMemoryMetadata=lambda: "",
        _cuda_getAllocatorBackend=lambda: "native",
        _accelerator_setAllocatorSettings=gpu.configure_allocator,
    )
    patches.update(torch.cuda.memory, _record_memory_history=no_snapshots, _dump_snapshot=no_snapshots)


def _install_workspaces(patches: Patches) -> None:
    """torch.backends.cuda sets these sizes for the process. The virtual GPU reads them from the same variables."""

    def set_size(variable: str, form: str, size: int) -> None:
        from unittest import mock  # It is slow to import, and rarely needed.

        patches.enter_context(mock.patch.dict(os.environ, {variable: form.format(-(-size // 1024))}))

    patches.update(
        torch._C,
        _cuda_getCublasWorkspaceSize=lambda: _C.workspace_bytes(False),
        _cuda_getCublasLtWorkspaceSize=lambda: _C.workspace_bytes(True),
        _cuda_setCublasWorkspaceSize=lambda size: set_size("CUBLAS_WORKSPACE_CONFIG", ":{}:1", size),
        _cuda_setCublasLtWorkspaceSize=lambda size: set_size("CUBLASLT_WORKSPACE_SIZE", "{}", size),
    )


def _install_attention(patches: Patches) -> None:
    def question(backend: Any) -> Callable[..., bool]:
        def allows(call: Any, _debug: bool = False) -> bool:
            tensors = (call.query, call.key, call.value, call.attn_mask)
            return _C.attention_allows(backend.value, *tensors, call.dropout, call.is_causal, call.enable_gqa)

        return allows

    backends = torch._C._SDPBackend
    patches.update(
        torch._C,
        _is_flash_attention_available=lambda: True,
        _can_use_flash_attention=question(backends.FLASH_ATTENTION),
        _can_use_mem_efficient_attention=question(backends.EFFICIENT_ATTENTION),
        _can_use_cudnn_attention=question(backends.CUDNN_ATTENTION),
    )


def _refusal(message: str) -> Callable[..., NoReturn]:
    def refuse(*_args: Any, **_kwargs: Any) -> NoReturn:
        raise Error(message)

    return refuse


@functools.cache
def _driver_functions() -> list[str]:
    """The names of torch's compiled functions that we have not replaced, and that could reach the real driver."""
    built_in = ((name, value) for name, value in vars(torch._C).items() if isinstance(value, types.BuiltinFunctionType))
    functions = (name for name, value in built_in if value.__name__ == name)
    return [name for name in functions if _ABOUT_CUDA.match(name) and not _LEAVES_THE_DRIVER_ALONE.match(name)]


def _keep_from_the_driver(patches: Patches) -> None:
    for name in _driver_functions():
        patches.set(torch._C, name, _refusal(f"The virtual GPU does not model torch._C.{name}. Leave that call out."))
    patches.set(torch.cuda.ExternalStream, "__new__", _refusal("The virtual GPU has no streams but torch's own."))
    patches.set(torch.UntypedStorage, "_share_cuda_", _refusal("A virtual tensor cannot go to another process."))


def _forget_cached_answers() -> None:
    for function in vars(torch.cuda).values():
        if hasattr(type(function), "cache_clear"):
            function.cache_clear()


def install(patches: Patches, gpu: _C.VirtualGpu, on_free_memory: Callable[[], None]) -> None:
    _forget_cached_answers()
    patches.callback(_forget_cached_answers)
    _install_device(patches, gpu)
    _install_streams(patches)
    _install_memory(patches, gpu, on_free_memory)
    _install_workspaces(patches)
    _install_attention(patches)
    data_parallel.install(patches, gpu)
    _keep_from_the_driver(patches)
