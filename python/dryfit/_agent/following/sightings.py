"""What one expression of a running script was seen to use."""

import collections
import datetime
import itertools
import math
import numbers
import types
from collections.abc import Callable
from typing import Any

import torch

from dryfit import _C
from dryfit._agent.following.expressions import Expression

_TIMES_RECEDING = 3
_TESTS_OF_KIND = (isinstance, torch.is_tensor)
_CONTAINERS = (list, dict, set, collections.deque)


def _number_in(value: Any) -> float | None:
    """What may count, as it is now."""
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        known = _C.known_values(value) if _C.has_contents(value.untyped_storage()) or value.is_cuda else None
        value = None if known is None else known.item()
    if isinstance(value, numbers.Real):
        return float(max(min(value, 1e300), -1e300))  # type: ignore[arg-type]
    if isinstance(value, datetime.datetime | datetime.timedelta):
        return value.timestamp() if isinstance(value, datetime.datetime) else value.total_seconds()
    return float(repr(value)[6:-1].partition(",")[0]) if type(value) is itertools.count else None


class Sighting:
    def __init__(self, code: types.CodeType, expression: Expression, steps: Callable[[], int]) -> None:
        self.code, self.expression, self._steps = code, expression, steps
        self.times = 0
        self.reads_the_clock = self.is_stepwise = self.follows_its_numbers = False
        self.sources: list[set[Sighting]] = [set() for _ in expression.operands]
        """For each operand, the expressions that decide it, through a variable or a call."""
        self.is_used = False
        """Whether it is among the sources of another."""
        self.harmful: dict[int, bool] | None = None
        """For the expressions of its code that had not run when it was first seen to count."""
        self.switches: set[int] = set()
        """Those of them that only set a variable to True or False."""
        self._numbers: list[float | None] = []
        self._trends = [_C.Trend() for _ in expression.operands]
        self._times_receding = 0

    def note(self, values: list[Any], *, is_unbroken: bool) -> None:
        if any(each is test for each in values for test in _TESTS_OF_KIND):
            values = [None] * len(values)
        takes_lengths = self.expression.only_compares or any(each is len for each in values)
        values = [len(each) if takes_lengths and isinstance(each, _CONTAINERS) else each for each in values]
        before, self._numbers = self._numbers, list(map(_number_in, values))
        self.times += 1
        for trend, number in zip(self._trends, self._numbers, strict=True):
            if number is not None:
                trend.note(number, self._steps(), is_unbroken)
        if before and before != self._numbers:
            self._times_receding = self._times_receding + 1 if self._recedes_from(before) else 0

    def counts(self, until: float = math.inf, users: tuple["Sighting", ...] = ()) -> bool:
        """Whether its value may yet be one that it has not had. A test of a limit from `until` on does not count."""
        # An operand that moves speaks for itself.
        still = (sources for sources, trend in zip(self.sources, self._trends, strict=True) if not trend.has_moved())
        if self.reads_the_clock or any(each.counts(until, (*users, self)) for each in set().union(*still) - {*users}):
            return True
        if not self.follows_its_numbers or self._times_receding >= _TIMES_RECEDING:
            return False
        limit = self._largest_fixed_number()
        # As in `step % accumulation == 0`, where there is none.
        divides_by_one = self.expression.takes_remainder and limit == 1
        is_beyond = self.expression.only_compares and limit >= until
        return not (divides_by_one or is_beyond) and any(trend.counts(self._steps()) for trend in self._trends)

    def _recedes_from(self, before: list[float | None]) -> bool:
        """Whether it compares two numbers that have come no closer, so that any other outcome lies in the past."""
        if not self.expression.only_compares:
            return False
        constants = self.expression.constants or [0] * (len(before) == 1)
        old, new = [*before, *constants], [*self._numbers, *constants]
        if len(new) != 2 or None in old + new:
            return False
        old_gap, gap = old[0] - old[1], new[0] - new[1]  # type: ignore[operator]
        return old_gap * gap >= 0 and abs(gap) >= abs(old_gap)

    def _largest_fixed_number(self) -> float:
        """0 if an operand is no number."""
        fixed = [number for number, trend in zip(self._numbers, self._trends, strict=True) if not trend.has_moved()]
        return 0 if None in fixed else max(filter(None, fixed + self.expression.constants), default=0)
