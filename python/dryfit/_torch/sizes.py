"""Whether a value that code reads from a tensor goes on to decide a size, or is only logged or compared.

A Python number carries no trace of where it came from, so this follows it through the source instead: along
assignments, into the functions that it is passed to, and back to the callers that it is returned to.
"""

import ast
import contextlib
import functools
import inspect
import itertools
import linecache
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

from dryfit import _errors

_MOST_CALLERS = 4
_MOST_CALLEES = 2


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Every argument of these is a size,
_TAKE_SIZES = _words(
    "arange empty eye new_empty new_ones new_zeros one_hot ones rand randn randperm range tril_indices triu_indices"
    " zeros"
)
# and of these, every argument after the tensor.
_RESHAPE = _words(
    "adaptive_avg_pool1d adaptive_avg_pool2d broadcast_to chunk expand interpolate multinomial narrow"
    " pack_padded_sequence pad repeat repeat_interleave reshape resize_ split tensor_split tile topk unflatten unfold"
    " view"
)
_SIZE_POSITIONS = {"full": 0, "new_full": 0, "linspace": 2, "logspace": 2, "randint": -1}
_SIZE_KEYWORDS = _words(
    "input_split_sizes lengths max_len max_length maxlen minlength num_classes num_samples output_size"
    " output_split_sizes repeats scale_factor shape size split_size_or_sections total_length"
)
# What these give does not depend on a tensor's values.
_METADATA = _words("device dim dtype element_size len nbytes ndim numel shape size")
_CALCULATE = _words(
    "abs amax array as_tensor asarray ceil cumsum enumerate float floor int list max mean min round sorted sqrt sum"
    " tensor tuple zip"
)
_MODULES = _words("torch F functional rnn np numpy")

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.Module


def read_decides_shape() -> bool:
    """For the read that the calling frame is making."""
    frames = (frame for frame in _stack() if not _errors.is_ours(frame.f_code.co_filename))
    for frame in itertools.islice(frames, _MOST_CALLERS):
        if frame.f_globals.get("__name__") in ("torch.serialization", "torch.storage"):  # It only copies the bytes.
            return False
        key = (frame.f_code, frame.f_lasti)
        if key not in _outcomes:
            _outcomes[key] = (False, False)
            with contextlib.suppress(RecursionError):  # Generated source can nest without end.
                _outcomes[key] = _follow_from(frame)
        decides, is_returned = _outcomes[key]
        if decides or not is_returned:
            return decides
    return False


_outcomes: dict[tuple[CodeType, int], tuple[bool, bool]] = {}
_scopes: dict[CodeType, _Function | None] = {}


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back


def _follow_from(frame: FrameType) -> tuple[bool, bool]:
    """Whether the value of what the frame is running decides a size there, and whether it is returned."""
    scope = _scope_of(frame.f_code, frame.f_globals)
    if scope is None:
        return False, False
    flow = _Flow(scope, frame.f_globals, _MOST_CALLEES, reads=_running_nodes(scope, frame))
    # Reading `locals()` would keep the frame's tensors alive on Python 3.12 and earlier, so `self` is found by name.
    flow.owner = frame.f_globals.get(frame.f_code.co_qualname.partition(".")[0])
    return flow.follow()


@functools.lru_cache(maxsize=32)
def _parse(source: str) -> ast.Module | None:
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        return ast.parse(source)
    return None


def _scope_of(code: CodeType, names: Mapping[str, Any]) -> _Function | None:
    """The source of a function. A comprehension's or a lambda's is that of the function around it."""
    if code not in _scopes:
        _scopes[code] = _find_scope(code, names)
    return _scopes[code]


def _find_scope(code: CodeType, names: Mapping[str, Any]) -> _Function | None:
    tree = _parse("".join(linecache.getlines(code.co_filename, dict(names))))
    if tree is None or not tree.body or code.co_name == "<module>":
        return tree if tree and tree.body else None
    around = [
        node
        for node in ast.walk(tree)
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef))
        and min(each.lineno for each in (node, *node.decorator_list)) <= code.co_firstlineno <= (node.end_lineno or 0)
    ]
    return around[-1] if around else tree


