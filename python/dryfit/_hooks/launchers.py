"""A launcher reads its own options, and then starts one rank of its job through this module. It needs no torch."""

import json
import os
import subprocess
import sys
from collections.abc import Callable

from dryfit._hooks.process import Process

_JOB_VARIABLE = "DRYFIT_RUN_JOB"
_PROGRAMS_VARIABLE = "DRYFIT_LOCAL_PROGRAMS"
_SIZES = ("world_size", "gpus_per_node", "rank", "devices")
_RANKS_PER_TASK = "DRYFIT_RANKS_PER_TASK"
ONE_CARD_VARIABLE = "DRYFIT_SEES_ONE_CARD"


def job_of(process: Process) -> dict[str, int]:
    """The fields of this process's Job. A launcher's sizes come before those that dryfit was given."""
    return _sized(process, *map(int, os.environ.get(_JOB_VARIABLE, "").split()))


def _sized(process: Process, *sizes: int) -> dict[str, int]:
    job: dict[str, int] = process.settings["job"] | dict(zip(_SIZES, sizes, strict=False))
    if job["world_size"] > 1:
        job["devices"] = 1
    return job if job["rank"] < job["world_size"] else job | {"rank": 0}


def environment_of_task(job: dict[str, int], ranks_per_task: int) -> dict[str, str]:
    """What srun tells the task that has this rank, beyond the variables of the whole job."""
    rank, per_node = job["rank"], job["gpus_per_node"]
    values = {
        _JOB_VARIABLE: " ".join(str(job[name]) for name in _SIZES),
        _RANKS_PER_TASK: ranks_per_task,
        "SLURM_PROCID": rank // ranks_per_task,
        "SLURM_LOCALID": rank % per_node // ranks_per_task,
        "SLURM_NODEID": rank // per_node,
    }
    return {name: str(value) for name, value in values.items()}


def environment_of(job: dict[str, int]) -> dict[str, str]:
    """What torchrun tells each of its processes."""
    rank, world_size, per_node = job["rank"], job["world_size"], job["gpus_per_node"]
    values = {
        _JOB_VARIABLE: " ".join(str(job[name]) for name in _SIZES),
        "RANK": rank,
        "ROLE_RANK": rank,
        "LOCAL_RANK": rank % per_node,
        "GROUP_RANK": rank // per_node,
        "WORLD_SIZE": world_size,
        "ROLE_WORLD_SIZE": world_size,
        "LOCAL_WORLD_SIZE": min(world_size, per_node),
        "GROUP_WORLD_SIZE": -(-world_size // per_node),
        "MASTER_ADDR": "localhost",
        "MASTER_PORT": 29500,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_RUN_ID": "dryfit",
    }
    task = environment_of_task(job, int(os.environ[_RANKS_PER_TASK])) if _RANKS_PER_TASK in os.environ else {}
    return task | {name: str(value) for name, value in values.items()}


def run_one_rank(process: Process, world_size: int, per_node: int, words_for: Callable[[int], list[str]]) -> None:
    """`words_for` gives the command of a local rank. If that fails, the launcher exits with its status."""
    job = _sized(process, world_size, per_node)
    programs = [words_for(local_rank) for local_rank in range(per_node)]
    others = {_PROGRAMS_VARIABLE: json.dumps(programs)} if programs[0] != programs[-1] else {}
    child = subprocess.Popen(programs[job["rank"] % per_node], env=os.environ | environment_of(job) | others)
    if status := child.wait():  # Unlike subprocess.run, Ctrl-C leaves the child the time to report.
        sys.exit(status if status > 0 else 128 - status)


def programs_of_local_ranks(process: Process, program: list[str]) -> list[list[str]]:
    """What would run on each GPU of a node, where this rank runs `program`. A launcher may tell each its number."""
    programs: list[list[str]] = json.loads(os.environ.get(_PROGRAMS_VARIABLE, "[]"))
    return programs if programs and programs[job_of(process)["rank"] % len(programs)][1:] == program[1:] else [program]


def launched_by_dryfit(process: Process) -> bool:
    """Whether --world-size stands in for a launcher."""
    return bool(process.settings["as_torchrun"]) and _JOB_VARIABLE not in os.environ
