"""The `deepspeed` command: it starts one rank, and meets no other machine."""

import os
import re
import sys
from pathlib import Path
from typing import Any

import torch

from dryfit._hooks import launchers
from dryfit._hooks.process import Process


def _gpus_of_each_node(runner: Any, options: Any) -> list[int]:
    nodes = runner.fetch_hostfile(options.hostfile)
    if not nodes:
        # This machine is taken to have whichever GPUs the options name.
        named = [int(number) + 1 for number in re.findall(r"\d+", options.include.partition(":")[2])]
        visible = len(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))
        nodes = {"localhost": max(options.num_gpus, visible, torch.cuda.device_count(), *named)}
    chosen = runner.parse_inclusion_exclusion(nodes, options.include, options.exclude)
    counts = [options.num_gpus if options.num_gpus > 0 else len(gpus) for gpus in chosen.values()]
    return counts if options.num_nodes <= 0 else (counts * options.num_nodes)[: options.num_nodes]


def _exported_variables(runner: Any) -> dict[str, str]:
    """What .deepspeed_env gives the ranks of a job on several nodes."""
    files = (Path(folder, runner.DEEPSPEED_ENVIRONMENT_NAME) for folder in runner.DEEPSPEED_ENVIRONMENT_PATHS)
    lines = (line.partition("=") for file in files if file.is_file() for line in file.read_text().splitlines())
    return {name.strip(): value.strip() for name, sign, value in lines if sign}


def start_one_rank(process: Process, original: Any, /, args: Any = None) -> None:
    if not process.is_virtual:
        original(args)
        return
    runner = sys.modules["deepspeed.launcher.runner"]
    options = runner.parse_args(args)
    python = [] if options.no_python else [sys.executable, "-u", *(["-m"] if options.module else [])]

    def words_for(local_rank: int) -> list[str]:
        rank_option = [] if options.no_local_rank else [f"--local_rank={local_rank}"]
        return [*python, options.user_script, *rank_option, *options.user_args]

    counts = _gpus_of_each_node(runner, options)
    if len(counts) > 1 or options.force_multi:
        os.environ.update(_exported_variables(runner))
    os.environ.update(LOCAL_SIZE=str(counts[0]), CROSS_RANK="0", CROSS_SIZE=str(len(counts)))
    launchers.run_one_rank(process, sum(counts), counts[0], words_for)
