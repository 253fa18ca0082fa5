"""Reads a DataLoader's batches while that tells something new, and then serves ones like them."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader, IterableDataset

from dryfit import _C
from dryfit._agent.following.batches import Batch, Batches

if TYPE_CHECKING:
    from dryfit._agent.following.follower import Follower

# Budgets are in rows, so that a slow host reads what a fast one does.
_ROWS_TO_TRUST_A_LIMIT = 250_000
_ROWS_READ_AGAIN, _VARYING_ROWS_READ_AGAIN = 100_000, 1_000_000
_ROWS_FOR_A_WORKER = 5_000


def _length(loader: DataLoader[Any]) -> int:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return 0


class _Source:
    """One loader, over all its passes."""

    def __init__(self, skipper: _C.Skipper) -> None:
        self.batches = Batches(skipper)
        self.record = _C.LoaderPass()
        self.computes = False
        """Whether models are called while it is read. Any other pass may be preparing data, and is left alone."""
        self.was_read = False
        """Whether some pass has shown all its sizes."""
        self.sample: Any = None
        """What its first row was like after the last pass, if later ones are to be served."""


class Pass:
    """Stands in front of a loader's iterator."""

    def __init__(self, loaders: Loaders, loader: DataLoader[Any], source: _Source, real: Iterator[Any] | None) -> None:
        self._loaders, self._follower, self._loader, self._source = loaders, loaders.follower, loader, source
        self._real, self._batches = real, source.batches
        self._length = _length(loader)
        self._loop = self._follower.chronicle.begin_pass(self._length) if self._length else None
        self._given = self._given_early = 0
        self._calls, self._backward_passes = self._follower.calls_made, self._follower.steps.backward_passes
        self._first_step = self._follower.steps.done
        self._largest: Iterator[Batch] | None = None

    def __del__(self) -> None:
        if self._loop is not None:
            self._loop.batches_left = None

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_real"), name)

    def __iter__(self) -> Pass:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._real is not None and not self._follower.is_own_thread():
            return next(self._real)
        self._source.computes |= self._given > 0 and self._follower.calls_made > self._calls
        self._source.record.trains |= self._given > 0 and self._follower.steps.backward_passes > self._backward_passes
        loop = self._loop
        has_begun = self._given > 0 or self._real is None
        if self._largest is None and has_begun and self._follower.chronicle.has_shortened and self._source.computes:
            self._largest = self._bring_largest_forward()
        if self._largest is not None and (batch := next(self._largest, None)):
            self._given_early += 1
            return batch.again()
        try:
            if loop is not None and loop.is_shortened:
                raise StopIteration
            value = self._take()
        except StopIteration:
            if loop is not None:
                loop.batches_left = None
            self._conclude()
            raise
        self._given += 1
        if self._given == self._length:  # A script that knows the length may ask no further.
            self._conclude()
        self._source.record.batches = max(self._source.record.batches, self._given)
        if loop is not None:
            loop.batches_left = max(self._length - self._given - self._given_early, 0)
        return value

    def _take(self) -> Any:
        if self._real is not None and not self._is_settled():
            batch = self._read(self._real)
            # Every rank waits for the one that has the largest batch.
            if self._given + 1 == self._length and self._follower.has_other_ranks and self._source.record.trains:
                batch = self._largest_of_all_ranks(batch)
            return batch.value
        self._real = None
        if self._given >= self._length:
            raise StopIteration
        self._follower.note_served()
        order, loader = self._batches.order, self._loader
        if self._given + 1 == self._length > len(order) and loader.batch_size and not loader.drop_last:
            rows = range(len(loader.sampler) % loader.batch_size)  # type: ignore[arg-type]
            if rows and (last := self._batches.fetch(loader, list(rows))):
                return last.value
        assert self._batches.kept is not None
        return self._batches.kept[order[self._given % len(order)]].again()

    def _read(self, real: Iterator[Any]) -> Batch:
        batch = self._batches.add(_C.call_untraced(next, real))
        self._loaders.work += batch.work
        record, read = self._source.record, len(self._batches.order)
        record.batches_read, record.real_batches = (
            max(record.batches_read, read),
            max(self._length, record.real_batches),
        )
        self._batches.is_complete = read == self._length
        return batch

    def _can_be_served(self) -> bool:
        is_indexed = self._length > 0 and not isinstance(self._loader.dataset, IterableDataset)
        return is_indexed and self._source.computes and bool(self._batches.kept) and self._follower.calls.skips

    def _is_settled(self) -> bool:
        """Whether so much has been read, up to one limit, that the rest is taken to keep within it."""
        batches = self._batches
        if batches.work < _ROWS_TO_TRUST_A_LIMIT or not batches.have_a_limit or not self._can_be_served():
            return False
        return hasattr(self._loader.dataset, "__len__") and not batches.hide_larger_rows(self._loader)

    def _largest_of_all_ranks(self, last: Batch) -> Batch:
        batches, loader = self._batches, self._loader
        if not batches.vary or batches.have_a_limit or not self._can_be_served() or self._source.record.largest:
            return last
        own, rows = batches.largest()[0], range(len(loader.dataset) if hasattr(loader.dataset, "__len__") else 0)
        size = max(own.sizes[0] if loader._auto_collation and own.sizes else 1, 1)
        starts = rows[:_ROWS_TO_TRUST_A_LIMIT:size]
        found = (batches.fetch(loader, [rows[each % len(rows)] for each in range(at, at + size)]) for at in starts)
        largest = max(filter(None, found), key=lambda each: each.pairs, default=own)
        self._source.record.largest = _shape_of(largest)
        return largest if largest.pairs > own.pairs else last

    def _bring_largest_forward(self) -> Iterator[Batch]:
        """A shortened run would not come to the rest of the batches, so they are read now."""
        batches, follower = self._batches, self._follower
        if self._real is not None and self._can_be_served():
            has_time = follower.allow_reading()
            with contextlib.suppress(StopIteration):
                while not self._is_settled() and has_time():
                    self._read(self._real)
            if batches.is_complete or self._is_settled():
                self._real = None
        if (
            self._real is not None
            and not (batches.is_complete or self._source.was_read)
            and (batches.vary or self._length)
        ):
            self._loaders.unread = (len(batches.order), self._length)
        if not batches.vary or not batches.kept:
            return
        for batch in batches.largest():
            self._source.record.largest = self._source.record.largest or _shape_of(batch)
            # For a whole step, so that it meets the gradients of earlier micro-batches.
            last_step, trains = follower.steps.done + 2, follower.steps.done > self._first_step
            for _ in itertools.takewhile(lambda _: follower.steps.done < last_step, range(256 if trains else 2)):  # noqa: B023
                yield batch

    def _conclude(self) -> None:
        """Decides whether later passes are served."""
        batches, source = self._batches, self._source
        budget = _VARYING_ROWS_READ_AGAIN if batches.vary else _ROWS_READ_AGAIN
        is_known = (self._real is None or batches.is_complete) and not batches.end_in_the_largest_row
        source.was_read |= is_known
        is_worth_it = self._real is None or self._loaders.work > budget or self._follower.chronicle.has_shortened
        if source.sample is None and is_known and is_worth_it and self._can_be_served():
            source.sample = _sample_of(self._loader, batches)


