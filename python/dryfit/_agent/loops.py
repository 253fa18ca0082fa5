"""Stops a loop that waits for a made-up value to change, which it never will."""

import ast
import linecache
import sys
import traceback
from types import FrameType

from dryfit import _C, _errors
from dryfit._hooks.process import Process


def _loop_around(frame: FrameType) -> ast.While | ast.For | None:
    """The innermost loop that the frame is in."""
    try:
        nodes = list(ast.walk(ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))))
    except SyntaxError:
        return None
    loops = [node for node in nodes if isinstance(node, ast.While | ast.For)]
    around = [
        loop for loop in loops if frame.f_code.co_firstlineno <= loop.lineno <= frame.f_lineno <= (loop.end_lineno or 0)
    ]
    return max(around, key=lambda loop: loop.lineno, default=None)


def _open_ended_loop() -> tuple[int, str, int] | None:
    """The frame, file and line of the innermost loop on the stack, unless it has an end of its own."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        if not _errors.is_ours(file) and not _errors.is_plumbing(file) and (loop := _loop_around(frame)):
            is_open = isinstance(loop, ast.While) or ast.unparse(loop.iter).startswith(("count(", "itertools.count("))
            return (id(frame), file, loop.lineno) if is_open else None
    return None


def stop_if_spinning(process: Process, spins: _C.SpinWatch, step: int) -> None:
    if (loop := _open_ended_loop()) is None:
        return
    _, file, line = loop
    # A library's loop, such as that of `generate`, is more often long than endless. `--steps all` is patient too.
    if spins.look(ascii(loop), step, _errors.is_installed(file) or process.settings["steps"] is None):
        process.warn(
            f"The loop at {_errors.short_path(file)}:{line} was stopped: it read thousands of values that need "
            "real data and made no step, so it may be waiting for one to change. Give it a fixed number of rounds."
        )
        process.stop(fails=True)
