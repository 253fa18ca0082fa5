"""time.time and time.perf_counter show the user's own code the predicted time, and libraries the real one."""

import functools
import pkgutil
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from dryfit import _C, _errors
from dryfit._hooks.imports import ModuleSearch
from dryfit._hooks.patches import Patches

_UNITS_IN_A_SECOND = {"time": 1, "perf_counter": 1, "time_ns": 10**9, "perf_counter_ns": 10**9}


@ModuleSearch
def _modules_with_our_clock(names: dict[str, Any]) -> bool:
    return names.get("__name__") in ("time", "timeit", "__main__") or _errors.is_users(
        names.get("__file__") or "<frozen>"
    )


class _Replacement:
    """A class, because a Python function would become a method when stored in a class, and a built-in one does not."""

    def __init__(self, real: Callable[..., Any], for_users: Callable[..., Any], clock: "ScriptClock") -> None:
        functools.update_wrapper(self, real)
        self._name, self._real, self._for_users, self._clock = real.__name__, real, for_users, clock

    def __call__(self, *args: Any) -> Any:
        return (self._for_users if self._clock.applies_to(sys._getframe().f_back) else self._real)(*args)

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
        self._start = time.monotonic()
        self._last_real, self._last_event, self._last_predicted = self._start, 0, 0.0
        self._lock = threading.RLock()
        patches.callback(setattr, self, "_is_open", False)
        replacements: dict[Callable[..., Any], Callable[..., Any]] = {
            getattr(time, name): functools.partial(self._read, getattr(time, name)(), units)
            for name, units in _UNITS_IN_A_SECOND.items()
        }
        replacements[time.sleep] = functools.partial(self._sleep, time.sleep)
        by_id = {id(real): _Replacement(real, for_users, self) for real, for_users in replacements.items()}
        # A script has often copied them already, as in `from time import time`.
        for module in _modules_with_our_clock():
            copies = {key: by_id[id(value)] for key, value in vars(module).items() if id(value) in by_id}
            patches.update(module, **copies)

    def applies_to(self, caller: FrameType | None) -> bool:
        if not self._is_open or caller is None:
            return False
        package = (caller.f_globals.get("__package__") or "").partition(".")[0]
        return _errors.is_users(caller.f_code.co_filename) or (package != "" and package == self.own_package)

    def _read(self, origin: float, units: int) -> float:
        with self._lock:
            now, event = time.monotonic(), _C.event_position()
            if event != self._last_event and (predicted := _C.host_seconds()) is not None:
                passed = predicted - self._last_predicted + self._slept_seconds
                now = time.monotonic()  # Predicting took time too.
                self._ahead_seconds += passed - (now - self._last_real)
                self._last_event, self._last_predicted = event, predicted
                self.on_prediction()
            self._last_real, self._slept_seconds = now, 0
            return origin + type(origin)((now + self._ahead_seconds - self._start) * units)

    def _sleep(self, sleep: Callable[[float], None], seconds: float) -> None:
        sleep(seconds)
        if threading.current_thread() is threading.main_thread():
            self._slept_seconds += seconds
