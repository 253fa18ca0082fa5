"""In a sandbox a script really saves its checkpoints, and can load them. Large tensors without contents become holes
in the file, which take no room."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch

from dryfit import _C
from dryfit._hooks.process import Process
from dryfit._torch import Front

_SMALLEST_HOLE_BYTES = 256 << 10


def becomes_hole(storage: torch.UntypedStorage) -> bool:
    return storage.nbytes() >= _SMALLEST_HOLE_BYTES and not _C.has_contents(storage)


def _can_skip_ahead(target: Any) -> bool:
    if isinstance(target, str | os.PathLike):
        return True
    return hasattr(target, "seekable") and target.seekable() and "a" not in str(getattr(target, "mode", ""))


class _Archive:
    """Stands in front of the zip file that torch.save writes."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def write_record(self, name: str, data: Any, size: int) -> None:
        if isinstance(data, torch.UntypedStorage) and becomes_hole(data):
            self._real.write_record_metadata(name, size)
        else:
            self._real.write_record(name, data, size)


def install(process: Process, front: Front) -> None:
    front.savers.instead_of_skipping = process.made_up

    @contextlib.contextmanager
    def open_archive(original: Any, target: Any) -> Iterator[Any]:
        with original(target) as archive:
            yield _Archive(archive) if _can_skip_ahead(target) else archive

    def copy_to_host(original: Any, storage: torch.UntypedStorage) -> Any:
        if storage.device.type != "cuda" or not becomes_hole(storage) or storage.nbytes() % 2:
            return original(storage)
        # As floats, the host's copy is never filled in.
        return torch.empty(0, dtype=torch.float16, device=storage.device).set_(storage).cpu().untyped_storage()

    # Pickling a tensor takes these two, which would reach for a GPU's memory past the dispatcher.
    def write_file(original: Any, storage: torch.UntypedStorage, *args: Any) -> None:
        original(storage.cpu(), *args)

    def set_from_file(original: Any, storage: torch.UntypedStorage, *args: Any) -> Any:
        if storage.device.type != "cuda":
            return original(storage, *args)
        return storage.copy_(original(torch.UntypedStorage(storage.nbytes()), *args))

    front.patches.wrap(torch.serialization, "_open_zipfile_writer", open_archive)
    front.patches.wrap(torch.UntypedStorage, "cpu", copy_to_host)
    front.patches.wrap(torch.UntypedStorage, "_write_file", write_file)
    front.patches.wrap(torch.UntypedStorage, "_set_from_file", set_from_file)
