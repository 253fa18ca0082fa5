"""Accelerate: its checkpoints and its launcher."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from dryfit._errors import Error
from dryfit._libraries import Library

if TYPE_CHECKING:
    from dryfit._hooks.process import Process
    from dryfit._torch import Front

library = Library("accelerate", newest_known="1.16", caching_modules=("accelerate.utils.imports",))


@library.on_gpu("accelerate.accelerator")
def _guard_saving(front: Front, module: Any) -> None:
    front.savers.guard_folder_savers(module.Accelerator, "save_state", "save_model")


@library.in_command("accelerate.commands.launch")
def _stay_on_this_machine(process: Process, module: Any) -> None:
    """Its launchers for GPUs end in torchrun's or DeepSpeed's."""

    def refuse(*_args: Any, **_kwargs: Any) -> None:
        raise Error("This configuration starts its job in the cloud, out of dryfit's reach. Use a local one.")

    for name in ("sagemaker_launcher", "tpu_pod_launcher"):
        process.patches.wrap(module, name, refuse)
