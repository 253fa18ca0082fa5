"""Triton: its launches go to their rules, and its source says which arguments a kernel reads and writes."""

from __future__ import annotations

import ast
import collections
import inspect
from typing import TYPE_CHECKING, Any

from dryfit._integrations import Library

if TYPE_CHECKING:
    from dryfit._front import Front

library = Library("triton", newest_known="3.9")

_LOADS = ("load", "_experimental_descriptor_load")
_STORES = ("store", "scatter", "_experimental_descriptor_store")
_OPAQUE = ("inline_asm", "extern_")


class _Accesses:
    """The parameters of a kernel that its loads and stores can reach. Where in doubt, a parameter counts as both."""

    def __init__(self, kernel: Any, callers: tuple[Any, ...] = ()) -> None:
        self.read: set[str] = set()
        self.written: set[str] = set()
        self._callers = (*callers, kernel.fn)
        self._scope = {**kernel.fn.__globals__, **inspect.getclosurevars(kernel.fn).nonlocals}
        self._origins = collections.defaultdict[str, set[str]](set, {name: {name} for name in kernel.arg_names})
        nodes = [node for statement in ast.parse(kernel.src).body[0].body for node in ast.walk(statement)]
        while any([self._follow_assignment(node) for node in nodes]):  # noqa: C419 (every node is followed in each round)
            pass
        for node in nodes:
            if isinstance(node, ast.Call):
                self._follow_call(node)

    def _parameters_in(self, node: ast.AST) -> set[str]:
        """A loaded value may be added to a pointer, but the result does not point to where it was loaded from."""
        if isinstance(node, ast.Name):
            return set(self._origins.get(node.id, ()))
        if isinstance(node, ast.Call) and _last_name(node).startswith((*_LOADS, "atomic_")):
            return set()
        return set().union(*map(self._parameters_in, ast.iter_child_nodes(node)))

    def _follow_assignment(self, node: ast.AST) -> bool:
        """Whether a variable has gained a parameter that it may point into."""
        value = getattr(node, "value", None) or getattr(node, "iter", None)
        targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
        if not isinstance(value, ast.AST) or targets == [None]:
            return False
        sources = self._parameters_in(value)
        names = [part.id for target in targets for part in ast.walk(target) if isinstance(part, ast.Name)]
        has_gained = any(not sources <= self._origins[name] for name in names)
        for name in names:
            self._origins[name] |= sources
        return has_gained

    def _follow_call(self, call: ast.Call) -> None:
        name, callee = _last_name(call), self._resolve(call.func)
        is_tritons = (getattr(callee, "__module__", None) or "").startswith("triton.")
        is_method = callee is None and isinstance(call.func, ast.Attribute)
        arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
        if (is_tritons or is_method) and name.startswith((*_LOADS, *_STORES, "atomic_")):
            named = [keyword.value for keyword in call.keywords if keyword.arg in ("pointer", "desc")]
            pointer = self._parameters_in(call.func if is_method else [*named, *arguments][0])
            self.read |= set() if name.startswith(_STORES) else pointer
            self.written |= set() if name.startswith(_LOADS) else pointer
        elif hasattr(callee, "arg_names") and not is_tritons and callee.fn not in self._callers:
            inner = _Accesses(callee, self._callers)
            given = {keyword.arg: keyword.value for keyword in call.keywords}
            for parameter, argument in [*zip(callee.arg_names, call.args, strict=False), *given.items()]:
                self.read |= self._parameters_in(argument) if parameter in inner.read else set()
                self.written |= self._parameters_in(argument) if parameter in inner.written else set()
        elif name.startswith(_OPAQUE) or not (is_tritons or is_method or name in ("range", "min", "max", "len")):
            for argument in arguments:
                self.read |= self._parameters_in(argument)
                self.written |= self._parameters_in(argument)

    def _resolve(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Attribute):
            return getattr(self._resolve(node.value), node.attr, None)
        return self._scope.get(node.id) if isinstance(node, ast.Name) and node.id not in self._origins else None


def _last_name(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


_accesses_by_function: dict[object, _Accesses] = {}  # Hashing a kernel itself would compile its dependencies.


def _launch(kernel: Any, *args: Any, grid: Any = None, warmup: Any = None, **kwargs: Any) -> Any:
    from dryfit import _rules

    while not inspect.isfunction(kernel.fn):  # Autotuners and heuristics wrap the kernel.
        kernel = kernel.fn
    if warmup:
        return None
    if (accesses := _accesses_by_function.get(kernel.fn)) is None:
        accesses = _accesses_by_function[kernel.fn] = _Accesses(kernel)
    given = {**dict(zip(kernel.arg_names, args, strict=False)), **kwargs}
    reads, writes = ([given[name] for name in given if name in names] for names in (accesses.read, accesses.written))
    return _rules.run_raw_kernel(
        "Triton",
        _rules.full_name(kernel),
        args,
        kwargs,
        short_name=kernel.fn.__name__,
        reads_and_writes=(reads, writes),
    )


@library.on_gpu("triton.runtime.jit")
def _catch_launches(front: Front, module: Any) -> None:
    front.patches.wrap(module.JITFunction, "run", lambda _run, *args, **kwargs: _launch(*args, **kwargs))


@library.on_gpu("triton.runtime.autotuner")
def _skip_autotuning(front: Front, module: Any) -> None:
    front.patches.wrap(module.Autotuner, "run", lambda _run, *args, **kwargs: _launch(*args, **kwargs))
