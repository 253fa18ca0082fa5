"""torch's FSDP, in both versions: what its memory is for, and sharding quickly among many ranks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from dryfit._libraries import Library

if TYPE_CHECKING:
    import torch

    from dryfit._torch import Front

library = Library("torch", newest_known="2.16")
_FSDP2 = "torch.distributed.fsdp._fully_shard"


class _Chunks(Sequence["torch.Tensor"]):
    """FSDP cuts each parameter for every rank and keeps one piece. This makes only those that are asked for."""

    def __init__(self, tensor: torch.Tensor, num_chunks: int, dim: int) -> None:
        self._tensor, self._count, self._dim = tensor, num_chunks, dim

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        length = self._tensor.size(self._dim)
        size = -(-length // self._count)
        start = range(self._count)[index] * size
        if start >= length > 0:
            return self._tensor.new_empty(0)
        return self._tensor.narrow(self._dim, start, min(size, length - start))


def _label_after(front: Front, owner: Any, name: str, category: str, pick: Callable[..., torch.Tensor]) -> None:
    """Labels the tensor that `pick` takes from a function's result and arguments."""
    from dryfit import _C

    def labelling(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        front.gpu.label(pick(result, *args, **kwargs), getattr(_C.Category, category))
        return result

    front.patches.wrap(owner, name, labelling)


@library.on_gpu(f"{_FSDP2}._fsdp_collectives")
def _label_flat_buffers(front: Front, module: Any) -> None:
    from dryfit import _C

    _C.run_own_kernels("fsdp::")
    _label_after(front, module.DefaultAllGather, "__call__", "workspace", lambda *_, output_tensor, **__: output_tensor)
    _label_after(
        front, module.DefaultReduceScatter, "__call__", "workspace", lambda *_, input_tensor, **__: input_tensor
    )


@library.on_gpu(f"{_FSDP2}._fsdp_param")
def _shard_quickly(front: Front, module: Any) -> None:
    front.patches.wrap(module, "_chunk_with_empty", lambda _chunk, *args, **kwargs: _Chunks(*args, **kwargs))


def _label_gathered_parameters(front: Front, module: Any) -> None:
    _label_after(front, module, "alloc_storage", "parameters", lambda _, tensor: tensor)


for _module in ("_fsdp_param", "_fsdp_param_group"):
    library.on_gpu(f"{_FSDP2}.{_module}")(_label_gathered_parameters)


@library.on_gpu("torch.distributed.fsdp._flat_param")
def _label_flat_parameters(front: Front, module: Any) -> None:
    _label_after(front, module, "_alloc_storage", "parameters", lambda _, tensor, _size: tensor)


@library.on_gpu("torch.distributed.fsdp._runtime_utils")
def _label_flat_gradients(front: Front, module: Any) -> None:
    _label_after(front, module, "_get_reduce_scatter_tensors", "workspace", lambda tensors, *_: tensors[0])
