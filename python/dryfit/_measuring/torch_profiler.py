"""A timeable's settings and a profile's events, in the forms that torch.profiler has for them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch.autograd import profiler as autograd_profiler
from torch.autograd.profiler_util import EventList
from torch.profiler import ProfilerActivity

from dryfit import _C
from dryfit._errors import UsageError

_SAME_NAMES = ("log_dir", "record_shapes", "profile_memory", "with_stack", "with_modules", "with_flops")
_KEYS = (*_SAME_NAMES, "activities", "schedule", "on_trace_ready", "acc_events")


class ProfilerKeywords(dict[str, Any]):
    """The keywords of torch.profiler.profile. They are attributes too, as in a ProfilerArgs."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


def _is_overridden(timeable: _C.Timeable, hook: str) -> bool:
    return hook in getattr(timeable, "__dict__", ()) or getattr(type(timeable), hook).__module__ != _C.__name__


def usual_keywords(timeable: _C.Timeable, *args: Any, **kwargs: Any) -> ProfilerKeywords:
    """`Timeable._get_profiler_args`. It builds on `get_profiler_args`, so a class may override both."""
    is_hook = _is_overridden(timeable, "_get_profiler_args")
    usual: Any = (type(timeable) if is_hook else _C.Timeable).get_profiler_args(timeable, *args, **kwargs)
    if isinstance(usual, Mapping):
        return ProfilerKeywords(usual)
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA][: 1 + usual.with_gpu]
    same = {name: getattr(usual, name) for name in (*_SAME_NAMES, "schedule")}
    return ProfilerKeywords(same, activities=activities, on_trace_ready=None)


def _from_keywords(keywords: Mapping[str, Any], log_dir: Path | None) -> _C.ProfilerArgs:
    if unknown := [key for key in keywords if key not in _KEYS]:
        raise UsageError(f"The profiler cannot honour '{unknown[0]}'. It takes {', '.join(_KEYS)}.")
    args = _C.ProfilerArgs()
    args.record_shapes = args.profile_memory = False  # torch's defaults, for a dict that is written afresh.
    args.log_dir = None if "on_trace_ready" in keywords else log_dir
    for name in keywords.keys() & _SAME_NAMES:
        setattr(args, name, keywords[name])
    args.with_gpu = ProfilerActivity.CUDA in (keywords.get("activities") or [ProfilerActivity.CUDA])
    if callable(schedule := keywords.get("schedule")):
        args.set_custom_schedule(schedule)
    else:
        args.schedule = schedule
    if handler := keywords.get("on_trace_ready"):
        args.set_on_trace_ready(handler)
    return args


def ask_for_args(
    timeable: _C.Timeable, log_dir: Path | None, record_shapes: bool, profile_memory: bool, with_stack: bool
) -> _C.ProfilerArgs:
    """Calls whichever of the two hooks the timeable overrides."""
    if _is_overridden(timeable, "_get_profiler_args"):
        given = timeable._get_profiler_args(log_dir and str(log_dir), record_shapes, profile_memory, with_stack)
    else:
        given = timeable.get_profiler_args(log_dir, record_shapes, profile_memory, with_stack)
    if isinstance(given, Mapping):
        return _from_keywords(given, log_dir)
    if not isinstance(given, _C.ProfilerArgs):
        raise UsageError("get_profiler_args must return a ProfilerArgs or a dict, such as that of super(), changed.")
    return given


def events(profile: _C.Profile) -> EventList:
    """torch reads the events of each cycle, as it would its own. That is slow, so the profile keeps them."""
    if "_events" not in vars(profile):
        results = profile._kineto_results()
        if not results:
            raise UsageError("A saved profile holds totals, not events. Use its `operations`, or take it again.")
        device = "cuda" if profile.on_gpu else None
        settings: dict[str, Any] = {
            "use_device": device,
            "profile_memory": profile.peak_bytes is not None,
            "with_flops": True,
        }
        merged: Any = EventList(**settings)
        for result in results:
            reader: Any = autograd_profiler.profile(use_kineto=True, **settings)
            reader.kineto_results = result
            merged.extend(reader.function_events)
        merged._tree_built = True
        vars(profile)["_events"] = merged
    return vars(profile)["_events"]  # type: ignore[no-any-return]


def key_averages(
    profile: _C.Profile,
    group_by_input_shape: bool = False,
    group_by_stack_n: int = 0,
    group_by_overload_name: bool = False,
) -> Any:
    return events(profile).key_averages(group_by_input_shape, group_by_stack_n, group_by_overload_name)
