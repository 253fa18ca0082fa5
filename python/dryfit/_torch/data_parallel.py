"""What nn.DataParallel needs: the copies of torch/csrc/cuda/comm.cpp, and replicas that run in turn."""

import contextlib
import importlib
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dryfit import _C
from dryfit._hooks.patches import Patches


def _broadcast_out(tensor: Tensor, copies: Sequence[Tensor]) -> Sequence[Tensor]:
    for source, copy in zip([tensor, *copies], copies, strict=False):  # Along a ring, as NCCL does.
        copy.copy_(source, non_blocking=True)
    return copies


def _broadcast(tensor: Tensor, devices: Sequence[int]) -> list[Tensor]:
    own = tensor.get_device()
    _C.connect_cards(len(devices))
    copies = [tensor if index == own else tensor.new_empty(tensor.shape, device=index) for index in devices]
    _broadcast_out(tensor, [copy for copy in copies if copy is not tensor])
    return copies


def _buckets(tensors: Sequence[Tensor], bucket_bytes: int) -> Iterator[list[int]]:
    """The places of tensors of one dtype. A bucket is closed by the tensor that fills it."""
    places: dict[torch.dtype, list[int]] = {}
    sizes: dict[torch.dtype, int] = {}
    for place, tensor in enumerate(tensors):
        places.setdefault(tensor.dtype, []).append(place)
        sizes[tensor.dtype] = sizes.get(tensor.dtype, 0) + tensor.nbytes
        if sizes[tensor.dtype] >= bucket_bytes:
            del sizes[tensor.dtype]
            yield places.pop(tensor.dtype)
    yield from places.values()


def _broadcast_coalesced(tensors: Sequence[Tensor], devices: Sequence[int], bucket_bytes: int) -> list[list[Tensor]]:
    if any(tensor.get_device() != devices[0] for tensor in tensors):
        raise RuntimeError(f"All tensors must be on devices[0]: {devices[0]}")
    results = [list(tensors) for _ in devices]
    for places in _buckets(tensors, bucket_bytes):
        bucket = [tensors[place] for place in places]
        copies = _broadcast(torch._utils._flatten_dense_tensors(bucket), devices)
        for result, flat in zip(results[1:], copies[1:], strict=True):
            for place, part in zip(places, torch._utils._unflatten_dense_tensors(flat, bucket), strict=True):
                result[place] = part.data
    return results


def _on_stream(streams: Sequence[Any] | None, place: int) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.stream(streams[place] if streams else None)


def _scatter(tensor: Tensor, devices: Sequence[int], sizes: list[int] | None, dim: int, streams: Any) -> list[Tensor]:
    chunks = list(tensor.split(list(sizes), dim) if sizes else tensor.chunk(len(devices), dim))
    for place, chunk in enumerate(chunks):
        with _on_stream(streams, place):
            chunks[place] = chunk.to(devices[place], non_blocking=True)
    return chunks


def _scatter_out(tensor: Tensor, parts: Sequence[Tensor], dim: int, streams: Any) -> Sequence[Tensor]:
    for place, chunk in enumerate(tensor.split([part.size(dim) for part in parts], dim)):
        with _on_stream(streams, place):
            parts[place].copy_(chunk, non_blocking=True)
    return parts


def _gather_out(parts: Sequence[Tensor], whole: Tensor, dim: int) -> Tensor:
    for part, chunk in zip(parts, whole.split([part.size(dim) for part in parts], dim), strict=True):
        if part.shape != chunk.shape:
            raise RuntimeError(f"Input tensor has invalid shape {list(part.shape)}, but expected {list(chunk.shape)}")
        chunk.copy_(part, non_blocking=whole.is_cuda)
    return whole


def _gather(parts: Sequence[Tensor], dim: int, destination: int | None) -> Tensor:
    shape = list(parts[0].shape)
    shape[dim] = sum(part.size(dim) for part in parts)
    device = "cuda" if destination is None else "cpu" if destination == -1 else f"cuda:{destination}"
    is_channels_last = all(torch._prims_common.suggest_memory_format(part) == torch.channels_last for part in parts)
    layout = torch.channels_last if is_channels_last else torch.contiguous_format
    return _gather_out(parts, torch.empty(shape, dtype=parts[0].dtype, device=device, memory_format=layout), dim)


def _reduce(inputs: Sequence[Tensor], output: Tensor, root: int, *_how: Any) -> None:
    """NCCL's ring takes no memory, and about as long as one copy once all the cards are ready."""
    for each in inputs:
        torch.cuda.current_stream(output.device).wait_stream(torch.cuda.current_stream(each.device))
    output.copy_(inputs[root - 1])
    _C.forget_values(output)


class _InTurn:
    """Runs at once what a thread would. The virtual GPU follows only one module and autograd history at a time."""

    def __init__(self, target: Callable[..., None], args: tuple[Any, ...]) -> None:
        self._target, self._args = target, args

    def start(self) -> None:
        self._target(*self._args)

    def join(self) -> None:
        pass


def install(patches: Patches, gpu: _C.VirtualGpu) -> None:
    def label_replicas(broadcast: Any, tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
        gpu.assume_throughout("DataParallel's replicas are launched one after another, where real threads take turns.")
        replicas = broadcast(tensors, *args, **kwargs)
        for copies in replicas[1:]:
            for tensor, copy in zip(tensors, copies, strict=True):
                gpu.label(
                    copy, _C.Category.parameters if isinstance(tensor, torch.nn.Parameter) else _C.Category.buffers
                )
        return replicas

    for function in (_broadcast, _broadcast_out, _broadcast_coalesced, _scatter, _scatter_out, _gather, _gather_out):
        patches.set(torch._C, function.__name__, function)
    patches.set(torch._C, "_nccl_reduce", _reduce)
    patches.wrap(importlib.import_module("torch.nn.parallel.replicate"), "_broadcast_coalesced_reshape", label_replicas)
    threads = types.SimpleNamespace(Lock=threading.Lock, Thread=_InTurn)
    patches.set(importlib.import_module("torch.nn.parallel.parallel_apply"), "threading", threads)
