"""diffusers: loading from a folder without weights."""

import os
from typing import Any

from dryfit._hooks.process import Process
from dryfit._libraries.safetensors import hollow
from dryfit._torch import weights


def from_pretrained(
    process: Process, original: Any, cls: Any, /, pretrained_model_name_or_path: Any, **options: Any
) -> Any:
    folder = os.path.join(pretrained_model_name_or_path, options.get("subfolder") or "")
    if not process.is_virtual or not os.path.isdir(folder) or hollow.has_weights(folder):
        return original(cls, pretrained_model_name_or_path, **options)
    process.assume(hollow.CONFIGURATION_ALONE.format(os.path.normpath(folder)))
    model = weights.forget_all(cls.from_config(cls.load_config(folder))).eval()
    device = options.get("device_map") and "cuda"
    return model.to(device=device, dtype=options.get("dtype") or options.get("torch_dtype"))
