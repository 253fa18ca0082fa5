"""timm: loading from a folder without weights."""

import sys
from typing import Any

from dryfit._hooks.process import Process
from dryfit._libraries.safetensors import hollow
from dryfit._torch import weights


def load_pretrained(
    process: Process, original: Any, /, model: Any, pretrained_cfg: Any = None, *args: Any, **kwargs: Any
) -> None:
    builder = sys.modules["timm.models._builder"]
    kind, folder = builder._resolve_pretrained_source(pretrained_cfg or model.pretrained_cfg)
    if process.is_virtual and kind == "local-dir" and not hollow.has_weights(folder):
        process.assume(hollow.CONFIGURATION_ALONE.format(folder))
        weights.forget_all(model)
    else:
        original(model, pretrained_cfg, *args, **kwargs)
