"""time.time and time.perf_counter show the user's own code the predicted time, and libraries the real one.

Once a run is fast-forwarded, the other clocks of the code that runs its loop keep up too, so that its timers go off.
"""

import ctypes
import datetime
import functools
import gc
import pkgutil
import sys
import threading
import time
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

from dryfit import _C, _errors
from dryfit._hooks.imports import ModuleSearch
from dryfit._hooks.patches import Patches

_real_seconds = time.monotonic
_UNITS_IN_A_SECOND = {"time": 1, "perf_counter": 1, "time_ns": 10**9, "perf_counter_ns": 10**9}
_UNITS_OF_REAL_CLOCKS = {"monotonic": 1, "monotonic_ns": 10**9}


@ModuleSearch
def _modules_with_our_clock(names: dict[str, Any]) -> bool:
    return names.get("__name__") in ("time", "timeit", "__main__") or _errors.is_users(
        names.get("__file__") or "<frozen>"
    )


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__package__") or "").partition(".")[0]


def _set_now(method: Any) -> None:
    """The class is built in, so its attributes cannot be set in the usual way."""
    gc.get_referents(vars(datetime.datetime))[0]["now"] = method
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(datetime.datetime))


class _Replacement:
    """A class, because a Python function would become a method when stored in a class, and a built-in one does not."""

    def __init__(self, real: Callable[..., Any], for_users: Callable[..., Any] | None, clock: "ScriptClock") -> None:
        functools.update_wrapper(self, real)
        self._name, self._real, self._for_users, self._clock = real.__name__, real, for_users, clock
        self._units = (_UNITS_IN_A_SECOND | _UNITS_OF_REAL_CLOCKS).get(self._name)

    def __call__(self, *args: Any) -> Any:
        caller = sys._getframe().f_back
        if self._for_users is not None and self._clock.applies_to(caller):
            return self._for_users(*args)
        now = self._real(*args)
        return now if self._units is None else now + type(now)(self._units * self._clock.lead_for(caller))

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"time:{self._name}",)


class ScriptClock:
    """Between two readings it moves by the host's predicted time, or by the real time if the GPU got no work."""

    def __init__(self, patches: Patches) -> None:
        self.on_prediction: Callable[[], None] = lambda: None
        self.own_package = ""
        """An installed package that counts as the user's code, because it is what they started."""
        self._is_open = True
        self._ahead_seconds = 0.0
        self._slept_seconds = 0.0
        self._start = _real_seconds()
        self._last_real, self._last_event, self._last_predicted = self._start, 0, 0.0
        self._lock = threading.RLock()
        self._patches = patches
        self._loop_packages: set[str] | None = None
        self._lead_seconds = self._ahead_at_start = 0.0
        self._event_of_last_sleep = 0
        patches.callback(setattr, self, "_is_open", False)
        replacements: dict[Callable[..., Any], Callable[..., Any]] = {
            getattr(time, name): functools.partial(self._read, getattr(time, name)(), units)
            for name, units in _UNITS_IN_A_SECOND.items()
        }
        replacements[time.sleep] = functools.partial(self._sleep, time.sleep)
        self._replace(replacements)

    def run_ahead(self, loop_packages: set[str]) -> None:
        """From now on, a wait between two pieces of work on the GPU takes no real time."""
        self._read(0, 1)
        self._loop_packages, self._ahead_at_start = loop_packages, self._ahead_seconds
        self._replace(dict.fromkeys(getattr(time, name) for name in _UNITS_OF_REAL_CLOCKS))
        real_now = vars(datetime.datetime)["now"]

        def now(kind: type, /, *args: Any, **kwargs: Any) -> Any:
            return real_now(kind, *args, **kwargs) + datetime.timedelta(seconds=self.lead_for(sys._getframe().f_back))

        _set_now(classmethod(now))
        self._patches.callback(_set_now, real_now)

    def lead_for(self, caller: FrameType | None) -> float:
        """How far the run is ahead of the real clock, for code that runs its loop. It never goes back."""
        if self._loop_packages is None or caller is None or threading.current_thread() is not threading.main_thread():
            return 0
        if not (self._is_open and (self.applies_to(caller) or _package_of(caller) in self._loop_packages)):
            return 0
        self._read(0, 1)
        self._lead_seconds = max(self._lead_seconds, self._ahead_seconds - self._ahead_at_start)
        return self._lead_seconds

    def _replace(self, replacements: Mapping[Callable[..., Any], Callable[..., Any] | None]) -> None:
        by_id = {id(real): _Replacement(real, for_users, self) for real, for_users in replacements.items()}
        # A script has often copied them already, as in `from time import time`.
        for module in _modules_with_our_clock():
            copies = {key: by_id[id(value)] for key, value in vars(module).items() if id(value) in by_id}
            self._patches.update(module, **copies)

    def applies_to(self, caller: FrameType | None) -> bool:
        if not self._is_open or caller is None:
            return False
        package = _package_of(caller)
        return _errors.is_users(caller.f_code.co_filename) or (package != "" and package == self.own_package)

    def _read(self, origin: float, units: int) -> float:
        with self._lock:
            now, event = _real_seconds(), _C.event_position()
            if event != self._last_event and (predicted := _C.host_seconds()) is not None:
                passed = predicted - self._last_predicted + self._slept_seconds
                now = _real_seconds()  # Predicting took time too.
                self._ahead_seconds += passed - (now - self._last_real)
                self._last_event, self._last_predicted = event, predicted
                self.on_prediction()
            self._last_real, self._slept_seconds = now, 0
            return origin + type(origin)((now + self._ahead_seconds - self._start) * units)

    def _sleep(self, sleep: Callable[[float], None], seconds: float) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        # A loop that polls makes no work for the GPU between its waits, and so it really waits.
        if is_main and self._loop_packages is not None and self._event_of_last_sleep != _C.event_position():
            self._event_of_last_sleep = _C.event_position()
        else:
            sleep(seconds)
        self._slept_seconds += seconds if is_main else 0
