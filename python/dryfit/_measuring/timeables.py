"""What profiling needs from Python: classes as timeables, keywords as options, and marks around module calls."""

import inspect
import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import nn
from torch._C._profiler import _RecordFunctionFast

from dryfit import _C
from dryfit._api import ModelLike, make_request, make_workload
from dryfit._errors import UsageError
from dryfit._hooks.patches import Patches
from dryfit._models import function

Maker = TypeVar("Maker", bound=Callable[..., Any])

_marks = Patches()
_makers: dict[str, Callable[..., Any]] = {}
_names_by_file: dict[str, set[str]] = {}
_reloading: set[str] = set()  # The names that a file, which is being run again, may register again.


def _factory(name: str, make: Callable[..., Any]) -> Callable[[float], _C.Timeable]:
    def build(param_scale: float) -> _C.Timeable:
        try:
            made = make() if param_scale == 1 else make(param_scale=param_scale)
        except TypeError as error:
            if "param_scale" not in str(error):
                raise
            raise UsageError(f"{name} must take an optional `param_scale`, and pass it to super().__init__.") from None
        if not isinstance(made, _C.Timeable):
            raise UsageError(f"{name} must make a dryfit.Timeable, but made {type(made).__name__}.")
        return made

    return build


def _as_maker(given: Callable[..., Any]) -> Callable[..., Any]:
    """A function of the profiler is the `run` of a timeable. Anything else makes one."""
    if not inspect.isfunction(given) or list(inspect.signature(given).parameters) != ["profiler"]:
        return given
    return type(given.__name__, (_C.Timeable,), {"run": staticmethod(given)})


def register_timeable(name: str | None = None) -> Callable[[Maker], Maker]:
    """A decorator that makes a Timeable class, or a function of `profiler`, available to `dryfit profile` by name."""
    if callable(name):
        return register_timeable()(name)

    def register(make: Maker) -> Maker:
        own = make.__name__ if name is None else name
        if own not in _reloading:
            _C.register_timeable(own, lambda param_scale: _factory(own, _makers[own])(param_scale))
        _reloading.discard(own)
        _makers[own] = _as_maker(make)
        return make

    return register


def time_timeable(
    model: ModelLike, inputs: Any = None, loss_fn: Callable[..., Any] | None = None, **options: Any
) -> _C.Profile:
    """Profiles a registered timeable, or the training step of any model that `estimate` takes.

    The options are those of `dryfit profile`, with `record_shapes`, `profile_memory` and `with_modules` as switches.
    """
    if isinstance(model, _C.Timeable) or _is_timeable_class(model):
        raise UsageError("Call a timeable's own .time(), or register it and give its name.")
    parsed = make_request(options, _C.CommandName.profile).profile
    by_name = isinstance(model, str) and inputs is None and loss_fn is None
    return _C.time_timeable(str(model) if by_name else make_workload(model, inputs, loss_fn), parsed)


def time_all_timeables(**options: Any) -> list[_C.TimedOutcome]:
    """Profiles every registered timeable. One that fails has an `error` in place of its `profile`."""
    return _C.time_all_timeables(make_request(options, _C.CommandName.profile).profile)


def time_command(
    command: Sequence[str | os.PathLike[str]],
    schedule: _C.Schedule | None = None,
    *,
    log_dir: str | os.PathLike[str] | None = None,
    record_shapes: bool = True,
    profile_memory: bool = True,
    with_stack: bool = False,
    with_modules: bool = False,
    network: str = "reads",
) -> _C.Profile:
    """`dryfit profile -- COMMAND`: profiles a launch line for real, in other processes, and then stops it."""
    if isinstance(command, (str, os.PathLike)):
        raise UsageError('Give the command as a list of words, such as ["train.py", "--epochs", "1"].')
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    words: list[Any] = [os.fsencode(word) for word in command]
    switches = (record_shapes, profile_memory, with_stack, with_modules)
    return _C.time_command(words, schedule or _C.Schedule(), log_dir, *switches, network)


def _is_timeable_class(value: Any) -> bool:
    return inspect.isclass(value) and issubclass(value, _C.Timeable)


def load(spec: str) -> Callable[[float], _C.Timeable] | _C.Workload | None:
    """Runs the file, and returns the class or model that follows the colon. None stands for a registered name."""
    path, name = function.split_spec(spec)
    its_names, before = _names_by_file.setdefault(os.path.abspath(path), set()), set(_makers)
    _reloading.update(its_names)
    try:
        module = function.load_module(path)
    finally:
        _reloading.clear()
        its_names.update(set(_makers) - before)
    if ".py:" not in spec or name in _C.list_timeables():
        return None
    if _is_timeable_class(getattr(module, name, None)):
        return _factory(name, getattr(module, name))
    return function.workload(spec, function.find_function(module, path, name))


def mark_modules(marking: bool) -> None:
    """Puts a profiler range around each module call. Hooks would make some layers take another path."""
    _marks.close()
    if not marking:
        return
    call = nn.Module._call_impl
    names: dict[int, tuple[str, weakref.ref[nn.Module]]] = {}
    running = threading.local()

    def name_of(module: nn.Module) -> str:
        if id(module) not in names or names[id(module)][1]() is not module:
            root = ".".join(filter(None, [getattr(running, "name", ""), type(module).__name__]))
            names.update({id(part): (name, weakref.ref(part)) for name, part in module.named_modules(prefix=root)})
        return names[id(module)][0]

    def marked_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        outer, running.name = getattr(running, "name", ""), name_of(module)
        try:
            with _RecordFunctionFast(_C.MODULE_MARK + running.name):
                return call(module, *args, **kwargs)
        finally:
            running.name = outer

    _marks.set(nn.Module, "_call_impl", marked_call)
