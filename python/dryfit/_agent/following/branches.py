"""Watches a few steps instruction by instruction, to learn whether the rest of a run is the same as they are.

A counter is any number that is seen to change from step to step, and so is the clock. Nothing goes by a name.
"""

import collections
import datetime
import itertools
import numbers
import sys
import traceback
import types
from collections.abc import Iterator
from typing import Any

import torch

from dryfit import _C, _errors
from dryfit._agent.following.expressions import Expression, expressions_in, values_in
from dryfit._agent.following.harm import is_clock, is_harmful

_Place = tuple[types.CodeType, int]
_TIMES_RECEDING = 3
_ITEMS_COMPARED = 10_000


def _number_in(value: Any) -> Any:
    """What may count, as it is now. None for anything else."""
    if isinstance(value, numbers.Number | datetime.datetime | datetime.timedelta):
        return value
    if isinstance(value, list | dict | set | collections.deque):
        return len(value)
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        known = _C.known_values(value) if _C.has_contents(value.untyped_storage()) or value.is_cuda else None
        return None if known is None else known.item()
    return repr(value) if isinstance(value, itertools.count) else None


def _has_unlike_items(value: Any) -> bool:
    """An array's rows are all alike, and a list's items need not be."""
    if isinstance(value, list | tuple | collections.deque) and value:
        items = itertools.chain(
            itertools.islice(value, _ITEMS_COMPARED), itertools.islice(reversed(value), _ITEMS_COMPARED)
        )
        forms = {
            each.shape if isinstance(each, torch.Tensor) else float if isinstance(each, float) else id(each)
            for each in items
        }
        return len(forms) > 1
    return hasattr(type(value), "__getitem__") and not hasattr(value, "shape") and not isinstance(value, str)


def _place_of(code: types.CodeType, line: int) -> str:
    return f"{_errors.short_path(code.co_filename)}:{line}"


