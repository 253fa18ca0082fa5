"""Reads the user's code around the running lines: how long its loops are, and what lies ahead that changes memory."""

import ast
import contextlib
import dataclasses
import functools
import inspect
import linecache
import math
import re
import sys
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch

from dryfit import _errors

VALIDATION, THAW = "Validation", "Unfreezing"
_DEEPEST_CALL = 3
_UNKNOWN = object()
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_PURE_CALLS = ("len", "int", "min", "max", "range")
_PROGRESS = re.compile("epoch|step|iter|batch_idx")
_MODEL = re.compile("model|net|generat|sampl|encod|decod|forward|predict", re.IGNORECASE)

Line = tuple[str, int]


def _user_frames() -> list[FrameType]:
    """Innermost first."""
    return [frame for frame, _ in traceback.walk_stack(sys._getframe()) if _errors.is_users(frame.f_code.co_filename)]


def running_lines() -> tuple[Line, ...]:
    return tuple((frame.f_code.co_filename, frame.f_lineno) for frame in _user_frames())


def current_line() -> str:
    return "".join(f"{_errors.short_path(file)}:{line}" for file, line in running_lines()[:1])


@functools.lru_cache(8)
def _parse(text: str) -> ast.Module:
    return ast.parse(text)


@functools.cache
def _body_in(file: str, code: CodeType) -> Any:
    """The syntax of the module or function that this code is; an empty one where there is no source."""
    with contextlib.suppress(SyntaxError, ValueError):
        tree = _parse("".join(linecache.getlines(file)))
        if code.co_name == "<module>":
            return tree
        for node in ast.walk(tree):
            if not isinstance(node, ast.FunctionDef) or node.name != code.co_name:
                continue
            if min([node.lineno, *(each.lineno for each in node.decorator_list)]) == code.co_firstlineno:
                return node
    return ast.Module([], [])


def _body_of(code: CodeType) -> Any:
    return _body_in(code.co_filename, code)  # Code compares equal whatever its file.


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """What runs when this does, which the functions defined in it do not."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, _FUNCTIONS):
            yield child
            yield from _own_nodes(child)


def _holds(node: Any, line: int) -> bool:
    return bool(node.lineno <= line <= node.end_lineno)


def _name_of(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


@functools.cache
def _takes_one_for_granted(code: CodeType, line: int) -> bool:
    around = [node for node in _own_nodes(_body_of(code)) if hasattr(node, "lineno") and _holds(node, line)]
    takes_one = any(
        isinstance(node, ast.Call) and _name_of(node.func) == "next" and len(node.args) == 1 for node in around
    )
    caught = (each.type for node in around if isinstance(node, ast.Try) for each in node.handlers)
    return takes_one and not any(
        each is None or re.search(r"StopIter|\bException", ast.unparse(each)) for each in caught
    )


def expects_an_end() -> bool:
    """False if the caller, or the user's code, is in a bare `next(batches)`, which counts on the loader's length."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    caller = next((frame for frame in frames if not _errors.is_ours(frame.f_code.co_filename)), None)
    asked = filter(None, (caller, *_user_frames()[:1]))
    return not any(_takes_one_for_granted(frame.f_code, frame.f_lineno) for frame in asked)


def _scope_of(frame: FrameType) -> dict[str, Any]:
    own = frame.f_locals
    scope = {**frame.f_globals, **own}
    # Before Python 3.13 the frame keeps this copy of its variables, which would keep their tensors alive.
    if type(own) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        own.clear()
    return scope


def _value_of(node: ast.expr, scope: dict[str, Any]) -> Any:
    """The value of an expression that calls none of the user's code, and computes with no tensor."""
    for each in ast.walk(node):
        is_impure = isinstance(each, ast.Call) and not (isinstance(each.func, ast.Name) and each.func.id in _PURE_CALLS)
        if is_impure or isinstance(each, ast.NamedExpr | ast.comprehension):
            return _UNKNOWN
    if not ast.unparse(node).startswith(("len(", "range(")):
        parts = (each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr))
        if any(
            each is _UNKNOWN or isinstance(each, torch.Tensor) for each in (_value_of(part, scope) for part in parts)
        ):
            return _UNKNOWN
    try:
        return eval(compile(ast.Expression(node), "<dryfit>", "eval"), scope)
    except Exception:
        return _UNKNOWN


def _length_of(items: ast.expr, scope: dict[str, Any]) -> int:
    """0 where it cannot be told."""
    if isinstance(items, ast.Call) and items.args:
        name = _name_of(items.func)
        if name in ("enumerate", "tqdm", "track", "zip", "iter", "reversed"):
            return _length_of(items.args[0], scope)
        if name == "islice" and len(items.args) == 2:
            return end if type(end := _value_of(items.args[1], scope)) is int else 0
        if name == "trange":
            items = ast.parse(f"range({', '.join(map(ast.unparse, items.args))})", mode="eval").body
    try:
        return len(_value_of(items, scope))
    except Exception:
        return 0


