"""diffusers: its checkpoints, and loading without weights."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from dryfit._libraries import Library
from dryfit._libraries.safetensors import hollow

if TYPE_CHECKING:
    from dryfit._hooks.process import Process
    from dryfit._torch import Front

library = Library("diffusers", newest_known="0.43")


@library.on_gpu("diffusers.models.modeling_utils")
def _guard_saving(front: Front, module: Any) -> None:
    front.savers.guard_folder_savers(module.ModelMixin, "save_pretrained", "push_to_hub")


@library.in_command("diffusers.models.modeling_utils")
def _load_from_configuration_alone(process: Process, module: Any) -> None:
    load = module.ModelMixin.from_pretrained.__func__

    def from_pretrained(cls: Any, /, pretrained_model_name_or_path: Any, **options: Any) -> Any:
        folder = os.path.join(pretrained_model_name_or_path, options.get("subfolder") or "")
        if not process.fetches_no_weights or not os.path.isdir(folder) or hollow.has_weights(folder):
            return load(cls, pretrained_model_name_or_path, **options)
        from dryfit._torch import weights

        process.assume(hollow.CONFIGURATION_ALONE.format(os.path.normpath(folder)))
        model = weights.forget_all(cls.from_config(cls.load_config(folder))).eval()
        device = options.get("device_map") and "cuda"
        return model.to(device=device, dtype=options.get("dtype") or options.get("torch_dtype"))

    process.patches.set(module.ModelMixin, "from_pretrained", classmethod(from_pretrained))
