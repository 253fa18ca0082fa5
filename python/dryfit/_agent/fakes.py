"""Python's part in --fake: the files of weights. They are empty, and _torch/any_weights.py does the rest."""

import os
from typing import Any

from dryfit._hooks.process import Process

_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", "model.bin")


def _write_weights(path: str) -> None:
    if path.lower().endswith(".safetensors"):
        from dryfit._libraries.safetensors import hollow

        hollow.write(path, {})
        return
    import pickle  # Here, because every Python process of a command imports this file.
    import zipfile

    with zipfile.ZipFile(path, "w") as archive:  # As torch.save lays it out.
        for name, data in {"data.pkl": pickle.dumps({}, 2), "byteorder": b"little", "version": b"3\n"}.items():
            archive.writestr(f"archive/{name}", data)


def install(process: Process) -> None:
    fakes = process.settings["fakes"]
    for fake in fakes:
        if not os.path.exists(fake["place"]):
            process.warn(f"--fake could not put anything at {fake['path']}, which the sandbox cannot change.")
        elif fake["kind"] == "weights" and not os.path.getsize(fake["place"]):
            _write_weights(fake["place"])
    weights = [fake for fake in fakes if fake["kind"] == "weights"]
    process.has_made_up_weights = bool(weights)
    folders = tuple(fake["path"] + os.sep for fake in weights if fake["path"] != fake["place"])

    def make_when_asked(original: Any, path: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(path, *args, **kwargs)
        except FileNotFoundError:
            name = os.fsdecode(path)
            if not name.endswith(_SUFFIXES) or not os.path.realpath(name).startswith(folders):
                raise
        os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
        _write_weights(name)
        return original(path, *args, **kwargs)

    if folders:
        original = os.stat
        process.patches.wrap(os, "stat", make_when_asked)
        for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if original in supported:
                supported.add(os.stat)
