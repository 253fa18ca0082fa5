"""torchrun, which Accelerate uses too: it starts one rank, and meets no other machine."""

import os
import sys
from typing import Any

from dryfit._errors import Error
from dryfit._hooks import launchers
from dryfit._hooks.patches import Patches
from dryfit._hooks.process import Process


def count_cards(process: Process, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A launcher that counts the cards finds those that CUDA_VISIBLE_DEVICES lists, if dryfit was given no size."""

    def count(usual: Any) -> int:
        cards: int = usual()
        if cards == 1:
            cards = len(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))
            process.assume(f"The launcher counted the node's GPUs, and was told {cards}. Give --world-size for more.")
        return cards

    with Patches() as patches:
        if process.is_virtual:
            for owner in (sys.modules["torch"].cuda, sys.modules["torch"].accelerator):
                patches.wrap(owner, "device_count", count)
        return original(*args, **kwargs)


def start_one_rank(
    process: Process, original: Any, config: Any, entrypoint: Any, args: list[Any], *more: Any, **named: Any
) -> Any:
    if not process.is_virtual:
        return original(config, entrypoint, args, *more, **named)
    world_size = config.min_nodes * config.nproc_per_node
    if config.max_nodes > config.min_nodes:
        process.assume(f"The elastic job has its fewest nodes, {config.min_nodes}.")
    if getattr(entrypoint, "__name__", "") == "run_script_path":  # For --run-path.
        entrypoint = sys.executable
    if callable(entrypoint):
        job = launchers.job_of(process)
        if job["world_size"] != world_size:
            raise Error(f"The script starts {world_size} ranks. Give dryfit --world-size {world_size}.")
        os.environ.update(launchers.environment_of(job))
        return {job["rank"]: entrypoint(*args)}

    def words_for(local_rank: int) -> list[str]:
        return [entrypoint, *(str(word).replace("${local_rank}", str(local_rank)) for word in args)]

    launchers.run_one_rank(process, world_size, config.nproc_per_node, words_for)
    return {}
