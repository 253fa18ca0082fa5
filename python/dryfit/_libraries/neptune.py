"""Neptune, switched off."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from dryfit._libraries import Library

if TYPE_CHECKING:
    from dryfit._hooks.process import Process

library = Library("neptune", newest_known="1.14", environment={"NEPTUNE_MODE": "debug"})


@library.in_command("neptune.metadata_containers.run")
def _disable_runs(process: Process, module: Any) -> None:
    process.patches.force(module.Run, "__init__", mode="debug")
