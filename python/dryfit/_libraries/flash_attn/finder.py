"""Makes flash-attn importable where it is not installed, but only for code that cannot go on without it.

Code that has a fallback gets its fallback. That usually needs more memory, so guessing that the real machine has the
package could give a wrong "fits".
"""

import ast
import importlib
import importlib.machinery
import linecache
import os
import sys
import traceback
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from dryfit import _errors
from dryfit._hooks import manifest

SWITCH = "DRYFIT_FLASH_ATTN"
_SOURCES = {name: source for library in manifest.LIBRARIES for name, source in library.stand_ins.items()}
_CATCH_A_FAILED_IMPORT = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}
_STOOD_IN = "flash-attn is not installed here, and dryfit stood in for it. The real machine needs it."
_FELL_BACK = (
    f"flash-attn is not installed here, so the script's fallback ran. If the real machine has it, set {SWITCH}=1."
)


def _names_in(node: ast.AST) -> set[str]:
    return {getattr(part, "id", None) or getattr(part, "attr", "") for part in ast.walk(node)}


def _goes_on_after_failed_import(node: ast.AST) -> bool:
    if isinstance(node, ast.With):
        return any(_names_in(item) & _CATCH_A_FAILED_IMPORT for item in node.items)
    for handler in node.handlers if isinstance(node, ast.Try) else ():
        if handler.type is None or _names_in(handler.type) & _CATCH_A_FAILED_IMPORT:
            return not (isinstance(handler.body[-1], ast.Raise) or "exit" in _names_in(handler.body[-1]))
    return False


def _is_guarded(frame: FrameType) -> bool:
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except SyntaxError:
        return False
    blocks = (node for node in ast.walk(tree) if isinstance(node, ast.Try | ast.With))
    around = (node for node in blocks if node.lineno <= frame.f_lineno <= (node.body[-1].end_lineno or 0))
    return any(map(_goes_on_after_failed_import, around))


def _has_fallback(frames: list[FrameType]) -> bool:
    """Whether this only asks for the package, or is an import, perhaps within others, whose failure is caught."""
    for frame in frames:
        if frame.f_globals.get("__name__", "").startswith(("importlib", "_frozen_importlib")):
            if frame.f_code.co_name == "find_spec":
                return True
        elif _is_guarded(frame):
            return True
        elif frame.f_code.co_name != "<module>" or frame.f_globals.get("__name__") == "__main__":
            break
    return False


def _is_the_users_question(frames: list[FrameType]) -> bool:
    """Many libraries look for the package as they are imported, and never use it."""
    for frame in frames:
        file = frame.f_code.co_filename
        if _errors.is_users(file):
            return "flash" in linecache.getline(file, frame.f_lineno).lower()
    return False


def fill(module: ModuleType, source: str) -> ModuleType:
    functions = vars(importlib.import_module(f"dryfit._libraries.{source}"))
    vars(module).update({name: value for name, value in functions.items() if name == "__version__" or name[0] != "_"})
    return module


class Finder:
    """It comes last in sys.meta_path, so an installed package is found before it is asked."""

    def __init__(self, assume: Callable[[str], None]) -> None:
        self.is_needed = os.environ.get(SWITCH, "0") not in ("", "0")
        self._assume = assume
        self._made: set[str] = set()

    def find_spec(self, name: str, *_arguments: Any) -> importlib.machinery.ModuleSpec | None:
        package = name.partition(".")[0]
        if name not in _SOURCES and package in self._made:
            raise ModuleNotFoundError(
                f"dryfit stands in only for flash-attn's attention, not for {name}. Install its Python alone: "
                "FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE pip install --no-build-isolation flash-attn",
                name=name,
            )
        if name not in _SOURCES or (name != package and package not in self._made):
            return None
        if name == package and name != "flash_attn_2_cuda" and not self.is_needed:
            frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
            frames = [frame for frame in frames if not _errors.is_ours(frame.f_code.co_filename)]
            if _has_fallback(frames):
                if _is_the_users_question(frames):
                    self._assume(_FELL_BACK)
                return None
        return importlib.machinery.ModuleSpec(name, self, is_package=name in ("flash_attn", "flash_attn_3"))  # type: ignore[arg-type]

    def create_module(self, _spec: Any) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        fill(module, _SOURCES[module.__name__])
        module.__file__ = __file__
        self._made.add(module.__name__)
        if module.__name__ in ("flash_attn", "flash_attn_3"):
            importlib.import_module(f"{module.__name__}.flash_attn_interface")
        self._assume(_STOOD_IN)

    def close(self) -> None:
        sys.meta_path.remove(self)
        for name in self._made:
            sys.modules.pop(name, None)