def _shape_of(batch: Batch) -> str:
    return "x".join(
        map(str, max((each.shape for each in batch.tensors), key=lambda each: each.numel(), default=batch.sizes))
    )


def _sample_of(loader: DataLoader[Any], batches: Batches) -> Any:
    """It shows whether the data set has changed, as by a curriculum."""
    first = batches.fetch(loader, [0])
    return first and (first.sizes, _length(loader), loader.batch_size)


class Loaders:
    def __init__(self, follower: Follower, skipper: _C.Skipper) -> None:
        self.follower, self._skipper = follower, skipper
        self.work = 0
        self.unread: tuple[int, int] | None = None
        """How many batches were read, and how many there are, of a loader whose others may be larger."""
        self.records: list[_C.LoaderPass] = []
        self._sources = weakref.WeakKeyDictionary[DataLoader[Any], _Source]()
        follower.process.patches.wrap(DataLoader, "__iter__", self._begin)

    def explain_new_sizes(self) -> bool:
        return any(each.computes and each.batches.vary for each in self._sources.values())

    def find_unread(self) -> tuple[int, int] | None:
        """For a run that stops."""
        for source in self._sources.values():
            batches = source.batches
            if source.computes and batches.vary and not (batches.is_complete or batches.have_a_limit):
                return len(batches.order), source.record.real_batches
        return self.unread

    def _begin(self, begin: Any, loader: DataLoader[Any]) -> Any:
        if not self.follower.is_own_thread() or type(loader).__hash__ is None:
            return begin(loader)
        if (source := self._sources.get(loader)) is None:
            source = self._sources[loader] = _Source(self._skipper)
            self.records = [*self.records[:8], *self.records[8:][-8:], source.record]
        if source.sample is not None and source.sample == _sample_of(loader, source.batches):
            return Pass(self, loader, source, None)
        source.batches, source.sample = Batches(self._skipper), None
        self.work += 0 if loader.persistent_workers else _ROWS_FOR_A_WORKER * loader.num_workers
        return Pass(self, loader, source, begin(loader))