@dataclasses.dataclass(frozen=True)
class Landmark:
    """Lines that have yet to validate or to unfreeze, unless they are seen to run."""

    kind: str
    file: str
    first: int
    last: int
    is_scheduled: bool
    """It waits for a step or an epoch of a certain number."""
    depth: int
    """0 in the loop of steps, 1 in a loop around it, 2 after them."""

    def __str__(self) -> str:
        return f"{_errors.short_path(self.file)}:{self.first}"

    def is_among(self, lines: set[Line]) -> bool:
        return any((self.file, line) in lines for line in range(self.first, self.last + 1))


def _kinds_in(node: Any, scope: dict[str, Any], depth: int = 0) -> set[str]:
    """What a statement or a function does, with the user's functions that it calls."""
    kinds = set()
    nodes = list(_own_nodes(node)) if depth else [node, *_own_nodes(node)]
    calls = [each for each in nodes if isinstance(each, ast.Call)]
    for each in nodes:
        if isinstance(each, ast.Assign) and _name_of(each.targets[0]) == "requires_grad":
            kinds |= set() if ast.unparse(each.value) == "False" else {THAW}
    names = [_name_of(call.func) for call in calls]
    without_gradients = not {"no_grad", "inference_mode"}.isdisjoint(map(_name_of, nodes))
    for call, name in zip(calls, names, strict=True):
        callee = _value_of(call.func, scope)
        is_model = isinstance(callee, torch.nn.Module)
        if (name == "eval" and not call.args) or (without_gradients and (is_model or _MODEL.search(name))):
            kinds.add(VALIDATION)
        says_false = "False" in map(ast.unparse, (*call.args, *(each.value for each in call.keywords)))
        if re.search("unfreez|thaw", name) or (name == "requires_grad_" and not says_false):
            kinds.add(THAW)
        if inspect.isfunction(callee) or inspect.ismethod(callee):
            function = inspect.unwrap(callee)
            if hasattr(function, "__code__") and _errors.is_users(function.__code__.co_filename):
                found = kinds_of(function, getattr(callee, "__self__", None), depth + 1)
                kinds |= found - {THAW} if says_false else found
                continue
        if name in ("evaluate", "validate", "generate"):
            kinds.add(VALIDATION)
    return kinds


def kinds_of(function: Any, owner: object, depth: int = 1) -> set[str]:
    if depth > _DEEPEST_CALL:
        return set()
    return _kinds_in(_body_of(function.__code__), {**function.__globals__, "self": owner}, depth)


