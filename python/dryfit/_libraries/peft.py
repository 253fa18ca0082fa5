"""peft: its checkpoints."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from dryfit._libraries import Library

if TYPE_CHECKING:
    from dryfit._torch import Front

library = Library("peft", newest_known="0.22")


@library.on_gpu("peft.peft_model")
def _guard_saving(front: Front, module: Any) -> None:
    front.savers.guard_folder_savers(module.PeftModel, "save_pretrained", "push_to_hub")
