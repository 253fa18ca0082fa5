"""Watches a few steps instruction by instruction, to learn whether the rest of a run is the same as they are.

A counter is any number that is seen to change from step to step, and so is the clock. Nothing goes by a name.
"""

import collections
import itertools
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from dryfit import _C, _errors
from dryfit._agent.following.expressions import Expression, expressions_in, values_in
from dryfit._agent.following.harm import is_clock, is_harmful, sets_a_switch
from dryfit._agent.following.sightings import Sighting

_Place = tuple[types.CodeType, int]
_ITEMS_COMPARED = 10_000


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
    return hasattr(type(value), "__getitem__") and not hasattr(type(value), "shape") and not isinstance(value, str)


def _code_of(value: Any) -> types.CodeType | None:
    return getattr(value, "__code__", None) if isinstance(value, types.FunctionType | types.MethodType) else None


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


class Branches:
    def __init__(self, steps: Callable[[], int], chronicle: _C.Chronicle) -> None:
        self._steps, self._chronicle = steps, chronicle
        self._ends: dict[types.CodeType, dict[int, Expression]] = {}
        self._sightings: dict[_Place, Sighting] = {}
        self._packages: set[str] = set()
        self._results = collections.defaultdict[Any, set[Sighting]](set)
        """What has counted and was kept: by a function's code, an attribute's name, or a code and a variable's name."""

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
            each.end.offset: each for each in expressions_in(code, code.co_filename).values() if each.operands
        }
        return list(self._ends[code])

    def observe(self, frame: types.FrameType, offset: int) -> None:
        code, expression = frame.f_code, self._ends[frame.f_code][offset]
        if (seen := self._sightings.get((code, offset))) is None:
            seen = self._sightings[code, offset] = Sighting(code, expression, self._steps)
        values = values_in(frame, expression.operands)
        seen.note(values, is_unbroken=not self._chronicle.has_shortened)
        functions = [_code_of(each) for each in values]
        for path, function, sources in zip(expression.operands, functions, seen.sources, strict=True):
            attribute = path[-1] if len(path) > 1 and isinstance(path[-1], str) else None
            sources.update(*(self._results.get(key, ()) for key in (function, attribute, (code, path[0]))))
            for source in sources:
                source.is_used = True
        seen.reads_the_clock = any(map(is_clock, values))
        # What a watched function makes of a counter shows inside it.
        only_asks = not expression.is_stepwise and (values[0] is isinstance or functions[0] in self._ends)
        seen.follows_its_numbers = not (only_asks and not expression.looks_up)
        if seen.harmful is None and seen.counts():
            self._note_counting(frame, seen, values)

    def _note_counting(self, frame: types.FrameType, seen: Sighting, values: list[Any]) -> None:
        code, expression = seen.code, seen.expression
        read = values[:-1] if expression.end.opname in ("STORE_SUBSCR", "STORE_ATTR") else values
        seen.is_stepwise = expression.is_stepwise or (expression.looks_up and any(map(_has_unlike_items, read)))
        seen.is_stepwise |= any(each.is_stepwise for sources in seen.sources for each in sources)
        name = expression.stored_name
        is_collected = isinstance(dict(zip(expression.operands, values, strict=True)).get((name,)), list)
        if expression.is_returned:
            seen.is_stepwise &= not _C.returns_only_floats(code)
            self._results[code].add(seen)
        elif seen.is_stepwise and not is_collected and (key := (code, name) if name else expression.stored_attribute):
            self._results[key].add(seen)
        everything = expressions_in(code, code.co_filename)
        wanted = [*self._unseen(code, expression.successors)] if expression.is_branch else [expression]
        seen.harmful = {each.start: is_harmful(frame, everything[each.start]) for each in wanted}
        for switch in (each for each in wanted if expression.is_branch and sets_a_switch(frame, each)):
            seen.is_stepwise = True
            self._results[switch.stored_attribute or (code, switch.stored_name)].add(seen)
            seen.switches.add(switch.start)

    def find_waiting(self) -> str:
        """The line of a test of a counter that has gone only one way, and whose other way may matter."""
        lines = [
            (not _errors.is_users(each.code.co_filename), _place_of(each.code, each.expression.line))
            for each in self._waiting()
        ]
        return min(lines)[1] if lines else ""

    def _waiting(self) -> Iterator[Sighting]:
        for seen in list(self._sightings.values()):
            expression, harmful = seen.expression, seen.harmful
            if harmful is None or not seen.counts():
                continue
            if expression.is_branch:
                # A switch is looked at where it is used.
                ways = {way.start for way in self._other_way(seen.code, expression)}
                waits = any(harmful.get(way, True) for way in ways - (seen.switches if seen.is_used else set()))
            else:
                # What is stored or returned is looked at where it is used.
                is_passed_on = expression.stored_name or expression.stored_attribute or expression.is_returned
                waits = seen.is_stepwise and not is_passed_on and harmful[expression.start]
            if waits:
                yield seen

    def may_leave_early(self, all_steps: int) -> bool:
        """Whether a loop may end before its last round, at a test of a counter."""
        branches = (
            each for each in self._sightings.values() if each.expression.is_branch and each.counts(0.99 * all_steps)
        )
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
                is_settled = each.is_branch and (has_run if sighting is None else sighting.times > 1)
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
