"""dryfit tells you what a PyTorch training step costs, before you run it."""

import importlib

from dryfit import _binaries

_torch_version, _binary_folder = _binaries.choose()
__path__.insert(0, _binary_folder)  # Where dryfit._C is.

# The names are in _public.py. It imports torch, so it waits until one is used: the command often needs none.
TYPE_CHECKING = False  # Importing typing would be a large part of the command's start.
if TYPE_CHECKING:
    from dryfit._public import *  # noqa: F403

    __version__: str
else:

    def __getattr__(name: str) -> object:
        if not name.startswith("_") or name in ("__all__", "__version__"):
            public = importlib.import_module("dryfit._public")
            globals().update({name: getattr(public, name) for name in public.__all__})
            globals().update(__all__=public.__all__, __version__=public._C.version)
        if name not in globals():
            raise AttributeError(f"module 'dryfit' has no attribute '{name}'")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})


def load_ipython_extension(shell: object) -> None:
    """`%load_ext dryfit` makes "cuda" a virtual GPU in a running notebook."""
    importlib.import_module("dryfit._agent.live").load(shell)


def unload_ipython_extension(shell: object) -> None:
    importlib.import_module("dryfit._agent.live").unload(shell)
