"""What the source of a Triton kernel says: which arguments it reads and writes, and whether it multiplies matrices."""

import ast
import collections
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

_LOADS = ("load", "gather", "_experimental_descriptor_load")
_STORES = ("store", "scatter", "_experimental_descriptor_store")
_OPAQUE = ("inline_asm", "extern_")
_BUILT_IN = ("range", "min", "max", "len", "float", "int")
_METADATA = ("dtype", "type", "shape")


class Source(NamedTuple):
    definition: ast.FunctionDef
    look_up: "Callable[[list[str]], Source | bool]"
    """For a dotted name that it calls: that function's source, or else whether it is one of Triton's own."""

    @property
    def parameters(self) -> list[str]:
        return [argument.arg for argument in self.definition.args.args]


def source_of(kernel: Any) -> Source:
    """The source of a function under @triton.jit."""
    scope = {**kernel.fn.__globals__, **inspect.getclosurevars(kernel.fn).nonlocals}

    def look_up(names: list[str]) -> Source | bool:
        found = scope.get(names[0])
        for name in names[1:]:
            found = getattr(found, name, None)
        if (getattr(found, "__module__", None) or "").startswith("triton."):
            return True
        return hasattr(found, "arg_names") and source_of(found)

    (definition,) = (node for node in ast.parse(kernel.src).body if isinstance(node, ast.FunctionDef))
    return Source(definition, look_up)


def source_in(text: str, name: str) -> Source:
    """The source of a function in a generated module, whose imports are all Triton's or torch's helpers for it."""
    functions = {node.name: node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef)}

    def look_up(names: list[str]) -> Source | bool:
        return Source(functions[names[0]], look_up) if names[0] in functions else True

    return Source(functions[name], look_up)


class Accesses:
    """How many loads and stores can reach each parameter. Where in doubt, a parameter counts as read and written."""

    def __init__(self, source: Source, callers: tuple[str, ...] = ()) -> None:
        self.loads, self.stores = collections.Counter[str](), collections.Counter[str]()
        self.multiplies = False
        self._source, self._callers = source, (*callers, source.definition.name)
        self._origins = collections.defaultdict[str, set[str]](set, {name: {name} for name in source.parameters})
        nodes = [node for statement in source.definition.body for node in ast.walk(statement)]
        assignments = [node for node in nodes if hasattr(node, "targets") or hasattr(node, "target")]
        while any([self._follow_assignment(node) for node in assignments]):  # noqa: C419 (all are followed in each round)
            pass
        for node in nodes:
            if isinstance(node, ast.Call):
                self._follow_call(node)

    def _parameters_in(self, node: ast.AST) -> set[str]:
        """A loaded value may be added to a pointer, but the result does not point to where it was loaded from."""
        if isinstance(node, ast.Name):
            return set(self._origins.get(node.id, ()))
        if isinstance(node, ast.Attribute) and node.attr in _METADATA:
            return set()
        if isinstance(node, ast.Call) and _names(node.func)[-1].startswith((*_LOADS, "atomic_")):
            return set()
        return set().union(*map(self._parameters_in, ast.iter_child_nodes(node)))

    def _follow_assignment(self, node: ast.AST) -> bool:
        """Whether a variable has gained a parameter that it may point into."""
        value = getattr(node, "value", None) or getattr(node, "iter", None)
        targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
        if not isinstance(value, ast.AST):
            return False
        sources = self._parameters_in(value)
        names = [part.id for target in targets for part in ast.walk(target) if isinstance(part, ast.Name)]
        has_gained = any(not sources <= self._origins[name] for name in names)
        for name in names:
            self._origins[name] |= sources
        return has_gained

    def _follow_call(self, call: ast.Call) -> None:
        names = _names(call.func)
        name, is_local = names[-1], not names[0] or names[0] in self._origins
        is_method = is_local and len(names) > 1
        callee = False if is_local else self._source.look_up(names)
        arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
        self.multiplies |= name in ("dot", "dot_scaled")
        if isinstance(callee, Source) and callee.definition.name not in self._callers:
            self._follow_into(callee, call)
        elif (callee is True or is_method) and name.startswith((*_LOADS, *_STORES, "atomic_")):
            named = [keyword.value for keyword in call.keywords if keyword.arg in ("pointer", "desc")]
            pointer = self._parameters_in(call.func if is_method else [*named, *arguments][0])
            self.loads.update(() if name.startswith(_STORES) else pointer)
            self.stores.update(() if name.startswith(_LOADS) else pointer)
        elif name.startswith(_OPAQUE) or not (callee is True or is_method or name in _BUILT_IN):
            for argument in arguments:
                self.loads.update(self._parameters_in(argument))
                self.stores.update(self._parameters_in(argument))

    def _follow_into(self, callee: Source, call: ast.Call) -> None:
        inner = Accesses(callee, self._callers)
        self.multiplies |= inner.multiplies
        given = {keyword.arg or "": keyword.value for keyword in call.keywords}
        for parameter, argument in [*zip(callee.parameters, call.args, strict=False), *given.items()]:
            reached = self._parameters_in(argument)
            self.loads.update([*reached] * inner.loads[parameter])
            self.stores.update([*reached] * inner.stores[parameter])


def _names(node: ast.AST) -> list[str]:
    """The parts of a dotted name. The first is empty if it starts with some other expression."""
    return [*_names(node.value), node.attr] if isinstance(node, ast.Attribute) else [getattr(node, "id", "")]
