"""src/launch puts this folder on PYTHONPATH, so every Python of a command runs this file first, however old it is."""

import importlib
import json
import os
import sys


class _RefuseTorch:
    """A Python that cannot load dryfit may do its own chores, but it must not train for real."""

    def __init__(self, cause: Exception) -> None:
        self._cause = cause

    def find_spec(self, name: str, *_where: object) -> None:
        if name == "torch":
            sys.exit(f"dryfit: {sys.executable} cannot load dryfit ({self._cause}). Run the dryfit of that Python.")


def _join_the_run() -> None:
    folder = os.environ["DRYFIT_RUN_FOLDER"]
    with open(os.path.join(folder, "command.json"), encoding="utf-8") as file:
        command = json.load(file)
    own_path = list(sys.path)
    sys.path += command["package_path"]
    try:
        supervised = importlib.import_module("dryfit._agent.supervised")
    except Exception as error:
        sys.meta_path.insert(0, _RefuseTorch(error))
        return
    finally:
        sys.path[:] = own_path
    supervised.start(folder, command)


def _run_the_hidden_one() -> None:
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError:
        sys.modules[__name__] = ours


sys.path[:] = [place for place in sys.path if place != os.path.dirname(__file__)]
try:
    _join_the_run()
except Exception:  # Python would print a line and go on, with no virtual GPU.
    sys.excepthook(*sys.exc_info())
    os._exit(1)
_run_the_hidden_one()
