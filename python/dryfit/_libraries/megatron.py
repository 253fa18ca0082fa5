"""Megatron's sharded checkpoints, which need a part from every rank."""

import sys
from typing import Any

from dryfit._torch import Front


def skip_saving(front: Front, _original: Any, /, *_args: Any, **kwargs: Any) -> Any:
    """The state has been gathered by now, and what is left takes none of the GPU's memory."""
    front.savers.lets_through()
    front.gpu.assume("Megatron's sharded checkpoint was not written.")
    requests = sys.modules["megatron.core.dist_checkpointing.strategies.async_utils"]
    return requests.AsyncRequest(None, (), []) if kwargs.get("async_sharded_save") else None
