"""What Python adds to an open virtual GPU: torch.cuda, and knowing which module and line is running."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

from dryfit import _C, _errors
from dryfit._hooks import adapting
from dryfit._hooks.imports import ImportHooks
from dryfit._hooks.patches import Patches
from dryfit._torch import (
    clock,
    compiling,
    cuda,
    cudnn,
    distributed,
    extensions,
    foreign,
    graphs,
    modules,
    moves,
    packing,
    savers,
    steps,
)

_USER, _LIBRARY, _BOUNDARY = range(3)
# Frames above these belong to whoever called dryfit, not to the model.
_ENTRY_POINTS = ("torch_model.py", "_api.py", "_fit.py", "__main__.py")
_open: "Front | None" = None


class Front:
    """The Python side of an open virtual GPU. The C++ library makes one as that opens."""

    def __init__(self, gpu: _C.VirtualGpu) -> None:
        global _open
        self.gpu = gpu
        self.on_made_up_value: Callable[[], None] = lambda: None
        self.on_free_memory: Callable[[], None] = lambda: None
        """Called when the program asks how much of the card is free."""
        self.on_join: Callable[[], None] = lambda: None
        """Called as the default process group is made."""
        self.repeat: Callable[[Any, Any, Callable[[], Any]], Any] = lambda _model, _arguments, call: call()
        """For a library's function that only runs a model without gradients: it may be skipped as one call."""
        self.packing = packing.Packing()
        self.patches = patches = Patches()  # Import hooks go on adding to it.
        with contextlib.ExitStack() as on_failure:
            on_failure.push(patches)
            self.imports = ImportHooks(patches)
            adapting.prepare_gpu(self)
            cuda.install(patches, gpu, lambda: self.on_free_memory())
            cudnn.install(patches)
            extensions.install(patches, gpu, self.imports)
            foreign.install(patches)
            distributed.install(patches, gpu, self.imports, lambda: self.on_join())
            self.savers = savers.Savers(patches, gpu, self.imports)
            self.moves = moves.Moves(patches)
            self.modules = modules.ModuleTracker(patches, gpu)
            self.steps = steps.StepTracker(patches, gpu, self.modules)
            self.clock = clock.ScriptClock(patches)
            graphs.install(patches, self.steps)
            self.compiler = compiling.Compiler(patches, gpu, self.imports, self.modules)
            gc.callbacks.append(_note_collection)
            patches.callback(gc.callbacks.remove, _note_collection)
            adapting.adapt_gpu(self)
            on_failure.pop_all()
        _open = self

    def close(self) -> None:
        global _open
        _open = None
        self.patches.close()


def _note_collection(phase: str, _details: object) -> None:
    _C.set_collecting_garbage(phase == "start")


def current() -> Front | None:
    return _open


@contextlib.contextmanager
def untracked() -> Iterator[None]:
    """Modules that run in this block are left out of the report."""
    with Patches() as patches:
        if _open:
            patches.set(_open.modules, "enabled", False)
        yield


def wrapper_like(wrapper: Any) -> Callable[[Any], Any] | None:
    """What makes another DTensor like this one from a shard. None for any other kind of tensor."""
    kind, spec = type(wrapper), getattr(wrapper, "_spec", None)
    return (lambda local: kind(local, spec, requires_grad=False)) if spec is not None else None


def role_of(file: str) -> tuple[int, bytes]:
    """Whether the search for the running line ends at this file, passes over it, or gives up; and its short name."""
    if _errors.is_ours(file):
        role = _BOUNDARY if file.endswith(_ENTRY_POINTS) else _LIBRARY
    else:
        role = _LIBRARY if _errors.is_plumbing(file) else _USER
    return role, _errors.short_path(file).encode(errors="backslashreplace")
