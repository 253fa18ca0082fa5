"""safetensors: saving and loading tensors without contents."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from dryfit._integrations import Library

if TYPE_CHECKING:
    from dryfit._front import Front
    from dryfit._script import Process

library = Library("safetensors", newest_known="0.8")


@library.on_gpu("safetensors.torch")
def _guard_saving(front: Front, module: Any) -> None:
    from dryfit._front.savers import PLACEHOLDER, lacks_contents

    def applies(tensors: Any = None, *_: Any, **named: Any) -> bool:
        return lacks_contents(named.get("model", tensors))

    front.savers.guard(module, "save_file", applies)
    front.savers.guard(module, "save_model", applies)
    front.savers.guard(module, "save", applies, lambda: PLACEHOLDER)


@library.in_dry_run("safetensors")
def _load_lightly(process: Process, module: Any) -> None:
    def open_lightly(safe_open: Any, filename: Any, framework: str, device: Any = "cpu", **kwargs: Any) -> Any:
        if framework not in ("pt", "torch", "pytorch"):
            return safe_open(filename, framework, device, **kwargs)
        from dryfit._script import light_safetensors, weights

        is_light = weights.is_large_file(filename)
        real = safe_open(filename, framework, "cpu" if is_light else device, **kwargs)
        readers = dict.fromkeys(real.keys(), lambda name: safe_open(filename, framework).get_slice(name))
        process.checkpoints.update(readers)
        return light_safetensors.LightFile(real, device) if is_light else real

    process.patches.wrap(module, "safe_open", open_lightly)
