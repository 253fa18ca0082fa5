"""torch.distributed.pipelining: all the stages of a pipeline start together."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from dryfit._libraries import Library

if TYPE_CHECKING:
    from dryfit._torch import Front

library = Library("torch", newest_known="2.16")


@library.on_gpu("torch.distributed.pipelining.stage")
def _start_the_other_stages(front: Front, module: Any) -> None:
    import torch.distributed as dist

    from dryfit import _C

    # Their first messages would start them too, but one after another, and after their vote on how to find shapes.
    def initialise(original: Any, stage: Any, /, *args: Any, **kwargs: Any) -> None:
        original(stage, *args, **kwargs)
        if stage.group_size > 1:
            _C.want_ranks(dist.get_process_group_ranks(stage.group or dist.group.WORLD))

    front.patches.wrap(module._PipelineStageBase, "__init__", initialise)
