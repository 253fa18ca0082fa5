"""torchtune saves each weight in the shard that it came from, and made-up shards name none."""

import collections
from typing import Any

from dryfit._hooks.process import Process


def load_checkpoint(process: Process, original: Any, checkpointer: Any, /) -> Any:
    loaded = original(checkpointer)
    if process.has_made_up_weights and not checkpointer._weight_map:
        checkpointer._weight_map = collections.defaultdict(lambda: "0001")
    return loaded
