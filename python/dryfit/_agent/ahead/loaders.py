"""Shortens each pass through a DataLoader to its first few batches and its largest."""

from __future__ import annotations

import contextlib
import itertools
import random
import time
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader, IterableDataset, dataloader

from dryfit import _C
from dryfit._agent.ahead import source
from dryfit._agent.ahead.batches import Found, Size, Survey

if TYPE_CHECKING:
    from dryfit._agent.ahead.lookout import Lookout

# A first pass needs four rounds to show growth. A later one needs two, to show the peak of what has changed.
_FIRST_ROUNDS, _LATER_ROUNDS = 4, 2
# A pass that costs less than this runs whole, which is exact, and keeps results the length that a script expects.
_CHEAP_OPERATIONS, _CHEAP_SECONDS = 25_000, 5
_MOST_ROWS_REORDERED = 5_000_000
_Iterator = dataloader._BaseDataLoaderIter


def _length(loader: DataLoader[Any]) -> int:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return 0


def _rows_left_out(loader: DataLoader[Any], batches: list[Any], has_other_ranks: bool) -> Iterator[list[int]]:
    """Full batches of the rows that another epoch or rank would meet in one, and this pass does not."""
    if len(batches) < 2 or not all(isinstance(batch, list) for batch in batches) or not batches[0]:
        return
    size = len(batches[0])
    if not isinstance(batches[0][0], int) or any(len(batch) != size for batch in batches[:-1]):
        return
    if not hasattr(loader.dataset, "__len__"):
        return
    rows = len(loader.dataset)
    seen = [row for batch in batches if len(batch) == size for row in batch]
    is_shuffled = seen != sorted(seen) and (_length(loader) + 1) * size >= rows
    if (is_shuffled or has_other_ranks) and rows <= _MOST_ROWS_REORDERED:
        rest = sorted(set(range(rows)).difference(seen))
        for start in range(0, len(rest), size):
            yield (rest[start : start + size] + batches[0])[:size]


