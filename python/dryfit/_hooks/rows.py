"""The kinds of row that the manifest is made of."""

import dataclasses
import importlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

from dryfit._errors import Error


@dataclasses.dataclass
class Row:
    """Names that other code of ours patches. The manifest only checks that they exist.

    The subclasses also patch them. Their `context` is the Front of a virtual GPU, or the Process of a command.
    """

    owner: str
    """A module, or "module:Class"."""
    names: str
    """Attributes of the owner, with spaces between them. They may be dotted."""
    _: dataclasses.KW_ONLY
    since: str = "0"
    """Releases before this one may lack the names,"""
    until: str = ""
    """and so may this one and those after it."""
    optional: bool = False
    """Any release may lack them."""

    @property
    def module(self) -> str:
        return self.owner.partition(":")[0]

    def targets(self) -> list[str]:
        """The names, as paths from the module."""
        return [f"{self.owner.partition(':')[2]}.{name}".lstrip(".") for name in self.names.split()]

    def patch(self, context: Any, owner: Any, name: str) -> None:
        pass


class InCudaBuilds(Row):
    """As Row, for names that torch's CPU build lacks."""


def _adapter(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"dryfit._libraries.{module}"), name)


@dataclasses.dataclass
class Wrap(Row):
    """Calls go to `function(context, original, *args, **kwargs)`, which is named from within _libraries."""

    function: str

    def patch(self, context: Any, owner: Any, name: str) -> None:
        function = _adapter(self.function)
        context.patches.wrap(owner, name, lambda *args, **kwargs: function(context, *args, **kwargs))


@dataclasses.dataclass
class Adapt(Row):
    """`function(context, module)` patches the names itself. It runs only if they all exist."""

    function: str

    def run(self, context: Any, module: Any) -> None:
        _adapter(self.function)(context, module)


@dataclasses.dataclass
class Force(Row):
    """Some arguments get these values, whatever the callers say."""

    arguments: Mapping[str, Any]
    unset: Sequence[str] = ()
    """Environment variables that would take the place of the arguments."""

    def patch(self, context: Any, owner: Any, name: str) -> None:
        def without_variables(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            for variable in self.unset:
                os.environ.pop(variable, None)
            return original(*args, **kwargs)

        context.patches.force(owner, name, **self.arguments)
        context.patches.wrap(owner, name, without_variables)


@dataclasses.dataclass
class Answer(Row):
    """Calls do nothing but return this. In a text, "{folder}" is a folder that is deleted after the command."""

    result: Any = None

    def patch(self, context: Any, owner: Any, name: str) -> None:
        result = self.result.format(folder=context.folder) if isinstance(self.result, str) else self.result
        context.patches.wrap(owner, name, lambda *_args, **_kwargs: result)


@dataclasses.dataclass
class Replace(Row):
    """The attributes get this value."""

    value: Any

    def patch(self, context: Any, owner: Any, name: str) -> None:
        context.patches.set(owner, name, self.value)


@dataclasses.dataclass
class Refuse(Row):
    """Calls raise an Error with this message."""

    message: str

    def patch(self, context: Any, owner: Any, name: str) -> None:
        def refuse(*_args: Any, **_kwargs: Any) -> None:
            raise Error(self.message)

        context.patches.wrap(owner, name, refuse)


class Saver(Row):
    """Methods that save a model into a folder. Outside a sandbox they are skipped, if its weights are not real."""

    def patch(self, context: Any, owner: Any, name: str) -> None:
        context.savers.guard_folder_savers(owner, name)


@dataclasses.dataclass
class Library:
    package: str
    oldest: str
    newest: str
    """The releases that dryfit knows, as MAJOR.MINOR."""
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Set as each Python process of a command starts. "{folder}" is as for Answer."""
    guards: Sequence[Row] = ()
    """Installed in each process of a command, to keep it from writing to a service. Without one, the run stops."""
    in_command: Sequence[Row] = ()
    """Installed in each process of a command."""
    savers: Sequence[Row] = ()
    """Installed while a virtual GPU is open, to keep made-up weights out of files. Without one, the run stops."""
    on_gpu: Sequence[Row] = ()
    """Installed while a virtual GPU is open."""
    patched_elsewhere: Sequence[Row] = ()
    """Checked while a virtual GPU is open, before the code that patches them runs."""
    caching_modules: Sequence[str] = ()
    """These remember answers about the GPU, which must not pass between the virtual one and the machine's own."""
    stand_ins: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """If the library is not installed: each of its modules that we imitate, and the module of ours that does."""
