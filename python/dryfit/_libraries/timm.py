"""timm: loading from a folder without weights."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from dryfit._libraries import Library
from dryfit._libraries.safetensors import hollow

if TYPE_CHECKING:
    from dryfit._hooks.process import Process

library = Library("timm", newest_known="1.0")


@library.in_command("timm.models._builder")
def _load_from_configuration_alone(process: Process, module: Any) -> None:
    def load(original: Any, model: Any, pretrained_cfg: Any = None, *args: Any, **kwargs: Any) -> None:
        kind, folder = module._resolve_pretrained_source(pretrained_cfg or model.pretrained_cfg)
        if process.fetches_no_weights and kind == "local-dir" and not hollow.has_weights(folder):
            from dryfit._torch import weights

            process.assume(hollow.CONFIGURATION_ALONE.format(folder))
            weights.forget_all(model)
        else:
            original(model, pretrained_cfg, *args, **kwargs)

    process.patches.wrap(module, "load_pretrained", load)
