"""safetensors: saving and loading weights without contents. A script may use it without torch."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from dryfit import _weight_files
from dryfit._hooks.process import Process
from dryfit._libraries.safetensors import hollow

if TYPE_CHECKING:
    from dryfit._torch import Front


def guard_saving(front: Front, module: Any) -> None:
    from dryfit._libraries.safetensors import light
    from dryfit._torch.savers import PLACEHOLDER, lacks_contents

    def applies(tensors: Any = None, *_: Any, **named: Any) -> bool:
        return lacks_contents(named.get("model", tensors))

    def save_file(original: Any, tensors: Any, *args: Any, **kwargs: Any) -> None:
        if front.savers.instead_of_skipping is None:
            original(tensors, *args, **kwargs)
        else:
            if check := getattr(module, "_evaluate_tensors_for_save", None):  # It raises what a real run would.
                check(tensors)
            light.save(tensors, *args, **kwargs)

    front.patches.wrap(module, "save_file", save_file)
    front.savers.guard(module, "save_file", applies)
    front.savers.guard(module, "save_model", applies)
    front.savers.guard(module, "save", applies, lambda: PLACEHOLDER)


def open_lightly(
    process: Process, safe_open: Any, /, filename: Any, framework: str, device: Any = "cpu", **more: Any
) -> Any:
    is_hollow = os.path.isfile(filename) and hollow.is_hollow(filename)
    if is_hollow and not os.fspath(filename).startswith(process.folder):  # An earlier dry run may have made it.
        process.assume(hollow.NOT_DOWNLOADED)
    if framework not in ("pt", "torch", "pytorch") or not process.is_virtual:
        if is_hollow:
            process.made_up()
        return safe_open(filename, framework, device, **more)
    from dryfit._libraries.safetensors import light

    is_light = is_hollow or _weight_files.is_large(filename)
    real = safe_open(filename, framework, "cpu" if is_light else device, **more)
    read = None if is_hollow else lambda name: safe_open(filename, framework).get_slice(name)
    process.checkpoints.update(dict.fromkeys(real.keys(), read))
    if not is_light:
        return real
    weights = _weight_files.weights_among(filename, hollow.sizes_in(hollow.read_header(filename)))
    return light.LightFile(real, device, is_hollow, weights)


def load_from_bytes(process: Process, original: Any, /, data: bytes) -> Any:
    if hollow.starts_hollow(data):
        process.assume(hollow.NOT_DOWNLOADED)
        process.made_up()
    return original(data)


def save_by_way_of_our_folder(
    process: Process, original: Any, /, tensor_dict: Any, filename: Any, *args: Any, **kwargs: Any
) -> None:
    """Its writer bypasses the C library, so the sandbox cannot always redirect it."""
    written = os.path.join(process.folder, f"{os.urandom(8).hex()}.safetensors")
    original(tensor_dict, written, *args, **kwargs)
    os.replace(written, filename)
