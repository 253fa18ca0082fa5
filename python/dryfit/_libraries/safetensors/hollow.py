"""Safetensors files that have a header and, in place of the weights, a hole that takes no room. It needs no torch."""

import json
import os
import struct
from typing import IO, Any

_MARKER = {"dryfit": "no weights"}
_START = b'{"__metadata__":{"dryfit":"no weights"'
CONFIGURATION_ALONE = "{} has no weights to read, so the model is built from its configuration alone."
NOT_DOWNLOADED = "No weights were downloaded: the headers of their safetensors files gave the shapes."
LENGTH = struct.Struct("<Q")
"""The header's length, with which the file starts."""


def read_header(path: Any) -> Any:
    with open(path, "rb") as file:
        return json.loads(file.read(*LENGTH.unpack(file.read(LENGTH.size))))


def sizes_in(header: dict[str, Any]) -> dict[str, int]:
    """Each tensor's bytes."""
    offsets = {name: entry["data_offsets"] for name, entry in header.items() if name != "__metadata__"}
    return {name: end - start for name, (start, end) in offsets.items()}


def write_header(file: IO[bytes], header: dict[str, Any]) -> int:
    """Also gives the file its whole size. Returns where the tensors' bytes start."""
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % LENGTH.size)
    start = file.write(LENGTH.pack(len(text)) + text)
    file.truncate(start + sum(sizes_in(header).values()))
    return start


def write(path: str | os.PathLike[str], header: dict[str, Any]) -> None:
    tensors = dict(header)
    metadata = _MARKER | (tensors.pop("__metadata__", None) or {}) | _MARKER
    with open(path, "wb") as file:
        write_header(file, {"__metadata__": metadata} | tensors)


def starts_hollow(data: bytes) -> bool:
    return data.startswith(_START, LENGTH.size)


def is_hollow(path: Any) -> bool:
    with open(path, "rb") as file:
        return starts_hollow(file.read(LENGTH.size + len(_START)))


def could_hold_weights(path: str) -> bool:
    """False for a file that is missing, and for the few lines that Git LFS leaves in the place of one."""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return not file.read(64).startswith(b"version https://git-lfs")


def has_weights(folder: str) -> bool:
    """Whether a model's folder holds more than its configuration and its notes."""
    names = (name for name in os.listdir(folder) if not name.startswith(".") and not name.endswith((".json", ".md")))
    return any(could_hold_weights(os.path.join(folder, name)) for name in names)
