"""Comet, switched off."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from dryfit._libraries import Library

if TYPE_CHECKING:
    from dryfit._hooks.process import Process

library = Library(
    "comet_ml",
    newest_known="3.59",
    environment={
        "COMET_START_ONLINE": "0",
        "COMET_DISABLE_AUTO_LOGGING": "1",
        "COMET_ERROR_TRACKING_ENABLE": "0",
        "COMET_OFFLINE_DIRECTORY": "{folder}/comet",
    },
)


@library.in_command("comet_ml._online")
def _disable_experiments(process: Process, module: Any) -> None:
    process.patches.force(module.Experiment, "__init__", disabled=True)


@library.in_command("comet_ml.comet_start.comet_start")
def _start_offline(process: Process, module: Any) -> None:
    process.patches.force(module, "start", online=False)


@library.in_command("comet_ml.env_logging")
def _ask_no_cloud(process: Process, module: Any) -> None:
    """Even offline, it would ask each cloud's metadata service which machine this is."""
    module.CLOUD_METADATA_MAPPING.clear()
