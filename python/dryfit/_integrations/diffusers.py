"""diffusers: its checkpoints."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from dryfit._integrations import Library

if TYPE_CHECKING:
    from dryfit._front import Front

library = Library("diffusers", newest_known="0.43")


@library.on_gpu("diffusers.models.modeling_utils")
def _guard_saving(front: Front, module: Any) -> None:
    front.savers.guard_folder_savers(module.ModelMixin, "save_pretrained", "push_to_hub")