class _Frame:
    def __init__(self, frame: FrameType) -> None:
        self.file, self.line, self.scope = frame.f_code.co_filename, frame.f_lineno, _scope_of(frame)
        self.body = _body_of(frame.f_code)
        around = [node for node in _own_nodes(self.body) if isinstance(node, ast.stmt) and _holds(node, self.line)]
        self.loops = [node for node in around if isinstance(node, ast.For | ast.While)]
        """Outermost first."""
        self.innermost: ast.AST | None = None
        """The loop of steps, if it is in this frame."""
        self.is_under_modulo = any(isinstance(node, ast.If) and "%" in ast.unparse(node.test) for node in around)
        changed = (
            node for loop in self.loops for node in _own_nodes(loop) if isinstance(node, ast.Name | ast.Attribute)
        )
        self._changing = {_name_of(node) for node in changed if isinstance(node.ctx, ast.Store)}
        if frame.f_code.co_name != "<module>":  # A function may be given the epoch, or find it on its object.
            self._changing |= {name for name in frame.f_code.co_varnames if _PROGRESS.fullmatch(name)}

    def _counts(self, test: ast.AST) -> bool:
        """Whether it depends on the number of a step or an epoch."""
        parts = (node for node in ast.walk(test) if isinstance(node, ast.Name | ast.Attribute))
        return any(
            (_name_of(node) in self._changing or _name_of(node) in ("global_step", "current_epoch"))
            and type(_value_of(node, self.scope)) is int
            for node in parts
        )

    def _branches(self, choice: ast.If) -> Iterator[tuple[list[ast.stmt], bool]]:
        """The branches that will surely run, and whether each waits for a number."""
        test = choice.test
        terms = test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]
        fixed = [_value_of(term, self.scope) for term in terms if not self._counts(term)]
        truths = [None if each is _UNKNOWN or isinstance(each, torch.Tensor) else bool(each) for each in fixed]
        if False in truths:
            yield choice.orelse, False
        elif self._counts(test):
            yield from ((choice.body, True), (choice.orelse, True))
        elif None not in truths:
            yield choice.body, False

    def landmarks(self, block: list[ast.stmt], depth: int, is_scheduled: bool = False) -> Iterator[Landmark]:
        for node in block:
            if isinstance(node, _FUNCTIONS) or (depth == 2 and node.end_lineno < self.line):  # type: ignore[operator]
                continue
            if _holds(node, self.line):
                inner = min(depth, int(node is not self.innermost)) if node in self.loops else depth
                if isinstance(node, ast.If) and node.orelse and self._counts(node.test):
                    yield from self.landmarks(node.orelse, inner, self.line < node.orelse[0].lineno)
                    yield from self.landmarks(node.body, inner, self.line >= node.orelse[0].lineno)
                    continue
                for name in ("body", "orelse", "finalbody"):
                    part = getattr(node, name, [])
                    if part and (not isinstance(node, ast.If) or part[0].lineno <= self.line <= part[-1].end_lineno):
                        yield from self.landmarks(part, inner)
            elif isinstance(node, ast.If):
                for branch, waits in self._branches(node):
                    yield from self.landmarks(branch, depth, is_scheduled or waits)
            else:
                # A helper that is given the step's number decides for itself.
                waits = is_scheduled or (isinstance(node, ast.Expr) and depth == 0 and self._counts(node))
                for kind in sorted(_kinds_in(node, self.scope)) if waits or depth else ():
                    yield Landmark(kind, self.file, node.lineno, node.end_lineno or node.lineno, waits, depth)

    def rounds_of(self, loop: ast.For | ast.While, is_alone: bool) -> int:
        if isinstance(loop, ast.For):
            return _length_of(loop.iter, self.scope)
        test = loop.test
        if is_alone and isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Lt | ast.LtE):
            end = _value_of(test.comparators[0], self.scope)
            return end if type(end) is int and _PROGRESS.search(ast.unparse(test.left)) else 0
        return 0


def _loops_out_of_sight() -> bool:
    """Whether a library's loop is running too, or code without source. The user's loops then count only a part."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        if _errors.is_ours(file) or _errors.is_plumbing(file):
            continue
        if not linecache.getlines(file):
            return True
        loops = (node for node in _own_nodes(_body_of(frame.f_code)) if isinstance(node, ast.For | ast.While))
        if not _errors.is_users(file) and any(_holds(loop, line) for loop in loops):
            return True
        if frame.f_globals.get("__name__") == "__main__" and frame.f_code.co_name == "<module>":
            break
    return False


def read_ahead(passes_per_step: int, batches: int) -> tuple[int, list[Landmark]]:
    """At the end of a step: the number of steps that the loops around it make, or 0; and what lies ahead.

    `batches` is the length of the loader that is being read, which an inner loop is taken to have if it shows none.
    """
    frames = [_Frame(frame) for frame in _user_frames()]
    loops = [(frame, loop) for frame in frames for loop in reversed(frame.loops)]
    landmarks: list[Landmark] = []
    if loops:
        loops[0][0].innermost = loops[0][1]
    for index, frame in enumerate(frames):
        # All of a function is inside the loop that calls it.
        outer = [each for each in frames[index + 1 :] if each.loops]
        landmarks += frame.landmarks(frame.body.body, 2 if not outer else int(outer[0].innermost is None))
    if not loops or any(isinstance(node, ast.Break | ast.Return) for node in _own_nodes(loops[0][1])):
        return 0, landmarks
    inner, *outer_rounds = (frame.rounds_of(loop, len(loops) == 1) for frame, loop in loops)
    if _loops_out_of_sight():
        return 0, landmarks
    rounds = math.prod(outer_rounds) * (inner or (batches if isinstance(loops[0][1], ast.For) else 0))
    return rounds // (passes_per_step if any(frame.is_under_modulo for frame in frames) else 1), landmarks


def thaws_in_hooks(owners: list[Any]) -> list[Landmark]:
    """For a framework's models and callbacks: the hooks that unfreeze weights."""
    landmarks = []
    for owner in owners:
        for name, hook in inspect.getmembers(type(owner), inspect.isfunction):
            code = hook.__code__
            is_hook = re.fullmatch(r"on_\w*(epoch|step|batch)\w*|training_step", name) and _errors.is_users(
                code.co_filename
            )
            if (is_hook or name == "finetune_function") and THAW in kinds_of(hook, owner):
                landmarks.append(Landmark(THAW, code.co_filename, code.co_firstlineno, 0, True, 1))
    return landmarks
