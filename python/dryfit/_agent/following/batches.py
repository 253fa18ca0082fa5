"""What is known of one loader's batches, so that they need not be read again."""

import copy
import math
import random
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, dataloader

from dryfit import _C

# Sizes this close count as one, so that a varying number of labels beside a fixed image is no reason to read on.
_ALIKE = 1.02
# A largest size that comes this often is a limit, such as that of truncation.
_TIMES_AT_A_LIMIT = 8
_MOST_KEPT = 512
_ROWS_TRIED = 32
_LARGE_BYTES = 256 << 10


def _is_large(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.nbytes >= _LARGE_BYTES


def _copy_with(batch: Any, tensors: dict[int, Any]) -> Any:
    if type(batch) in (list, tuple):
        return type(batch)([_copy_with(each, tensors) for each in batch])
    return tensors[id(batch)] if id(batch) in tensors else copy.deepcopy(batch, tensors)


class Batch(NamedTuple):
    """Memory follows the elements in most layers, and the pairs of positions in attention."""

    value: Any
    elements: int
    pairs: int
    sizes: list[int]
    tensors: list[torch.Tensor]

    @property
    def group(self) -> tuple[int, ...]:
        return *self.sizes[:1], *(round(math.log(max(each, 1), _ALIKE)) for each in (self.elements, self.pairs))

    @property
    def work(self) -> int:
        """In rows, of which an image counts for many."""
        dense = (each for each in self.tensors if each.layout == torch.strided)
        size = sum(each.nbytes for each in dense if each.is_floating_point() or each.dtype == torch.uint8)
        return 8 + (self.sizes[0] if self.sizes else 0) + size // 1024

    def kept(self) -> "Batch":
        """A copy whose large tensors take no memory."""
        tensors = [
            torch.empty_like(each, pin_memory=each.is_pinned()) if _is_large(each) else _clone(each)
            for each in self.tensors
        ]
        value = _copy_with(self.value, dict(zip(map(id, self.tensors), tensors, strict=True)))
        return self._replace(value=value, tensors=tensors)

    def again(self) -> Any:
        """A copy for the script, which may take it apart."""
        for each in filter(_is_large, self.tensors):
            _C.leave_without_contents(each)
        return _copy_with(
            self.value, {id(each): each.detach() if _is_large(each) else _clone(each) for each in self.tensors}
        )


def _clone(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone().pin_memory() if tensor.is_pinned() else tensor.clone()


class Batches:
    def __init__(self, skipper: _C.Skipper) -> None:
        self.order: list[tuple[int, ...]] = []
        """The group of each batch that was read."""
        self.kept: dict[tuple[int, ...], Batch] | None = {}
        """The largest of each group. None if they cannot be kept."""
        self.work = 0
        self.is_complete = False
        self._skipper = skipper
        self._most = (0, 0)
        self._times_at_most = 0
        self._has_hidden_rows: bool | None = None

    def measure(self, value: Any) -> Batch:
        return Batch(value, *self._skipper.measure(value))

    def add(self, value: Any) -> Batch:
        batch = self.measure(value)
        if batch.elements > _ALIKE * self._most[0] or batch.pairs > _ALIKE * self._most[1]:
            self._times_at_most = 0
        self._most = (max(batch.elements, self._most[0]), max(batch.pairs, self._most[1]))
        self._times_at_most += _ALIKE * batch.elements >= self._most[0] and _ALIKE * batch.pairs >= self._most[1]
        self.work += batch.work
        self.order.append(group := batch.group)
        if self.kept is not None and (group not in self.kept or batch.elements > self.kept[group].elements):
            self._keep(self.kept, batch)
        return batch

    def _keep(self, kept: dict[tuple[int, ...], Batch], batch: Batch) -> None:
        try:
            if len(kept) < _MOST_KEPT and all(each.is_cpu for each in batch.tensors):
                kept[batch.group] = batch.kept()
                return
        except Exception:  # Whatever a user's class raises. Its batches will be read each time.
            pass
        self.kept = None

    @property
    def vary(self) -> bool:
        return self._times_at_most < len(self.order) - 1  # The last batch of a pass may be short.

    @property
    def have_a_limit(self) -> bool:
        return self._times_at_most >= _TIMES_AT_A_LIMIT

    @property
    def end_in_the_largest_row(self) -> bool:
        """A short last batch has it, so that a full one of a shuffled pass may be larger than all."""
        kept = self.kept or {}
        rows = {group: each.elements / max(each.sizes[0] if each.sizes else 1, 1) for group, each in kept.items()}
        last = rows.pop(self.order[-1], 0) if self.order and self.order.count(self.order[-1]) == 1 else 0
        return bool(rows) and last > _ALIKE * max(rows.values())

    def largest(self) -> list[Batch]:
        kept = list((self.kept or {}).values())
        most = (max(kept, key=lambda each: each.elements), max(kept, key=lambda each: each.pairs)) if kept else ()
        return list({id(each): each for each in most}.values())

    def fetch(self, loader: DataLoader[Any], rows: list[int]) -> Batch | None:
        """A batch of these rows, read in this process. None if the data set does not allow that."""
        is_batched = loader._auto_collation
        try:
            fetcher = dataloader._DatasetKind.create_fetcher(
                loader._dataset_kind, loader.dataset, is_batched, loader.collate_fn, False
            )
            return self.measure(_C.call_untraced(fetcher.fetch, rows if is_batched else rows[0]))
        except Exception:
            return None

    def hide_larger_rows(self, loader: DataLoader[Any]) -> bool:
        """Tries some rows from all over the data, which may be sorted by size."""
        if self._has_hidden_rows is None:
            count, largest = len(loader.dataset), self.largest()[0]  # type: ignore[arg-type]
            rows = [count - 1, *random.Random(0).choices(range(count), k=_ROWS_TRIED)]
            row_limit = (
                _ALIKE * largest.elements / (largest.sizes[0] if loader._auto_collation and largest.sizes else 1)
            )
            tried = (self.fetch(loader, [row]) for row in rows)
            self._has_hidden_rows = any(each is None or each.elements > row_limit for each in tried)
        return self._has_hidden_rows
