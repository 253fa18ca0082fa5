"""torch.distributed.pipelining: all the stages of a pipeline start together."""

from typing import Any

import torch.distributed as dist

from dryfit import _C
from dryfit._torch import Front


def start_the_other_stages(_front: Front, initialise: Any, stage: Any, /, *args: Any, **kwargs: Any) -> None:
    """Their first messages would start them too, but one after another, and after their vote on how to find shapes."""
    initialise(stage, *args, **kwargs)
    if stage.group_size > 1:
        _C.want_ranks(dist.get_process_group_ranks(stage.group or dist.group.WORLD))
