"""Keeps checkpoints of tensors without contents from being written, unless a sandbox takes them."""

import contextlib
import functools
import io
import os
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from dryfit import _C
from dryfit._hooks.imports import ImportHooks
from dryfit._hooks.patches import Patches
from dryfit._tensors import buffers_in, parameters_in

# Written in place of a checkpoint that goes to an open file or a buffer.
PLACEHOLDER = b"dryfit skipped a checkpoint of tensors without contents"


class _Inspector(pickle.Pickler):
    """Finds every tensor that pickling an object would reach."""

    found = False

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            self.found |= value.is_cuda and _C.current_gpu() is not None
            with contextlib.suppress(RuntimeError):  # Sparse tensors and wrappers have no storage of their own.
                self.found |= not _C.has_contents(value.untyped_storage())
        elif isinstance(value, (torch.UntypedStorage, torch.TypedStorage)):
            self.found |= not _C.has_contents(getattr(value, "_untyped_storage", value))
        elif not isinstance(value, (type, types.FunctionType)) or getattr(value, "__qualname__", "").isidentifier():
            return None
        return 0


def lacks_contents(value: object) -> bool:
    if isinstance(value, torch.nn.Module) and lacks_contents([parameters_in(value), buffers_in(value)]):
        return True
    inspector = _Inspector(io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    try:
        inspector.dump(value)
    except Exception:  # With no way to look inside, the safe answer is the one that writes nothing.
        return inspector.found or _C.current_gpu() is not None
    return inspector.found


def _is_path(target: object) -> bool:
    return isinstance(target, (str, os.PathLike))


class Savers:
    def __init__(self, patches: Patches, gpu: _C.VirtualGpu, imports: ImportHooks) -> None:
        self.instead_of_skipping: Callable[[], None] | None = None  # If set, it is called and the save goes on.
        self.on_save: Callable[[], None] = lambda: None
        self._patches = patches
        self._gpu = gpu
        for owner in (torch, torch.serialization):
            patches.set(owner, "save", self._guarded_save(owner.save))
        imports.after("torch.distributed.checkpoint.state_dict_saver", self._guard_distributed)
        for scripted in (owner for owner in (torch.jit, torch.jit.RecursiveScriptModule) if hasattr(owner, "save")):
            self.guard(scripted, "save", lambda module, *_, **__: lacks_contents(list(module.state_dict().values())))
        self.guard(torch.export, "save", lambda ep, *_, **__: lacks_contents(list(ep.state_dict.values())))
        imports.after(
            "torch.onnx", lambda module: self.guard(module, "export", lambda model, *_, **__: lacks_contents(model))
        )

    def lets_through(self) -> bool:
        """Whether a checkpoint without contents, which is about to be saved, may really be."""
        self.on_save()
        if self.instead_of_skipping is not None:
            self.instead_of_skipping()
        return self.instead_of_skipping is not None

    def note(self, what: str) -> None:
        if _C.current_gpu() is not None:
            self._gpu.assume(f"Skipped {what}: the tensors have no real contents.")

    def skip(self, target: Any) -> None:
        if _is_path(target):
            self.note(f"writing {os.fspath(target)}")
        else:
            target.write(PLACEHOLDER)
            self.note("serialising a checkpoint")

    def _guarded_save(self, save: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(save)
        def guarded(obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
            if lacks_contents(obj) and not self.lets_through():
                self.skip(f)
            else:
                save(obj, f, *args, **kwargs)

        return guarded

    def guard(
        self,
        owner: Any,
        name: str,
        applies: Callable[..., bool],
        result: Callable[[], Any] = lambda: None,
        *,
        can_run: bool = True,
    ) -> None:
        """Skips the calls of a function that saves for which `applies` is true, and returns `result()` from them."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            paths = [value for value in (*args, *kwargs.values()) if _is_path(value)]
            is_skipped = applies(*args, **kwargs) and not (self.lets_through() and can_run)
            if not is_skipped:
                return original(*args, **kwargs)
            if paths:
                self.skip(paths[0])
            else:
                self.note(f"{getattr(owner, '__name__', '')}.{name}")
            return result()

        self._patches.set(owner, name, guarded)

    def _guard_distributed(self, module: Any) -> None:
        def finished() -> Any:
            future = module.Future()
            future.set_result(None)
            return future

        # The state may be given as objects that only produce their tensors later, so every such save is guarded.
        # One rank cannot write what several would.
        is_alone = self._gpu.job.world_size == 1
        for name in ("save", "save_state_dict", "async_save"):
            self.guard(
                module,
                name,
                lambda *_, **__: True,
                finished if name == "async_save" else lambda: None,
                can_run=is_alone,
            )
            package = sys.modules[module.__package__]
            if hasattr(package, name):
                self._patches.set(package, name, getattr(module, name))

    def guard_folder_savers(self, owner: type, *methods: str) -> None:
        """These are guarded whole: without its weights, a real checkpoint would still get this run's other files."""

        def applies(saver: Any, *_: Any, **__: Any) -> bool:
            return not isinstance(saver, torch.nn.Module) or lacks_contents(parameters_in(saver))

        for method in methods:
            self.guard(owner, method, applies)
