"""Weights & Biases, switched off."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from dryfit._errors import Error
from dryfit._libraries import Library

if TYPE_CHECKING:
    from dryfit._hooks.process import Process

library = Library(
    "wandb", newest_known="0.32", environment={"WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false"}
)


@library.in_command("wandb.sdk.wandb_init")
def _disable_runs(process: Process, module: Any) -> None:
    process.patches.force(module, "init", mode="disabled")  # It comes before the variable and `settings`.


@library.in_command("wandb")
def _refuse_sweeps(process: Process, module: Any) -> None:
    def refuse(*_args: Any, **_kwargs: Any) -> None:
        raise Error("A sweep lives on the W&B server, to which dryfit writes nothing. Run one of its trials instead.")

    for name in ("sweep", "agent"):
        process.patches.wrap(module, name, refuse)
