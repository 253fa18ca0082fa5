"""Adds to the sandbox's journal what only Python can tell: which files a script asks for, and its modules' sources.

A script that makes a file because it was missing would skip that work if the file were there. See src/sandbox/reuse.h.
"""

import contextlib
import os
import sys
from collections.abc import Callable
from importlib import machinery
from typing import Any

from dryfit import _errors
from dryfit._hooks.process import Process

_ASKED, _READ, _SEARCHED = b"?", b"r", b"s"


def _record(touch: bytes, path: Any) -> None:
    with contextlib.suppress(OSError, TypeError, ValueError):
        if not _errors.is_installed(path := os.path.abspath(os.fsdecode(path))):
            journal = os.open(os.environ["DRYFIT_RUN_JOURNAL"], os.O_WRONLY | os.O_APPEND)
            os.write(journal, touch + os.fsencode(path) + b"\0")
            os.close(journal)


def install(process: Process) -> None:
    def is_from_a_script() -> bool:
        """The standard library asks on its way to making a file, as `shutil.copy` does."""
        caller = sys._getframe()
        while caller.f_back and _errors.is_ours(caller.f_code.co_filename):
            caller = caller.f_back
        return caller.f_globals.get("__name__", "").partition(".")[0] not in sys.stdlib_module_names

    def answer(question: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if args and not process.doubts and is_from_a_script():
            with contextlib.suppress(TypeError):
                if not is_folder(args[0]):
                    _record(_READ if exists(args[0]) else _ASKED, args[0])
        return question(*args, **kwargs)

    def watch(owner: Any, *names: str) -> None:
        for name in names:
            process.patches.wrap(owner, name, answer)

    def stat_source(original: Any, loader: Any, path: str) -> Any:
        if _errors.is_users(path):
            _record(_READ, path)
        return original(loader, path)

    def search(original: Any, finder: Any) -> Any:
        """Otherwise any new file beside a script, such as a report, would count as a change to its input."""
        if not (folder := getattr(finder, "root", None) or getattr(finder, "path", ".")).endswith("-packages"):
            _record(_SEARCHED, folder)
        return original(finder)

    exists, is_folder = os.path.exists, os.path.isdir
    watch(os.path, "exists", "isfile", "isdir", "getsize", "getmtime")
    process.imports.after("pathlib", lambda pathlib: watch(pathlib.Path, "exists", "is_file", "is_dir", "stat"))
    process.patches.wrap(machinery.SourceFileLoader, "path_stats", stat_source)
    process.patches.wrap(machinery.FileFinder, "_fill_cache", search)
    process.imports.after(
        "importlib.metadata", lambda module: process.patches.wrap(module.FastPath, "children", search)
    )
