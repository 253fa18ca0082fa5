"""Asks the process that supervises this command. src/command/protocol.h lists the requests."""

import _socket  # The whole of `socket` would slow every Python's start.
import collections
import json
import os
from typing import Any

from dryfit._errors import Error

_ADDRESS = "\0" + os.environ.get("DRYFIT_RUN_SOCKET", "")
_is_cut_off = False


def cut_off() -> None:
    """From now on nothing is sent, and every field of a reply is false."""
    global _is_cut_off
    _is_cut_off = True


def ask(request: str, payload: bytes = b"", **fields: Any) -> dict[str, Any]:
    """The reply's fields, with its own payload under "payload"."""
    if _is_cut_off:
        return collections.defaultdict(bool)
    line = json.dumps({"request": request, "bytes": len(payload), **fields}, ensure_ascii=False)
    link = _socket.socket(_socket.AF_UNIX)
    try:
        link.settimeout(None)
        link.connect(_ADDRESS)
        link.sendall(line.encode(errors="replace") + b"\n" + payload, _socket.MSG_NOSIGNAL)
        link.shutdown(_socket.SHUT_WR)
        head, _, rest = b"".join(iter(lambda: link.recv(1 << 16), b"")).partition(b"\n")
    finally:
        link.close()
    reply: dict[str, Any] = json.loads(head or '{"error": "It gave no answer."}')
    if "error" in reply:
        raise Error(f"dryfit's supervisor refused '{request}': {reply['error']}")
    return reply | {"payload": rest}