def _package_of(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__package__") or "").partition(".")[0]


def _running_frames() -> list[types.FrameType]:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return [frame for frame in frames if _errors.is_model_code(frame.f_code.co_filename)]


def running_packages() -> set[str]:
    """The libraries whose code runs the script's loop."""
    return set(map(_package_of, _running_frames())) - {""}


class _Sighting:
    """What one expression was seen to use."""

    def __init__(self, frame: types.FrameType, expression: Expression) -> None:
        self.code, self.expression = frame.f_code, expression
        self.numbers: list[Any] | None = None
        self.counts = self.is_stepwise = self.was_compared = False
        self.harmful: dict[int, bool] = {}
        """For the expressions of its code that had not run when it was first seen to count."""
        self.times_receding = 0

    def recedes_from(self, before: list[Any] | None) -> bool:
        """Whether it compares two numbers that have moved apart, so that any other outcome lies in the past."""
        if (constants := self.expression.constants) is None or before is None or self.numbers is None:
            return False
        old, new = before + constants, self.numbers + constants
        if len(new) != 2 or not all(isinstance(each, int) for each in old + new):
            return False
        old_gap, gap = old[0] - old[1], new[0] - new[1]
        return bool(old_gap * gap >= 0 and abs(gap) > abs(old_gap))


class Branches:
    def __init__(self) -> None:
        self._ends: dict[types.CodeType, dict[int, Expression]] = {}
        self._sightings: dict[_Place, _Sighting] = {}
        self._packages: set[str] = set()
        self._counting_functions: dict[types.CodeType, bool] = {}
        """Whether the result can stay the same for long."""
        self._flags: set[tuple[types.CodeType, str]] = set()

    def watch(self) -> None:
        self._packages |= running_packages()
        _C.trace_code(self)

    def watch_only_what_waits(self) -> None:
        """That costs less, and still shows a rare turn."""
        waiting = {each.code for each in self._waiting()}
        _C.trace_code(self if waiting else None, waiting)

    def offsets_in(self, frame: types.FrameType) -> list[int] | None:
        """None for a library's code that neither runs the loop nor knows of torch."""
        code, scope = frame.f_code, frame.f_globals
        if not (
            _errors.is_users(code.co_filename)
            or _package_of(frame) in self._packages
            or any(each is torch for each in scope.values())
        ):
            return None
        self._ends[code] = {
            each.end.offset: each for each in expressions_in(code, code.co_filename).values() if each.paths
        }
        return list(self._ends[code])

    def observe(self, frame: types.FrameType, offset: int) -> bool:
        """Returns whether there is no more to learn of the expression."""
        code = frame.f_code
        if (seen := self._sightings.get((code, offset))) is None:
            seen = self._sightings[code, offset] = _Sighting(frame, self._ends[code][offset])
        expression = seen.expression
        values = values_in(frame, expression.paths)
        before, seen.numbers = seen.numbers, list(map(_number_in, values))
        seen.was_compared = before is not None
        if seen.recedes_from(before):
            seen.times_receding += 1
            return seen.times_receding == _TIMES_RECEDING
        called = [
            self._counting_functions[each.__code__]
            for each in values
            if isinstance(each, types.FunctionType | types.MethodType)
            and getattr(each, "__code__", None) in self._counting_functions
        ]
        uses_flag = any(called) or any((code, path[0]) in self._flags for path in expression.paths)
        seen.counts = uses_flag or bool(called) or before not in (None, seen.numbers) or any(map(is_clock, values))
        if not seen.counts:
            return False
        read = values[:-1] if expression.end.opname in ("STORE_SUBSCR", "STORE_ATTR") else values
        has_items = any(map(_has_unlike_items, read))
        seen.is_stepwise = uses_flag or expression.is_stepwise or (expression.looks_up and has_items)
        if expression.is_returned:
            self._counting_functions[code] = self._counting_functions.get(code, False) or (
                seen.is_stepwise and not _C.returns_only_floats(code)
            )
        if seen.is_stepwise and (name := expression.stored_name):
            is_collected = isinstance(dict(zip(expression.paths, values, strict=True)).get((name,)), list)
            self._flags.update(() if is_collected else [(code, name)])
        everything = expressions_in(code, code.co_filename)
        wanted = self._unseen(code, expression.successors) if expression.is_branch else [expression]
        seen.harmful = {each.start: is_harmful(frame, everything[each.start]) for each in wanted}
        return True

    def find_waiting(self) -> str:
        """The line of a test of a counter that has gone only one way, and whose other way may matter."""
        lines = [
            (not _errors.is_users(each.code.co_filename), _place_of(each.code, each.expression.line))
            for each in self._waiting()
        ]
        return min(lines)[1] if lines else ""

    def _waiting(self) -> Iterator[_Sighting]:
        for seen in [each for each in self._sightings.values() if each.counts]:
            expression = seen.expression
            if expression.is_branch:
                waits = any(seen.harmful.get(way.start, True) for way in self._other_way(seen.code, expression))
            else:
                # What is stored or returned is looked at where it is used.
                is_passed_on = expression.stored_name or expression.is_returned
                waits = seen.is_stepwise and not is_passed_on and seen.harmful[expression.start]
            if waits:
                yield seen

    def may_leave_early(self) -> bool:
        """Whether a loop may end before its last round, at a test of a counter."""
        branches = (each for each in self._sightings.values() if each.counts and each.expression.is_branch)
        ways = (way for each in branches for way in self._other_way(each.code, each.expression))
        return any(way.end.opname.startswith(("RETURN", "RAISE", "JUMP_FORWARD")) for way in ways)

    def find_unreached(self) -> str:
        """For a run that stops here: a line that would still run and may matter."""
        for frame in _running_frames():
            code = frame.f_code
            everything, seen = expressions_in(code, code.co_filename), _C.offsets_seen(code)
            waiting = [max(start for start in everything if start <= frame.f_lasti)]
            visited = set(waiting)
            while waiting:
                each = everything[waiting.pop(0)]
                has_run = any(each.start <= offset <= each.end.offset for offset in seen)
                is_loop = each.end.opname == "FOR_ITER"
                # A loop whose rounds were not watched, such as a sweep, may do anything in a later one.
                if (is_loop and each.end.offset not in seen and each.start <= frame.f_lasti) or (
                    not has_run and is_harmful(frame, each)
                ):
                    return _place_of(code, each.line)
                sighting = self._sightings.get((code, each.end.offset))
                is_settled = each.is_branch and sighting is not None and (sighting.was_compared or sighting.counts)
                ways = [way for way in each.successors if not is_settled or way in seen]
                waiting += [way for way in ways if way not in visited]
                visited.update(ways)
        return ""

    def _other_way(self, code: types.CodeType, branch: Expression) -> Iterator[Expression]:
        seen = _C.offsets_seen(code)
        target, following = branch.end.argval, branch.following or 0
        # Work on the GPU anywhere in a block shows that the block was entered, also before the watching began.
        was_entered = any(following <= offset < target for offset in seen)
        return self._unseen(code, [target] if was_entered else branch.successors)

    @staticmethod
    def _unseen(code: types.CodeType, starts: list[int]) -> Iterator[Expression]:
        """What has never run, from these offsets on until code that has."""
        everything, seen = expressions_in(code, code.co_filename), _C.offsets_seen(code)
        waiting, visited = list(starts), set(starts)
        while waiting:
            each = everything[waiting.pop()]
            if not any(each.start <= offset <= each.end.offset for offset in seen):
                yield each
                waiting += [way for way in each.successors if way not in visited]
                visited.update(each.successors)