class Pass:
    """One pass. It holds no iterator of the script's, whose workers must end when the script drops it."""

    def __init__(self, loaders: Loaders, loader: DataLoader[Any]) -> None:
        self._loaders, self._lookout, self._loader = loaders, loaders.lookout, loader
        self.record = _C.LoaderPass()
        self.record.begin = self.record.end = _C.event_position()
        self.record.real_batches = _length(loader)
        self.is_open = True
        self.computes = False
        self.may_end = True
        self.is_whole = False
        """Whether the script had every batch."""
        self.survey = Survey()
        self._first_step, self._first_backward = len(self._lookout.step_ends), self._lookout.backward_passes
        self._start = time.monotonic()
        self._boundaries: list[int] = []
        self._next_look = 0
        self._queue: list[Found] | None = None
        self._stride = 1
        self._was_ended = False
        self._steps_at_last_batch = 0
        self._data = id(loader.dataset)
        self._successor: Any = None

    def next(self, iterator: Any, fetch: Callable[[Any], Any]) -> Any:
        if not self.is_open:
            raise StopIteration
        if self.record.batches == 0:
            self.may_end = source.expects_an_end()
        elif self.record.batches == 1:
            self._start = time.monotonic()  # Starting workers, or compiling, is no cost of a batch.
        self._note_round()
        try:
            batch = self._choose(iterator, fetch)
        except StopIteration:
            self.is_whole, self._was_ended = self._queue is None, self._queue is not None
            self.close()
            raise
        self.record.batches += 1
        return batch

    def close(self) -> None:
        """At its end, or once the script has left it."""
        if not self.is_open or not self._lookout.is_own_process():
            return
        self.is_open, record = False, self.record
        del self._loader  # Its data may be on the GPU.
        self._successor = None
        was_broken_off = self._lookout.is_ending
        if was_broken_off and len(self._lookout.step_ends) <= self._steps_at_last_batch + 1:
            record.end = _C.event_position()
            self.computes = self.computes or _C.activity_since(record.begin).computes
        # A trainer that knows the length never asks beyond it.
        self.is_whole |= self._queue is None and 0 < record.real_batches <= record.batches
        if self.is_whole:
            record.real_batches, self.survey.is_sure = record.batches, True
        record.batches_read = self.survey.sizes.count
        if self not in self._loaders.first_passes.values():
            self.survey = self.survey.without_batches()
        if self.computes and not self._was_ended:
            # The rest of a pass that the script leaves by itself adds nothing.
            self._measure_growth(self._rounds() if self.is_whole or was_broken_off else [])

    @property
    def is_covered(self) -> bool:
        return self.survey.is_sure or self.is_whole or 0 < self.record.real_batches <= self.record.batches

    @property
    def was_surveyed(self) -> bool:
        return self._queue is not None

    def _note_round(self) -> None:
        record = self.record
        self.computes = self.computes or _C.activity_since(record.end).computes
        record.end, self._steps_at_last_batch = _C.event_position(), len(self._lookout.step_ends)
        record.trains = self._lookout.backward_passes > self._first_backward
        if self.computes:
            self._boundaries.append(record.end)
            self._lookout.note_pass(self)

    def _earlier(self) -> Pass | None:
        """An earlier pass over the same data, in as many batches, that has told its largest."""
        key = (self._data, _length(self._loader), self.record.trains)
        earlier = self._loaders.first_passes.get(key)
        if earlier is None or not (earlier.was_surveyed or earlier.is_whole):
            earlier = self._loaders.first_passes[key] = self
        return None if earlier is self else earlier

    def _rounds(self) -> list[int]:
        return self._lookout.step_ends[self._first_step :] if self.record.trains else self._boundaries

    def _batches_per_round(self) -> int:
        """A trainer may fetch all of a step's batches first, so those of the next step are rounded off."""
        return max(self.record.batches // max(len(self._rounds()), 1), 1) if self.record.trains else 1

    def _choose(self, iterator: Any, fetch: Callable[[Any], Any]) -> Any:
        if self._queue is None and self._is_time_to_survey():
            self._queue = self._find_largest(iterator, fetch)
            self._stride = self._batches_per_round()
            # A trainer must be able to tell that a batch is the last.
            self._queue = self._queue or [Found(self._ordinary_batch(iterator, fetch), Size(0, 0, ""), 0)]
        if self._queue is None:
            batch = fetch(iterator)
            self.survey.note_given(batch, self.record.batches + 1)
            return batch
        # The largest batches go last in a step, when the gradients of its earlier ones are there.
        due = len(self._queue) >= self._stride or (self.record.batches + len(self._queue)) % self._stride == 0
        if self._queue and due:
            found = self._queue.pop(0)
            record = self.record
            if self.survey.sizes.vary and not record.largest:
                record.largest, record.largest_number, record.largest_event = found.size.text, found.number, record.end
            return found.batch
        if self.is_about_to_end():
            raise StopIteration
        return self._ordinary_batch(iterator, fetch)

    def is_about_to_end(self) -> bool:
        """Whether a shortened pass has given its last batch."""
        record = self.record
        if self._queue is None or self._queue or not self.may_end:
            return False
        if record.batches % self._stride or (record.trains and self._lookout.waits_within_a_pass()):
            return 0 < record.real_batches <= record.batches
        return True

    def _ordinary_batch(self, iterator: Any, fetch: Callable[[Any], Any]) -> Any:
        try:
            return fetch(self._successor or iterator)
        except StopIteration:  # The survey has used it up.
            self._successor = self._loader._get_iterator()
            return fetch(self._successor)

    def _is_time_to_survey(self) -> bool:
        if not self.computes or self._lookout.keeps_step:
            return False
        rounds, record = self._rounds(), self.record
        is_first = self._earlier() is None
        if len(rounds) < max(_FIRST_ROUNDS if is_first else _LATER_ROUNDS, self._next_look):
            return False
        left = record.real_batches - record.batches
        if record.real_batches and left <= self._batches_per_round():
            return False
        spent, allowance = time.monotonic() - self._start, self._lookout.seconds / 3
        self._next_look = len(rounds) + 1 + len(rounds) // 4
        if record.real_batches and (is_first or not record.trains):
            scale = record.real_batches / record.batches
            is_cheap = scale * _C.activity_since(record.begin).operations <= _CHEAP_OPERATIONS
            if is_cheap and scale * spent <= min(_CHEAP_SECONDS, allowance):
                return False
        # What is computed before training, such as features, may be what the script then trains on.
        if not record.trains and not self._lookout.step_ends and spent < allowance:
            return False
        self._measure_growth(rounds)
        to_come = record.growth_bytes_per_batch * left if record.real_batches else None
        grows = record.growth_bytes_per_batch and self._lookout.growth_matters(record.growth_bytes_per_batch, to_come)
        return not (is_first and grows and spent < allowance)

    def _measure_growth(self, rounds: list[int]) -> None:
        per_round, self.record.growth_source = _C.find_growth(rounds)
        self.record.growth_bytes_per_batch = per_round // self._batches_per_round()

    def _find_largest(self, iterator: Any, fetch: Callable[[Any], Any]) -> list[Found]:
        self._lookout.shorten()
        earlier = self._earlier()
        if earlier is not None and not self.survey.sizes.most.exceeds(earlier.survey.sizes.most):
            self.survey = earlier.survey
            return self.survey.largest()
        given, total = self.record.batches, self.record.real_batches
        # A run that ends within this pass never meets the rest of it.
        reach = (self._lookout.real_steps - self._first_step) * self._batches_per_round()
        ends_early = self.record.trains and given <= reach < (total or reach + 1)
        left = max(reach - given, 0) if ends_early else total - given if total else None
        rows = self._loader.batch_size or getattr(self._loader.batch_sampler, "batch_size", 1)
        with self._lookout.reading_data():
            numbers, least = (itertools.count(given + 1), 1) if ends_early else self._spread(iterator)
            batches = zip(numbers, _until_the_end(iterator, fetch), strict=False)
            batches_in_reach = itertools.islice(batches, left if ends_early else None)
            self.survey.read(batches_in_reach, left, least, rows, self._lookout.seconds)
        return self.survey.largest()

    def _spread(self, iterator: Any) -> tuple[Iterator[int], int]:
        """Puts the remaining batches in a random order, so that sorted data cannot look alike. Returns their numbers,
        and how many must be read to get past those that the workers have begun."""
        given, total, loader = self.record.batches, self.record.real_batches, self._loader
        rows = total * (loader.batch_size or 1)
        if isinstance(loader.dataset, IterableDataset) or not 0 < rows <= _MOST_ROWS_REORDERED:
            return itertools.count(given + 1), 1
        rest = list(itertools.islice(iterator._sampler_iter, total))
        begun = max(total - len(rest), given)
        order = random.Random(0).sample(range(len(rest) - 1), len(rest) - 1) if rest else []
        order[:0] = [len(rest) - 1] if rest else []
        others = _rows_left_out(loader, rest, self._lookout.has_other_ranks)
        iterator._sampler_iter = itertools.chain((rest[index] for index in order), others)
        numbers = itertools.chain(range(given + 1, begun + 1), (begun + 1 + index for index in order))
        return itertools.chain(numbers, itertools.repeat(0)), begun - given + 3


def _until_the_end(iterator: Any, fetch: Callable[[Any], Any]) -> Iterator[Any]:
    with contextlib.suppress(StopIteration):
        while True:
            yield fetch(iterator)


class Loaders:
    def __init__(self, lookout: Lookout) -> None:
        self.lookout = lookout
        self.passes: list[Pass] = []
        self._by_iterator = weakref.WeakKeyDictionary[Any, Pass]()
        self._unread = weakref.WeakKeyDictionary[DataLoader[Any], str]()
        self.first_passes: dict[object, Pass] = {}
        self._data_read: set[int] = set()
        patches = lookout.process.patches
        patches.wrap(DataLoader, "__init__", self._build)
        patches.wrap(DataLoader, "__iter__", self._begin)
        patches.wrap(_Iterator, "__next__", self._next)

    def unread(self) -> list[str]:
        """The lines that built a loader whose data no pass has begun."""
        return list(self._unread.values())

    def _build(self, build: Any, loader: DataLoader[Any], /, *args: Any, **kwargs: Any) -> None:
        build(loader, *args, **kwargs)
        if type(loader).__hash__ is not None and id(loader.dataset) not in self._data_read:
            self._unread[loader] = source.current_line()

    def _begin(self, begin: Any, loader: DataLoader[Any]) -> Any:
        iterator = begin(loader)
        self._data_read.add(id(loader.dataset))
        for other in [other for other in self._unread if other.dataset is loader.dataset]:
            del self._unread[other]
        if isinstance(iterator, _Iterator) and self.lookout.is_own_process():
            if last := self._by_iterator.get(iterator):  # Persistent workers keep their iterator.
                last.close()
            self._by_iterator[iterator] = each = Pass(self, loader)
            self.passes.append(each)
            weakref.finalize(iterator, each.close).atexit = False
        return iterator

    def _next(self, fetch: Any, iterator: Any) -> Any:
        each = self._by_iterator.get(iterator) if self.lookout.is_own_process() else None
        return fetch(iterator) if each is None else each.next(iterator, fetch)
