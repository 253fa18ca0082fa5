"""Lightning's checkpoints."""

from typing import Any

import torch

from dryfit._hooks.process import Process


def save_without_buffer(process: Process, _original: Any, checkpoint: Any, filepath: Any) -> None:
    """Lightning saves into memory first, where the holes of a checkpoint without contents would be filled in."""
    process.made_up()
    if "://" in (path := str(filepath).removeprefix("file://")):
        process.assume(f"Nothing was written to {filepath}.")
    else:
        torch.save(checkpoint, path)
