"""Protects real checkpoints from what scripts do around saving: opening first, renaming into place, rotating."""

import builtins
import bz2
import contextlib
import io
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dryfit._hooks.patches import Patches
from dryfit._torch.savers import PLACEHOLDER, Savers

_CHECKPOINT_SUFFIXES = (
    *(".pt", ".pth", ".pth.tar", ".pt2", ".ckpt", ".safetensors", ".bin", ".distcp", ".onnx"),
    *(".pkl", ".pickle", ".joblib", ".npy", ".npz"),
)
_LARGEST_PLACEHOLDER_FILE = 4096


def _is_placeholder(path: Any) -> bool:
    if not isinstance(path, (str, os.PathLike)) or not os.path.isfile(path):
        return False
    with contextlib.suppress(OSError):
        return os.path.getsize(path) <= _LARGEST_PLACEHOLDER_FILE and PLACEHOLDER in Path(path).read_bytes()
    return False


class _Pending(io.BufferedIOBase):
    """A binary file being written. One that exists is replaced only on closing, and never by a skipped checkpoint."""

    def __init__(self, path: Any, mode: str, files: "CheckpointFiles") -> None:
        self._files = files
        self._given = path
        self._target = self._scratch = os.path.realpath(path)
        self._holds_placeholder = False
        self._process = os.getpid()
        if os.path.exists(path) and os.path.getsize(path):
            io.FileIO(path, "r+").close()  # Fails as opening it for writing would.
            descriptor, self._scratch = tempfile.mkstemp(".partial", dir=os.path.dirname(self._target))
            os.close(descriptor)
            shutil.copymode(path, self._scratch)
        super().__init__(io.FileIO(self._scratch, mode))  # type: ignore[call-arg]
        self.raw.name = path  # type: ignore[attr-defined]

    def write(self, data: Any, /) -> int:
        self._holds_placeholder |= isinstance(data, (bytes, bytearray, memoryview)) and PLACEHOLDER in bytes(data)
        return super().write(data)

    def close(self) -> None:
        if self.closed:
            return
        self.flush()
        # The save may have been skipped, or the script stopped between opening the file and saving into it.
        is_empty = os.fstat(self.fileno()).st_size == 0
        super().close()
        if self._process != os.getpid():
            return
        replaces = self._scratch != self._target
        if self._holds_placeholder or (replaces and (is_empty or self._files.holds_real_checkpoint(self._target))):
            with contextlib.suppress(FileNotFoundError):
                self._files.unlink(self._scratch)
            self._files.savers.skip(self._given)
            return
        self._files.savers.skipped.pop(os.path.abspath(self._given), None)
        if replaces:
            self._files.replace(self._scratch, self._target)


class _PendingWriter(_Pending, io.BufferedWriter):
    pass


class _PendingReadWriter(_Pending, io.BufferedRandom):
    pass


class CheckpointFiles:
    def __init__(self, patches: Patches, savers: Savers) -> None:
        self.savers = savers
        self.unlink, self.replace = os.unlink, os.replace
        self._started = time.time()
        self._spared_folders: set[str] = set()
        savers.protects = self.holds_real_checkpoint
        open_file = builtins.open

        def open_guarded(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            is_plain = isinstance(file, (str, os.PathLike)) and kwargs.get("opener") is None
            truncates = "".join(sorted(mode)) in ("bw", "+bw")
            if is_plain and truncates and (os.path.isfile(file) or not os.path.exists(file)):
                pending = _PendingReadWriter if "+" in mode else _PendingWriter
                return pending(os.fspath(file), mode.replace("b", ""), self)
            return open_file(file, mode, *args, **kwargs)

        for owner, name in ((builtins, "open"), (io, "open"), (bz2, "_builtin_open")):
            patches.set(owner, name, open_guarded)
        for owner, name in ((os, "rename"), (os, "replace"), (shutil, "move")):
            patches.set(owner, name, self._guarded_move(getattr(owner, name)))
        for owner, name in ((os, "link"), (shutil, "copyfile"), (shutil, "copy"), (shutil, "copy2")):
            patches.set(owner, name, self._guarded_copy(getattr(owner, name)))
        for owner, name in ((os, "remove"), (os, "unlink"), (shutil, "rmtree")):
            patches.set(owner, name, self._guarded_removal(getattr(owner, name)))
        for name in ("chmod", "utime"):
            patches.set(os, name, self._guarded_change(getattr(os, name)))
        patches.set(os, "mkdir", self._guarded_mkdir(os.mkdir))

    def _guarded_mkdir(self, mkdir: Callable[..., None]) -> Callable[..., None]:
        def guarded(path: Any, *args: Any, **kwargs: Any) -> None:
            folder = os.path.abspath(os.fsdecode(path)) + os.sep
            was_spared = any(folder.startswith(spared) for spared in self._spared_folders)
            if not (was_spared and os.path.isdir(folder)):  # The script takes it to be gone.
                mkdir(path, *args, **kwargs)

        return guarded

    def _spare(self, path: Any, action: str) -> None:
        self.savers.note(f"{action} {os.fspath(path)}, which nothing would replace")
        if os.path.isdir(path):
            self._spared_folders.add(os.path.abspath(path) + os.sep)

    def _guarded_change(self, change: Callable[..., None]) -> Callable[..., None]:
        return lambda path, *args, **kwargs: None if self._was_skipped(path) else change(path, *args, **kwargs)

    def _was_skipped(self, path: Any) -> bool:
        return isinstance(path, (str, os.PathLike)) and os.path.abspath(path) in self.savers.skipped

    def holds_real_checkpoint(self, path: Any, dated_by: str = "st_mtime") -> bool:
        if not isinstance(path, (str, os.PathLike)):
            return False
        files = Path(path).rglob("*") if os.path.isdir(path) else [Path(path)]
        return any(
            file.name.endswith(_CHECKPOINT_SUFFIXES)
            and file.is_file()
            and getattr(file.stat(), dated_by) < self._started
            for file in files
        )

    def _guarded_copy(self, copy: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
            if self._was_skipped(src) or _is_placeholder(src):
                self.savers.skip(dst, self.savers.skipped.get(os.path.abspath(src)))
                return dst
            if self.holds_real_checkpoint(dst) and not os.path.isdir(dst):
                self.savers.note(f"replacing {os.fspath(dst)}")
                return dst
            return copy(src, dst, *args, **kwargs)

        return guarded

    def _guarded_move(self, move: Callable[..., Any]) -> Callable[..., Any]:
        move_unless_skipped = self._guarded_copy(move)

        def guarded(src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
            # Under another name it could be deleted. Its ctime tells it from an old file that was just unpacked.
            if self.holds_real_checkpoint(src, "st_ctime"):
                self._spare(src, "moving")
                self.savers.skipped[os.path.abspath(dst)] = None
                return dst
            moved = move_unless_skipped(src, dst, *args, **kwargs)
            if _is_placeholder(src):
                self.unlink(src)
            return moved

        return guarded

    def _guarded_removal(self, remove: Callable[..., None]) -> Callable[..., None]:
        def guarded(path: Any, *args: Any, **kwargs: Any) -> None:
            if kwargs.get("dir_fd") is None and self.holds_real_checkpoint(path):
                self._spare(path, "deleting")
            elif os.path.lexists(path) or not self._was_skipped(path):
                remove(path, *args, **kwargs)

        return guarded
