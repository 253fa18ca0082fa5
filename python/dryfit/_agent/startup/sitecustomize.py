"""The sandbox puts this folder on PYTHONPATH, so every Python of a command runs this file first, however old it is."""

import importlib
import os
import sys


class _RefuseTorch:
    """A Python that cannot load dryfit may do its own chores, but it must not train for real."""

    def __init__(self, cause: Exception) -> None:
        self._cause = cause

    def find_spec(self, name: str, *_where: object) -> None:
        if name == "torch":
            sys.exit(f"dryfit: {sys.executable} cannot load dryfit ({self._cause}). Run the dryfit of that Python.")


def _keep_bytecode() -> None:
    """Packages that were installed without bytecode would be compiled in every run. Theirs goes to our own folder."""
    loading = vars(sys.modules["_frozen_importlib_external"])
    usual = loading["cache_from_source"]
    folder = os.path.normpath(os.environ["DRYFIT_RUN_FOLDER"] + "/../../../bytecode")
    installed = (os.path.dirname(os.__file__), os.path.join(os.environ["DRYFIT_RUN_SOURCES"], "dryfit", ""))

    def cache_from_source(source: str, *args: object, **kwargs: object) -> object:
        path = usual(source, *args, **kwargs)
        is_installed = path.startswith(installed) or ("-packages/" in path and path.startswith("/"))
        return folder + path if is_installed and not os.access(path, os.F_OK) else path

    loading["cache_from_source"] = cache_from_source


def _join_the_run() -> None:
    own_path = list(sys.path)
    sys.path += [os.environ["DRYFIT_RUN_SOURCES"], os.environ["DRYFIT_RUN_BINARIES"]]
    try:
        _keep_bytecode()
        supervised = importlib.import_module("dryfit._agent.supervised")
    except Exception as error:
        sys.meta_path.insert(0, _RefuseTorch(error))
        return
    finally:
        sys.path[:] = own_path
    supervised.start()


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
