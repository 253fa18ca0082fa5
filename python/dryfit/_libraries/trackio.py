"""Trackio, kept in a folder that is thrown away."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from dryfit._libraries import Library

if TYPE_CHECKING:
    from dryfit._hooks.process import Process

library = Library("trackio", newest_known="0.47", environment={"TRACKIO_DIR": "{folder}/trackio"})

_DESTINATIONS = ("space_id", "server_url", "dataset_id", "bucket_id", "webhook_url")


@library.in_command("trackio")
def _stay_local(process: Process, module: Any) -> None:
    def without_variables(original: Any, *args: Any, **kwargs: Any) -> Any:
        for name in _DESTINATIONS:
            os.environ.pop(f"TRACKIO_{name.upper()}", None)
        return original(*args, **kwargs)

    process.patches.force(module, "init", **dict.fromkeys(_DESTINATIONS))
    process.patches.wrap(module, "init", without_variables)
    process.patches.force(module.Run, "alert", webhook_url=None)
