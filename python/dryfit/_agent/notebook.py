"""Runs a notebook's cells in this process, from its own folder: python -m dryfit._agent.notebook FILE.ipynb"""

import importlib.util
import json
import linecache
import os
import sys
import types
from collections.abc import Callable
from typing import Any


def _cells(path: str) -> list[tuple[int, str]]:
    try:
        with open(path, "rb") as file:
            cells = enumerate(json.load(file)["cells"], 1)
        return [(number, "".join(cell["source"])) for number, cell in cells if cell["cell_type"] == "code"]
    except (ValueError, KeyError, TypeError) as error:
        sys.exit(f"dryfit: {path} is not a notebook ({error!r}). Save it again with Jupyter.")


def _interpreter() -> tuple[dict[str, Any], Callable[[str], str]]:
    """The cells' globals, and what turns a cell into Python. Only magics and `!` lines need IPython."""
    if importlib.util.find_spec("IPython") is None:
        module = sys.modules["__main__"] = types.ModuleType("__main__")
        return vars(module), str
    shell = make_shell()
    return shell.user_ns, shell.transform_cell


def make_shell() -> Any:
    shells: Any = importlib.import_module("IPython.core.interactiveshell")
    without_history = importlib.import_module("traitlets.config").Config(HistoryManager={"enabled": False})
    shell = shells.InteractiveShell.instance(config=without_history)
    shell.enable_gui = lambda _gui=None: None  # For %matplotlib.
    shell.builtin_trap.activate()
    return shell


def main(path: str) -> None:
    cells, name = _cells(path), os.path.basename(path)
    os.chdir(os.path.dirname(os.path.abspath(path)))
    # As in Jupyter, modules are found in whichever folder is the current one.
    sys.path[0], sys.argv[:] = "", [name, *sys.argv[2:]]
    names, translate = _interpreter()
    for number, cell in cells:
        source, label = translate(cell), f"{name}, cell {number}"
        linecache.cache[label] = (len(source), None, source.splitlines(keepends=True), label)
        exec(compile(source, label, "exec"), names)


if __name__ == "__main__":
    main(sys.argv[1])
