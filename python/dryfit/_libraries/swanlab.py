"""SwanLab, switched off."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from dryfit._libraries import Library

if TYPE_CHECKING:
    from dryfit._hooks.process import Process

library = Library("swanlab", newest_known="0.10", environment={"SWANLAB_MODE": "disabled"})


@library.in_command("swanlab.sdk.cmd.init")
def _disable_runs(process: Process, module: Any) -> None:
    process.patches.force(module, "init", mode="disabled")
