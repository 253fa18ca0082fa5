"""Finds the largest of a loader's batches, by reading them on the host."""

import copy
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from dryfit._tensors import tensors_in

_DEEPEST = 6
# Sizes this close count as one, so that a varying number of labels beside a fixed image is no reason to read on.
_ALIKE = 1.01
# A largest size that comes this often is a limit, such as that of truncation.
_TIMES_AT_A_LIMIT = 8
_ROWS_TO_TRUST = 512
_SECONDS_THAT_COST_NOTHING = 3

Shape = tuple[int, ...]


def shapes_in(value: Any, depth: int = 0) -> list[Shape]:
    """The shapes of the tensors, arrays, texts and lists of numbers in a batch. A list of them counts as padded."""
    if isinstance(value, str | bytes):
        return [(len(value),)]
    if isinstance(value, torch.Tensor) and value.is_nested:
        return [(value.size(0), value.numel() // max(value.size(0), 1))]
    if isinstance(getattr(value, "shape", None), tuple):
        return [tuple(value.shape)] if value.shape else []
    if depth > _DEEPEST or isinstance(value, int | float | type | None):
        return []
    if isinstance(value, list | tuple):
        if value and all(isinstance(each, int | float) for each in (value[0], value[-1])):
            return [(len(value),)]
        parts = [shapes_in(each, depth + 1) for each in value]
        is_column = len(parts) > 2 and len({tuple(map(len, part)) for part in parts}) == 1
        if is_column:
            return [(len(parts), *map(max, zip(*field, strict=True))) for field in zip(*parts, strict=True)]
        return [shape for part in parts for shape in part]
    fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    return [shape for each in fields.values() for shape in shapes_in(each, depth + 1)]


class Size(NamedTuple):
    """Memory follows the first in most layers, and the second in attention."""

    elements: int
    pairs: int
    text: str

    @classmethod
    def of(cls, batch: Any) -> "Size":
        shapes = shapes_in(batch)
        pairs = sum(math.prod(shape) * max(shape[1:], default=1) for shape in shapes)
        return cls(sum(map(math.prod, shapes)), pairs, "x".join(map(str, max(shapes, key=math.prod, default=()))))

    def exceeds(self, other: "Size") -> bool:
        return self.elements > _ALIKE * other.elements or self.pairs > _ALIKE * other.pairs


class Sizes:
    """Whether a series of sizes varies, and whether its largest can be trusted to be the largest of all."""

    def __init__(self) -> None:
        self.count = 0
        self.most = Size(0, 0, "")
        self._times_at_most = 0

    def add(self, size: Size) -> None:
        if size.exceeds(self.most):
            self._times_at_most = 0
        self.most = Size(max(size.elements, self.most.elements), max(size.pairs, self.most.pairs), "")
        self._times_at_most += not self.most.exceeds(size)
        self.count += 1

    @property
    def vary(self) -> bool:
        return self._times_at_most < self.count - 1  # The last batch of a pass may be short.

    @property
    def have_a_limit(self) -> bool:
        return not self.vary or self._times_at_most >= _TIMES_AT_A_LIMIT


class Found(NamedTuple):
    batch: Any
    size: Size
    number: int


def _spare_copy(batch: Any) -> Any:
    try:
        return copy.deepcopy(batch)
    except Exception:  # Whatever a user's class raises. The batch itself will have to do.
        return batch


class Survey:
    """The sizes of one loader's batches, and the largest of them."""

    def __init__(self) -> None:
        self.sizes = Sizes()
        self.is_sure = False
        self._largest: dict[str, Found] = {}

    def note_given(self, batch: Any, number: int) -> None:
        """Of a batch that the script gets. A later epoch, which may train more, must meet the largest again."""
        size, most = Size.of(batch), self.sizes.most
        is_record = size.elements > most.elements or size.pairs > most.pairs
        if is_record and not any(tensor.is_cuda for tensor in tensors_in(batch)):
            self._note(Found(_spare_copy(batch), size, number))
        else:
            self.sizes.add(size)

    def _note(self, found: Found) -> None:
        if found.size.elements > self.sizes.most.elements:
            self._largest["elements"] = found
        if found.size.pairs > self.sizes.most.pairs:
            self._largest["pairs"] = found
        self.sizes.add(found.size)

    def without_batches(self) -> "Survey":
        light = copy.copy(self)
        light._largest = {}
        return light

    def read(self, batches: Iterator[tuple[int, Any]], left: int | None, least: int, rows: int, seconds: float) -> None:
        """`batches` come with their numbers. At least `least` of them are read, and each has `rows` rows."""
        start = time.monotonic()
        for count, (number, batch) in enumerate(batches, 1):
            self._note(Found(batch, Size.of(batch), number))
            spent = time.monotonic() - start
            whole = spent / count * left if left else math.inf
            # Reading on is pointless once there is a limit, unless the rest is quickly read.
            patience = seconds if self.sizes.vary else _SECONDS_THAT_COST_NOTHING
            has_sample = count >= least and (count * rows >= _ROWS_TO_TRUST or spent > _SECONDS_THAT_COST_NOTHING)
            if spent > seconds or (has_sample and spent > 1 and whole > patience and self.sizes.have_a_limit):
                self.is_sure = self.sizes.have_a_limit and count >= min(least, 2)
                return
        self.is_sure = True

    def largest(self) -> list[Found]:
        """Copies, because a script may take its batch apart."""
        distinct = {id(found.batch): found for found in self._largest.values()}
        return [found._replace(batch=_spare_copy(found.batch)) for found in distinct.values()]
