"""Extensions that are compiled as the script starts."""

from typing import Any

from dryfit._torch import Front, extensions


def note_failure(front: Front, original: Any, /, name: str, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(name, *args, **kwargs)
    except Exception:
        extensions.note_fallback(front.gpu, name, "compiled")
        raise
