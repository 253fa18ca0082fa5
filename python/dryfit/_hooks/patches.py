"""Replacing attributes of other packages for a while."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

_ABSENT = object()


def _namespaces(module_name: str) -> Iterator[object]:
    """A module and the classes that it defines. Only types are asked, as lazy objects wake on any attribute."""
    module = sys.modules.get(module_name)
    if type(module) is ModuleType:
        yield module
        for value in list(vars(module).values()):
            if issubclass(type(value), type) and vars(value).get("__module__") == module_name:
                yield value


class Patches(contextlib.ExitStack):
    """Puts every attribute back, last first, when it closes.

    Code may have copied a replacement by then. Modules that were imported meanwhile get the original under their own
    names, and any other copy of a function passes its calls on to the original.
    """

    def __init__(self) -> None:
        super().__init__()
        # By the replacement's id: the replacement, which keeps that id taken, and the original.
        self._replacements: dict[int, tuple[object, Any]] = {}
        self._in_place = [True]  # Dynamo may trace a replacement, and would compile again if this ever changed.

    def set(self, owner: object, name: str, value: Any, *, exactly: bool = False) -> None:
        """A missing attribute is an AttributeError. With `exactly`, a function is not wrapped, and so copies of it go
        on as they are."""
        original = getattr(owner, name)
        if isinstance(value, FunctionType | MethodType | type) and not exactly:
            value = self._replacement(value, original)
        self.create(owner, name, value)

    def create(self, owner: object, name: str, value: Any) -> None:
        """Sets an attribute that need not exist."""
        original = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        if original is _ABSENT:
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, original)

    def update(self, owner: object, /, **values: Any) -> None:
        for name, value in values.items():
            self.set(owner, name, value)

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Sends a function's calls to `wrapper(original, *args, **kwargs)`. A class method's start with the class."""
        original, defined = getattr(owner, name), inspect.getattr_static(owner, name, None)
        is_decorated = isinstance(owner, type) and isinstance(defined, staticmethod | classmethod)
        original = defined.__func__ if is_decorated else original
        wrapped = functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))
        self.set(owner, name, type(defined)(wrapped) if is_decorated else wrapped)

    def force(self, owner: object, name: str, /, **values: Any) -> None:
        """Gives some of a function's arguments these values, whatever its callers say."""

        def call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            positions = list(inspect.signature(original).parameters)[: len(args)]
            args = (
                *(values.get(key, given) for key, given in zip(positions, args, strict=False)),
                *args[len(positions) :],
            )
            return original(*args, **kwargs | {key: value for key, value in values.items() if key not in positions})

        self.wrap(owner, name, call)

    def undo_changes_to(self, module_name: str) -> None:
        """When it closes, this module and its classes get back whatever other code has replaced since."""

        def restore(owner: object, saved: dict[str, Any]) -> None:
            for name, value in saved.items():
                if vars(owner).get(name, _ABSENT) is not value:
                    setattr(owner, name, value)

        for owner in _namespaces(module_name):
            self.callback(restore, owner, dict(vars(owner)))

    def _replacement(self, value: Callable[..., Any], original: Any) -> Callable[..., Any]:
        in_place = self._in_place

        def while_open(*args: Any, **kwargs: Any) -> Any:
            return (value if in_place else original)(*args, **kwargs)

        if not self._replacements:
            self.callback(self._retire_replacements, frozenset(sys.modules))
        replacement = value if isinstance(value, type) else functools.update_wrapper(while_open, value)
        self._replacements[id(replacement)] = (replacement, original)
        return replacement

    def _retire_replacements(self, earlier_modules: frozenset[str]) -> None:
        retired, self._replacements = self._replacements, {}
        self._in_place.clear()
        self._in_place = [True]  # If it is used again, the old replacements must not come back to life.
        for module_name in sys.modules.copy().keys() - earlier_modules:
            for owner in _namespaces(module_name):
                for name, value in list(vars(owner).items()):
                    is_static = type(value) is staticmethod
                    if pair := retired.get(id(value.__func__ if is_static else value)):
                        while id(pair[1]) in retired:  # It was replaced twice.
                            pair = retired[id(pair[1])]
                        setattr(owner, name, staticmethod(pair[1]) if is_static else pair[1])
