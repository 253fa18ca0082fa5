"""One line that says how far a long run has come."""

import contextlib
import os

_TERMINAL_SECONDS, _LOG_SECONDS = 0.25, 20


class Progress:
    """A terminal gets one line that is written over, and a log gets a line now and then."""

    def __init__(self, *, shown: bool) -> None:
        self._is_terminal = os.isatty(2)
        self._interval = _TERMINAL_SECONDS if self._is_terminal else _LOG_SECONDS
        self._due = max(self._interval, 1) if shown else float("inf")
        self._is_on_screen = False

    def is_due(self, seconds: float) -> bool:
        return seconds >= self._due

    def show(self, seconds: float, text: str) -> None:
        self._due, self._is_on_screen = seconds + self._interval, self._is_terminal
        _write(f"\x1b[K{text}\r" if self._is_terminal else f"{text}\n")

    def clear(self) -> None:
        if self._is_on_screen:
            _write("\x1b[K")


def _write(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, text.encode())
