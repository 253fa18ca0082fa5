"""Lightning: its checkpoints."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from dryfit._integrations import Library

if TYPE_CHECKING:
    from dryfit._script.process import Process

library = Library("lightning", newest_known="2.6")


def save_without_buffer(process: Process, module: Any) -> None:
    """Lightning saves into memory first, where the holes of a checkpoint without contents would be filled in."""

    def save(original: Any, checkpoint: Any, filepath: Any) -> None:
        process.made_up()
        if not module._is_local_file_protocol(filepath):
            process.assume(f"Nothing was written to {filepath}.")
        elif process.is_sandboxed:
            module.torch.save(checkpoint, str(filepath).removeprefix("file://"))
        else:
            original(checkpoint, filepath)

    process.patches.wrap(module, "_atomic_save", save)


library.in_command("lightning.fabric.utilities.cloud_io")(save_without_buffer)
