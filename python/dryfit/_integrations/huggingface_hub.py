"""The Hugging Face Hub's client."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from dryfit._integrations import Library

if TYPE_CHECKING:
    from dryfit._front import Front

library = Library("huggingface_hub", newest_known="2.8")


@library.on_gpu("huggingface_hub.hub_mixin")
def _guard_saving(front: Front, module: Any) -> None:
    front.savers.guard_folder_savers(module.PyTorchModelHubMixin, "save_pretrained", "push_to_hub")
