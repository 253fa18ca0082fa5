"""safetensors: saving and loading tensors without contents."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from dryfit._libraries import Library

if TYPE_CHECKING:
    from dryfit._hooks.process import Process
    from dryfit._torch import Front

library = Library("safetensors", newest_known="0.8")


@library.on_gpu("safetensors.torch")
def _guard_saving(front: Front, module: Any) -> None:
    from dryfit._torch.savers import PLACEHOLDER, lacks_contents

    def applies(tensors: Any = None, *_: Any, **named: Any) -> bool:
        return lacks_contents(named.get("model", tensors))

    def save_file(original: Any, tensors: Any, *args: Any, **kwargs: Any) -> None:
        if front.savers.instead_of_skipping is None:
            original(tensors, *args, **kwargs)
        else:
            from dryfit._libraries.safetensors import light

            module._evaluate_tensors_for_save(tensors)
            light.save(tensors, *args, **kwargs)

    front.patches.wrap(module, "save_file", save_file)
    front.savers.guard(module, "save_file", applies)
    front.savers.guard(module, "save_model", applies)
    front.savers.guard(module, "save", applies, lambda: PLACEHOLDER)


@library.in_command("safetensors")
def _load_lightly(process: Process, module: Any) -> None:
    def open_lightly(safe_open: Any, filename: Any, framework: str, device: Any = "cpu", **kwargs: Any) -> Any:
        from dryfit._libraries.safetensors import hollow

        is_hollow = os.path.isfile(filename) and hollow.is_hollow(filename)
        if framework not in ("pt", "torch", "pytorch") or not process.is_virtual:
            if is_hollow:
                process.made_up()
            return safe_open(filename, framework, device, **kwargs)
        from dryfit._libraries.safetensors import light
        from dryfit._torch import weights

        is_light = is_hollow or weights.is_large_file(filename)
        real = safe_open(filename, framework, "cpu" if is_light else device, **kwargs)
        read = None if is_hollow else lambda name: safe_open(filename, framework).get_slice(name)
        process.checkpoints.update(dict.fromkeys(real.keys(), read))
        return light.LightFile(real, device, is_hollow) if is_light else real

    process.patches.wrap(module, "safe_open", open_lightly)


@library.in_command("safetensors.torch")
def _watch_loads_from_bytes(process: Process, module: Any) -> None:
    def load(original: Any, data: bytes) -> Any:
        from dryfit._libraries.safetensors import hollow

        if hollow.starts_hollow(data):
            process.made_up()
        return original(data)

    process.patches.wrap(module, "load", load)


@library.in_command("safetensors")
def _save_by_way_of_our_folder(process: Process, module: Any) -> None:
    """Its writer bypasses the C library, so the sandbox cannot always redirect it."""

    def serialize_file(original: Any, tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> None:
        written = os.path.join(process.folder, f"{os.urandom(8).hex()}.safetensors")
        original(tensors, written, *args, **kwargs)
        os.replace(written, filename)

    if process.is_sandboxed:
        process.patches.wrap(module, "serialize_file", serialize_file)
