"""Accelerate: its checkpoints."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from dryfit._integrations import Library

if TYPE_CHECKING:
    from dryfit._front import Front

library = Library("accelerate", newest_known="1.16", caching_modules=("accelerate.utils.imports",))


@library.on_gpu("accelerate.accelerator")
def _guard_saving(front: Front, module: Any) -> None:
    front.savers.guard_folder_savers(module.Accelerator, "save_state", "save_model")
