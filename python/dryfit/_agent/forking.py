"""Running a program many times at the cost of one import: this process imports its libraries, and its forks run it."""

import ast
import contextlib
import gc
import importlib
import importlib.util
import os
import runpy
import sys

from dryfit import _errors
from dryfit._agent.supervised import SupervisedProcess


def target_of(program: list[str]) -> list[str] | None:
    """A script, or "-m" and a module, with their arguments. None if this Python cannot stand in for the program's."""
    folder, name = os.path.split(program[0])
    is_this_python = folder == os.path.dirname(sys.executable) and name.startswith("python")
    words = program[1:] if program[1:2] != ["-u"] else program[2:]
    return words if is_this_python and words and (words[0] == "-m" or os.path.isfile(words[0])) else None


def _file_of(module: str) -> str:
    """Where a module would be found, without importing its package."""
    first, *rest = module.split(".")
    spec = importlib.util.find_spec(first)
    if spec is None or not rest or not spec.submodule_search_locations:
        return (spec and spec.origin) or ""
    path = os.path.join(spec.submodule_search_locations[0], *rest)
    return path + ".py" if os.path.isfile(path + ".py") else os.path.join(path, "__init__.py")


def _import_libraries(file: str, seen: set[str]) -> None:
    """Those that a file imports before it does anything else, such as setting variables that they read. The user's own
    modules are only looked into, because they may read the command line."""
    seen.add(file)
    with contextlib.suppress(Exception), open(file, "rb") as source:  # The script will meet the same error itself.
        for node in ast.parse(source.read()).body:
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                continue
            if not isinstance(node, ast.Import | ast.ImportFrom):
                return
            if isinstance(node, ast.ImportFrom) and node.level:
                continue
            for alias in node.names:
                module = alias.name if isinstance(node, ast.Import) else str(node.module)
                place = _file_of(module)
                if _errors.is_installed(place):
                    imported = importlib.import_module(module)
                    if isinstance(node, ast.ImportFrom):
                        getattr(imported, alias.name, None)  # Lazy packages import only now.
                elif place.endswith(".py") and place not in seen and not _errors.is_plumbing(place):
                    _import_libraries(place, seen)


def prepare(target: list[str]) -> None:
    is_module = target[0] == "-m"
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(target[0]))
    with contextlib.suppress(ImportError, ValueError):
        _import_libraries(_file_of(target[1]) if is_module else target[0], set())
    importlib.import_module("torch._dynamo")  # Every optimizer does.
    gc.freeze()


def run(process: SupervisedProcess, target: list[str]) -> None:
    """In a fork."""
    process.skips_shutdown = True
    process.program = [sys.executable, *target]
    sys.argv[:] = target[1:] if target[0] == "-m" else target
    process.begin_work()
    try:
        if target[0] == "-m":
            runpy.run_module(target[1], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(target[0], run_name="__main__")
    except SystemExit as request:
        sys.exit(request.code)  # Only this way does the process learn the status.