def _own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(scope):
        if not isinstance(child, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            yield child
            yield from _own_nodes(child)


def _running_nodes(scope: _Function, frame: FrameType) -> set[ast.AST]:
    """The call or the indexing that the frame is in, if its source shows one."""
    _, last_line, _, last_column = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    candidates = (node for node in _own_nodes(scope) if isinstance(node, (ast.Call, ast.Subscript)))
    return {node for node in candidates if (node.end_lineno, node.end_col_offset) == (last_line, last_column)}


def _name_of(function: ast.expr) -> str:
    return str(getattr(function, "attr", getattr(function, "id", "")))


def _variable(node: ast.expr) -> str:
    """A name such as `x` or `self.x`, also for an element of it."""
    return _variable(node.value) if isinstance(node, (ast.Subscript, ast.Starred)) else ast.unparse(node)


def _size_arguments(call: ast.Call) -> list[ast.expr]:
    name = _name_of(call.func)
    if name in _SIZE_POSITIONS:
        sizes = call.args[_SIZE_POSITIONS[name] :][:1]
    elif name in _RESHAPE:
        is_method = isinstance(call.func, ast.Attribute) and _name_of(call.func.value) not in _MODULES
        sizes = call.args if is_method else call.args[1:]
    elif name in _TAKE_SIZES:
        sizes = call.args[1:] if name == "one_hot" else call.args
    else:
        sizes = []
    is_sized = name in _SIZE_POSITIONS or name in _RESHAPE or name in _TAKE_SIZES
    keywords = _SIZE_KEYWORDS | {"end", "k", "length", "pad", "steps"} if is_sized else _SIZE_KEYWORDS - {"size"}
    return [*sizes, *(keyword.value for keyword in call.keywords if keyword.arg in keywords)]


class _Flow:
    """Where some values go within one function, whatever the order of its statements."""

    def __init__(self, scope: _Function, names: Mapping[str, Any], depth: int, reads: set[ast.AST]) -> None:
        self.owner: Any = None
        self.variables: set[str] = set()
        self._nodes = list(_own_nodes(scope))
        self._names = names
        self._depth = depth
        self._reads = reads
        self._decides_in_callee = False

    def follow(self) -> tuple[bool, bool]:
        count = -1
        while count < len(self.variables):
            count = len(self.variables)
            for node in self._nodes:
                self._assign(node)
        decides = any(self._is_size(node) for node in self._nodes) or self._decides_in_callee
        results = (node.value for node in self._nodes if isinstance(node, (ast.Return, ast.Yield)))
        return decides, any(self._carries(result) for result in results)

    def _assign(self, node: ast.AST) -> None:
        if isinstance(node, ast.Assign):
            for target in node.targets:
                self._bind(target, node.value)
        elif isinstance(node, (ast.AugAssign, ast.AnnAssign, ast.NamedExpr)):
            self._bind(node.target, node.value)
        elif isinstance(node, (ast.For, ast.comprehension)):
            self._bind(node.target, node.iter)
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "append":
            for argument in node.args:
                self._bind(node.func.value, argument)

    def _bind(self, target: ast.expr, value: ast.expr | None) -> None:
        if not isinstance(target, (ast.Tuple, ast.List)):
            if self._carries(value):
                self.variables.add(_variable(target))
            return
        values = value.args if isinstance(value, ast.Call) and _name_of(value.func) == "zip" else None
        values = value.elts if isinstance(value, ast.Tuple) else values
        for index, element in enumerate(target.elts):
            is_counter = index == 0 and isinstance(value, ast.Call) and _name_of(value.func) == "enumerate"
            if not is_counter:
                self._bind(element, values[index] if values and len(values) == len(target.elts) else value)

    def _carries(self, node: ast.AST | None) -> bool:
        if node is None or node in self._reads:
            return node is not None
        if isinstance(node, ast.Name):
            return node.id in self.variables
        if isinstance(node, ast.Attribute):
            return node.attr not in _METADATA and (ast.unparse(node) in self.variables or self._carries(node.value))
        if isinstance(node, ast.Call):
            if _name_of(node.func) in _CALCULATE:
                return any(map(self._carries, (node.func, *node.args)))
            return self._carries(node.func) or self._follow_into(node)
        if isinstance(node, ast.Subscript):
            return self._carries(node.value)
        if isinstance(node, ast.IfExp):
            return self._carries(node.body) or self._carries(node.orelse)
        if isinstance(node, (ast.ListComp, ast.SetComp, ast.GeneratorExp)):
            return self._carries(node.elt)
        is_flag_or_text = isinstance(node, (ast.Compare, ast.JoinedStr))
        return not is_flag_or_text and any(map(self._carries, ast.iter_child_nodes(node)))

    def _is_size(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Subscript):
            parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
            slices = [part for part in parts if isinstance(part, ast.Slice)]
            # torch also reads a tensor that is itself a bound.
            is_reading = node in self._reads and any(
                bound and not isinstance(bound, ast.Constant) for part in slices for bound in (part.lower, part.upper)
            )
            return is_reading or any(map(self._carries, slices))
        if not isinstance(node, ast.Call):
            return False
        self._follow_into(node)
        name = _name_of(node.func)
        is_reading = node in self._reads and (name in _TAKE_SIZES or name in _RESHAPE)
        return is_reading or any(map(self._carries, _size_arguments(node)))

    def _follow_into(self, call: ast.Call) -> bool:
        """Returns whether the callee gives the value back."""
        is_method = isinstance(call.func, ast.Attribute) and _name_of(call.func.value) == "self"
        if isinstance(call.func, ast.Attribute):
            holder = self.owner if is_method else self._names.get(_name_of(call.func.value))
            callee = inspect.getattr_static(holder, call.func.attr, None)
        else:
            callee = self._names.get(_name_of(call.func))
        skipped = 1 if is_method and not isinstance(callee, staticmethod) else 0
        if self._depth == 0 or not (inspect.isfunction(callee) or isinstance(callee, (staticmethod, classmethod))):
            return False
        function = inspect.unwrap(callee)  # type: ignore[arg-type]
        if not inspect.isfunction(function) or _errors.is_plumbing(function.__code__.co_filename):
            return False
        parameters = function.__code__.co_varnames[skipped : function.__code__.co_argcount]
        given = [*zip(parameters, call.args, strict=False), *((each.arg or "", each.value) for each in call.keywords)]
        variables = {name for name, argument in given if self._carries(argument)}
        if not variables or (scope := _scope_of(function.__code__, function.__globals__)) is None:
            return False
        inner = _Flow(scope, function.__globals__, self._depth - 1, reads=set())
        inner.owner, inner.variables = self.owner if is_method else None, variables
        decides, is_returned = inner.follow()
        self._decides_in_callee |= decides
        return is_returned
