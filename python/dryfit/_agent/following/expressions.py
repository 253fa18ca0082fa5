"""Cuts compiled code into expressions, and finds what their variables hold."""

import contextlib
import dis
import functools
import inspect
from types import CodeType, FrameType
from typing import Any, NamedTuple

UNKNOWN = object()
_VARIABLES = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_ENDS = ("STORE_", "POP_TOP", "RETURN_", "YIELD_VALUE", "FOR_ITER", "RAISE_VARARGS", "RERAISE", "JUMP_")
_WITHOUT_EFFECT = ("LOAD_", "RESUME", "NOP", "TO_BOOL")
_Part = list[dis.Instruction]


class Key(NamedTuple):
    """A constant in brackets."""

    value: Any


Path = tuple[Any, ...]
"""A variable's name, and the attributes and keys that follow it."""


class Expression(NamedTuple):
    start: int
    end: dis.Instruction
    """A jump, a store, a return, or whatever comes before a jump's target."""
    taker: dis.Instruction
    """What takes its value. The parts of `a or b` have the same."""
    following: int | None
    line: int
    paths: list[Path]
    has_value: bool
    operands: list[Path]
    """The paths that its value follows from. The remaining fields are about those."""
    constants: list[float]
    is_stepwise: bool
    """It compares or divides, so its value can stay the same for long while a counter in it goes on."""
    looks_up: bool
    only_compares: bool
    takes_remainder: bool

    @property
    def is_branch(self) -> bool:
        return _is_branch(self.end)

    @property
    def stored_name(self) -> str | None:
        is_variable = self.taker.opname in ("STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_DEREF")
        return self.taker.argval if is_variable else None

    @property
    def stored_attribute(self) -> str | None:
        return self.taker.argval if self.taker.opname == "STORE_ATTR" else None

    @property
    def is_returned(self) -> bool:
        return "RETURN" in self.taker.opname

    @property
    def successors(self) -> list[int]:
        name = self.end.opname
        goes_on = self.is_branch or not name.startswith(("JUMP_", "RETURN_", "RAISE_", "RERAISE"))
        target = [self.end.argval] if self.end.opcode in dis.hasjrel or self.end.opcode in dis.hasjabs else []
        return ([self.following] if goes_on and self.following is not None else []) + target


def _is_branch(instruction: dis.Instruction) -> bool:
    return "JUMP" in instruction.opname and "_IF_" in instruction.opname


def _is_subscript(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_SUBSCR" or instruction.argrepr == "[]"


def _read(part: _Part) -> tuple[list[Path], _Part]:
    """Its paths, and the instructions that belong to none."""
    paths: list[Path] = []
    rest: _Part = []
    in_path = False
    for before, each in zip([part[0], *part], part, strict=False):
        if each.opname.startswith(_VARIABLES):
            paths += [(variable,) for variable in (each.argval if isinstance(each.argval, tuple) else [each.argval])]
            in_path = True
        elif in_path and each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            paths[-1] += (each.argval,)
        elif in_path and before.opname in _CONSTANTS and _is_subscript(each):
            paths[-1] += (Key(rest.pop().argval),)
        else:
            in_path &= each.opname in _CONSTANTS and before.opname not in _CONSTANTS
            rest.append(each)
            paths += [("__import__",)] * (each.opname == "IMPORT_NAME")
    return paths, rest


def _tested_in(part: _Part) -> _Part:
    """What a branch tests. Before that may come earlier arguments of a call."""
    depth = 0
    for place in reversed(range(len(part) - 1)):
        depth += dis.stack_effect(part[place].opcode, part[place].arg)
        if depth >= 1:
            return part[place:]
    return part


def _expression_of(part: _Part, following: int | None, first_line: int) -> Expression:
    end = part[-1]
    operands, rest = _read(_tested_in(part) if _is_branch(end) else part)
    constants = [each.argval for each in rest if each.opname in _CONSTANTS]
    formats = any(isinstance(each, str) and "%" in each for each in constants)
    signs = {each.argrepr for each in rest if each.opname == "BINARY_OP"} - ({"%"} if formats else set())
    steps = [each.opname for each in rest if each is not end and not each.opname.startswith(_WITHOUT_EFFECT)]
    return Expression(
        start=part[0].offset,
        end=end,
        taker=end,
        following=following,
        line=(end.positions and end.positions.lineno) or first_line,
        paths=_read(part)[0],
        has_value=any(each.opname.startswith(("LOAD_", "RETURN_CONST")) and each.argval is not None for each in part),
        operands=[] if "NONE" in end.opname else operands,
        constants=[each for each in constants if isinstance(each, int | float)],
        is_stepwise=bool(
            signs & {"%", "//", ">>", "&"} or {"COMPARE_OP", "CONTAINS_OP"} & {each.opname for each in rest}
        ),
        looks_up=any(map(_is_subscript, rest)),
        only_compares=_is_branch(end) and steps in ([], ["COMPARE_OP"]),
        takes_remainder="%" in signs,
    )


def _instructions_in(code: CodeType) -> tuple[_Part, set[int]]:
    """With the targets of jumps. One that has a prefix is given its offset, since a trace stops only there."""
    every = list(dis.get_instructions(code))
    whole: _Part = []
    prefix = None
    for each in every:
        prefix = each.offset if prefix is None else prefix
        if each.opname != "EXTENDED_ARG":
            whole.append(each._replace(offset=prefix))
            prefix = None
    return whole, {each.offset for each in every if each.is_jump_target}


@functools.cache
def expressions_in(code: CodeType, _file: str) -> dict[int, Expression]:
    """By their first offset. The file is for the cache, since code compares equal whatever its file."""
    instructions, targets = _instructions_in(code)
    found: dict[int, Expression] = {}
    part: _Part = []
    for each, after in zip(instructions, [*instructions[1:], None], strict=True):
        part.append(each)
        if each.opname.startswith(_ENDS) or "_JUMP_" in each.opname or after is None or after.offset in targets:
            found[part[0].offset] = _expression_of(part, after and after.offset, code.co_firstlineno)
            part = []
    for start, first in reversed(found.items()):
        name = first.end.opname
        passes_value = not first.is_branch and (name == "JUMP_FORWARD" or not name.startswith(_ENDS))
        if passes_value and first.successors:
            last = found[first.successors[-1]]
            if last.start == last.end.offset or (last.stored_attribute and len(last.paths) == 1):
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
        _ = value.__class__  # `isinstance` reads it, which fails for a half-built proxy.
        return value
    return UNKNOWN
