"""CUDA graphs and private memory pools. torch's `graph`, `make_graphed_callables` and graph trees run on top."""

import inspect
import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch

from dryfit import _C
from dryfit._hooks.patches import Patches
from dryfit._torch.steps import StepFinder

Handle = tuple[int, int]  # torch names a pool by two numbers. Ours is the second.
_pool_numbers = itertools.count(1)


def _new_handle() -> Handle:
    return 0, next(_pool_numbers)


class _PoolHolder:
    _gpu: _C.VirtualGpu | None = None
    id: Handle

    def _hold(self, pool: Handle) -> None:
        self._gpu, self.id = _C.current_gpu(), pool
        _C.hold_pool(pool[1])

    def _release(self) -> None:
        gpu, self._gpu = self._gpu, None
        if gpu is not None and gpu is _C.current_gpu():
            _C.release_pool(self.id[1])

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_exiting():  # By then this module's names may be gone.
            self._release()


class MemPool(_PoolHolder):
    allocator_device = None

    def __init__(self, allocator: Any = None, use_on_oom: bool = False, no_split: bool = False) -> None:
        self._hold(_new_handle())
        if self._gpu and (allocator is not None or use_on_oom or no_split):
            self._gpu.assume("A MemPool's own allocator and options are ignored: it acts as a plain private pool.")


class CUDAGraph(_PoolHolder):
    steps: StepFinder
    capturing: "CUDAGraph | None" = None

    def __init__(self, *_args: Any, **_kwargs: Any) -> None:
        self._graph: _C.CapturedGraph | None = None
        self._on_replay: list[Callable[[], None]] = []

    def capture_begin(self, pool: Any = None, *_args: Any, **_kwargs: Any) -> None:
        self._random_state = [torch.empty(1, dtype=torch.long, device="cuda") for _ in ("seed", "offset")]
        _C.begin_capture()
        self._hold(getattr(pool, "id", pool) or _new_handle())
        _C.enter_pool(self.id[1])
        CUDAGraph.capturing, self.steps.captured_work = self, self._on_replay

    def capture_end(self) -> None:
        self._graph = _C.end_capture()
        _C.leave_pool(self.id[1])
        CUDAGraph.capturing = self.steps.captured_work = None

    def replay(self) -> None:
        if self._graph is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        _C.replay_graph(self._graph)
        for callback in self._on_replay:
            callback()

    def reset(self) -> None:
        self._graph, self._random_state = None, []
        self._release()

    def pool(self) -> Handle:
        return self.id

    @staticmethod
    def get_currently_capturing_graph() -> "CUDAGraph | None":
        return CUDAGraph.capturing

    def _change_nothing(self, *_args: Any, **_kwargs: Any) -> None:
        pass

    instantiate = register_generator_state = enable_debug_mode = debug_dump = _retain_pool = _change_nothing


def _enter_pool(_device: int, pool: Handle) -> None:
    _C.hold_pool(pool[1])
    _C.enter_pool(pool[1])


def _tensor_on(metadata: dict[str, Any], storage: torch.UntypedStorage) -> torch.Tensor:
    return _C.tensor_on(storage, metadata["dtype"], metadata["size"], metadata["stride"], metadata["storage_offset"])


def install(patches: Patches, steps: StepFinder) -> None:
    pools = {
        "_cuda_beginAllocateCurrentThreadToPool": _enter_pool,
        "_cuda_beginAllocateToPool": _enter_pool,
        "_cuda_endAllocateToPool": lambda _device, pool: _C.leave_pool(pool[1]),
        "_cuda_releasePool": lambda _device, pool: _C.release_pool(pool[1]),
    }
    capture = {"_cuda_isCurrentStreamCapturing": lambda: _C.is_capturing(), "_graph_pool_handle": _new_handle}
    patches.update(torch.cuda.memory, **pools)
    patches.update(torch.cuda.graphs, **capture)
    patches.update(
        torch._C,
        **pools,
        **capture,
        _cuda_getCheckpointState=lambda _device, pool: _C.pool_state(pool[1]),
        _cuda_setCheckpointPoolState=lambda _device, state, _stale, owners: _C.restore_pool(state, owners),
        _cuda_cudaCachingAllocator_raw_delete=lambda pointer: _C.free_restored_block(pointer),
        _cuda_checkPoolLiveAllocations=lambda *_: True,  # It only checks torch's own bookkeeping.
        _construct_storage_from_data_pointer=lambda pointer, _device, size: _C.storage_at(pointer, size),
        _construct_CUDA_Tensor_From_Storage_And_Metadata=_tensor_on,
        _has_Standard_Deleter=lambda storage: _C.owns_memory(storage),
        _free_And_Remove_DeleterFn=lambda storage: _C.disown_memory(storage),
    )
    patches.create(CUDAGraph, "steps", steps)
    patches.set(torch.cuda.graph, "default_capture_stream", None)
    if "enable_annotations" in inspect.signature(torch.cuda.graph).parameters:  # They would ask the driver.
        patches.force(torch.cuda.graph, "__init__", enable_annotations=False)
    # Code that imported the real classes earlier gets ours from them.
    for module, ours in ((torch.cuda.graphs, CUDAGraph), (torch.cuda.memory, MemPool)):
        real = getattr(module, ours.__name__)
        patches.set(real, "__new__", lambda _class, *args, _ours=ours, **kwargs: _ours(*args, **kwargs))
        for owner in (torch.cuda, module):
            patches.set(owner, ours.__name__, ours)
