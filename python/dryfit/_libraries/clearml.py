"""ClearML, kept offline."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from dryfit._libraries import Library

if TYPE_CHECKING:
    from dryfit._hooks.process import Process

library = Library("clearml", newest_known="2.1", environment={"CLEARML_OFFLINE_MODE": "1"})


@library.in_command("clearml.utilities.check_updates")
def _ask_for_no_update(process: Process, module: Any) -> None:
    """Even offline, it would send its version to its makers."""
    process.patches.wrap(module.CheckPackageUpdates, "check_new_package_available", lambda *_args, **_kwargs: None)
