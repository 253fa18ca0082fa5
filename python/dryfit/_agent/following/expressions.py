"""Cuts compiled code into expressions, and finds what their variables hold."""

import contextlib
import dis
import functools
import inspect
from types import CodeType, FrameType
from typing import Any, NamedTuple

UNKNOWN = object()
_LOADS = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_ENDS = ("STORE_", "POP_TOP", "RETURN_", "YIELD_VALUE", "FOR_ITER", "RAISE_VARARGS", "RERAISE", "JUMP_")
_STEPWISE = ("%", "//", ">>", "&")


class Key(NamedTuple):
    """A constant in brackets."""

    value: Any


Path = tuple[Any, ...]
"""A variable's name, and the attributes and keys that follow it."""


class Expression(NamedTuple):
    start: int
    end: dis.Instruction
    """A jump, a store, a return, or whatever comes before a jump's target."""
    following: int | None
    line: int
    paths: list[Path]
    is_stepwise: bool
    """It compares or divides, so its value can stay the same for long while a counter in it goes on."""
    looks_up: bool
    has_value: bool
    constants: list[Any] | None
    """Those of a bare comparison, such as `step < 100`. None for any other expression."""
    taker: dis.Instruction
    """What takes its value. The parts of `a or b` have the same."""

    @property
    def is_branch(self) -> bool:
        return "JUMP" in self.end.opname and "_IF_" in self.end.opname

    @property
    def stored_name(self) -> str | None:
        is_variable = self.taker.opname in ("STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_DEREF")
        return self.taker.argval if is_variable else None

    @property
    def is_returned(self) -> bool:
        return "RETURN" in self.taker.opname

    @property
    def successors(self) -> list[int]:
        name = self.end.opname
        goes_on = self.is_branch or not name.startswith(("JUMP_", "RETURN_", "RAISE_", "RERAISE"))
        target = [self.end.argval] if self.end.opcode in dis.hasjrel or self.end.opcode in dis.hasjabs else []
        return ([self.following] if goes_on and self.following is not None else []) + target


def _is_subscript(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_SUBSCR" or instruction.argrepr == "[]"


def _constants_compared(part: list[dis.Instruction]) -> list[Any] | None:
    others = [each.opname for each in part[:-1] if not each.opname.startswith(("LOAD_", "EXTENDED_", "RESUME", "NOP"))]
    return [each.argval for each in part if each.opname in _CONSTANTS] if others == ["COMPARE_OP"] else None


@functools.cache
def expressions_in(code: CodeType, _file: str) -> dict[int, Expression]:
    """By their first offset. The file is for the cache, since code compares equal whatever its file."""
    instructions = list(dis.get_instructions(code))
    found: dict[int, Expression] = {}
    paths: list[Path] = []
    part: list[dis.Instruction] = []
    start = 0
    is_stepwise = looks_up = has_value = has_text = in_path = False
    for before, each, after in zip([None, *instructions], instructions, [*instructions[1:], None], strict=False):
        name = each.opname
        part.append(each)
        is_key = before is not None and before.opname in _CONSTANTS and _is_subscript(each)
        if name in _LOADS or name.startswith("LOAD_FAST"):
            paths += [(variable,) for variable in (each.argval if isinstance(each.argval, tuple) else [each.argval])]
            in_path = True
        elif in_path and name in ("LOAD_ATTR", "LOAD_METHOD"):
            paths[-1] += (each.argval,)
        elif in_path and is_key and before is not None:
            paths[-1] += (Key(before.argval),)
        elif not (in_path and after is not None and name.startswith("LOAD_") and _is_subscript(after)):
            in_path = False
            divides = name == "BINARY_OP" and each.argrepr in _STEPWISE and not (has_text and each.argrepr == "%")
            is_stepwise |= divides or name in ("COMPARE_OP", "CONTAINS_OP")
            looks_up |= _is_subscript(each) and not is_key
        if name == "IMPORT_NAME":
            paths.append(("__import__",))
        has_text |= name == "LOAD_CONST" and isinstance(each.argval, str) and "%" in each.argval
        has_value |= name.startswith(("LOAD_", "RETURN_CONST")) and each.argval is not None
        if name.startswith(_ENDS) or "_JUMP_" in name or after is None or after.is_jump_target:
            line = (each.positions and each.positions.lineno) or code.co_firstlineno
            found[start] = Expression(
                start,
                each,
                after and after.offset,
                line,
                paths,
                is_stepwise,
                looks_up,
                has_value,
                _constants_compared(part),
                each,
            )
            start, paths, part = after.offset if after else 0, [], []
            is_stepwise = looks_up = has_value = has_text = in_path = False
    for start, first in reversed(found.items()):
        name = first.end.opname
        passes_value = not first.is_branch and (name == "JUMP_FORWARD" or not name.startswith(_ENDS))
        if passes_value and first.successors and (last := found[first.successors[-1]]).start == last.end.offset:
            found[start] = first._replace(taker=last.taker)
    return found


def values_in(frame: FrameType, paths: list[Path]) -> list[Any]:
    own, code = frame.f_locals, frame.f_code
    scopes = (own, frame.f_globals, frame.f_builtins)
    values = [next((scope[path[0]] for scope in scopes if path[0] in scope), UNKNOWN) for path in paths]
    # Before Python 3.13 the frame keeps this copy of its variables, which would keep their tensors alive.
    # Code that asks for its own variables holds that very copy.
    if type(own) is dict and code.co_flags & inspect.CO_OPTIMIZED and not {"locals", "vars"} & set(code.co_names):
        own.clear()
    return [_follow(value, path[1:]) for value, path in zip(values, paths, strict=True)]


def _follow(value: Any, steps: Path) -> Any:
    with contextlib.suppress(Exception):  # The script's objects may raise anything.
        for step in steps:
            if not isinstance(step, Key):
                value = getattr(value, step)
            elif isinstance(value, list | tuple) or (isinstance(value, dict) and step.value in value):
                value = value[step.value]
        return value
    return UNKNOWN
