"""torchrun, which Accelerate uses too: it starts one rank, and meets no other machine."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any

from dryfit._errors import Error
from dryfit._hooks import launchers
from dryfit._libraries import Library

if TYPE_CHECKING:
    from dryfit._hooks.process import Process

library = Library("torch", newest_known="2.16")


@library.in_command("torch.distributed.launcher.api")
def _start_one_rank(process: Process, module: Any) -> None:
    def launch(original: Any, config: Any, entrypoint: Any, args: list[Any], *more: Any, **named: Any) -> Any:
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

    process.patches.wrap(module, "launch_agent", launch)
