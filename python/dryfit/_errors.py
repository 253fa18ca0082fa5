"""dryfit's exceptions, and the one-line form of everyone else's."""

import functools
import importlib.util
import os
import re
import sysconfig
import traceback
from types import TracebackType

_OURS = os.path.dirname(__file__) + os.sep
_TORCH = os.path.dirname(getattr(importlib.util.find_spec("torch"), "origin", None) or "torch/") + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_PACKAGES = "-packages" + os.sep  # Debian's are dist-packages.
_COMPILED = re.compile(r"/dryfit(-\d+)?/compiled/")  # What Inductor generated, in our own folder.
_HINTS = {"Expected more than 1 value per channel": "Batch norm cannot train on one value: use --batch 2 or more."}


class Error(RuntimeError):
    """The work could not be done."""


class UsageError(Error, ValueError):
    """The request itself is wrong: an unknown name, a value out of range, options that conflict."""


class SkippedCase(UsageError):
    """The options leave nothing in this model that needs a gradient."""


def is_ours(file: str) -> bool:
    return file.startswith(_OURS)


def is_installed(file: str) -> bool:
    return _PACKAGES in file


def is_plumbing(file: str) -> bool:
    """Whether it is Python's or torch's own, or generated, so that its lines point to no part of a model."""
    is_standard = file.startswith(_STANDARD) and _PACKAGES not in file
    return is_standard or _COMPILED.search(file) is not None or file.startswith((_TORCH, "<frozen", "<eval_with_key>"))


def is_model_code(file: str) -> bool:
    """Whether it is the user's, or a library's that is built on torch."""
    return not (is_ours(file) or is_plumbing(file))


@functools.cache
def is_users(file: str) -> bool:
    return is_model_code(file) and not is_installed(file)


def short_path(file: str) -> str:
    folder = os.getcwd() + os.sep
    return file.rpartition(_PACKAGES)[2].removeprefix(folder)


def _place(trace: TracebackType | None) -> str:
    """The innermost line of the user's own code, or else of a model library."""
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(trace)]
    frames = [(file, line) for file, line in frames if is_model_code(file)]
    own = [(file, line) for file, line in frames if is_users(file)]
    return "".join(f"{short_path(file)}:{line}: " for file, line in (own or frames)[-1:])


def describe(error: BaseException, trace: TracebackType | None) -> bytes:
    text = " ".join(str(error).strip().partition("\n\n")[0].partition("Exception raised from")[0].split())
    if isinstance(error, SyntaxError) and error.filename:
        text = f"{short_path(error.filename)}:{error.lineno}: SyntaxError: {error.msg}"
    elif not isinstance(error, Error):
        hints = "".join(f". {hint}" for cause, hint in _HINTS.items() if cause in text)
        text = f"{_place(trace)}{type(error).__name__}: {text[:500]}{hints}"
    return text.encode(errors="backslashreplace")
