"""Starts a job's other ranks as they are asked for. It imports their libraries once, and forks for each."""

import contextlib
import importlib
import json
import os
import sys
import time
from typing import Any

from dryfit._agent import dry_run, forking
from dryfit._agent.supervised import SupervisedProcess
from dryfit._hooks import launchers

FOLDER_VARIABLE = "DRYFIT_RANKS_FOLDER"
_LINES_OF_A_FAILURE = 40


def note_end(folder: str, rank: int, end: str) -> None:
    """The first word on it counts."""
    path = os.path.join(folder, f"{rank}.ended")
    if not os.path.exists(path):
        with open(f"{path}.{os.getpid()}", "w") as file:
            file.write(end)
        os.rename(file.name, path)


def _show_failure(folder: str, rank: int) -> None:
    output = os.path.join(folder, f"{rank}.output")
    if os.path.exists(output) and not os.path.exists(os.path.join(folder, f"{rank}.left-alone")):
        with open(output, errors="replace") as file:
            last_lines = "".join(file.readlines()[-_LINES_OF_A_FAILURE:])
        print(f"dryfit: rank {rank} failed. Its output ends:\n{last_lines}", end="", file=sys.stderr, flush=True)


def _serve(folder: str, first_rank: int, first_process: int) -> int | None:
    """Returns a rank's number in its fork. Here it returns once all have ended."""
    started, running = {first_rank}, dict[int, int]()
    while True:
        if os.getppid() != first_process:
            note_end(folder, first_rank, "killed")
        # Only a rank that is still running can ask for another, so this is read before the requests are.
        all_have_ended = not running and os.path.exists(os.path.join(folder, f"{first_rank}.ended"))
        wanted = {int(name.partition(".")[0]) for name in os.listdir(folder) if name.endswith(".wanted")} - started
        if all_have_ended and not wanted:
            return None
        for rank in sorted(wanted):
            if (child := os.fork()) == 0:
                return rank
            started.add(rank)
            running[child] = rank
        for child, rank in list(running.items()):
            ended, status = os.waitpid(child, os.WNOHANG)
            if ended:
                del running[child]
                note_end(folder, rank, "killed" if status else "finished")
                if status:
                    _show_failure(folder, rank)
        time.sleep(0.025)


def _become(process: SupervisedProcess, folder: str, job: dict[str, int], program: list[str]) -> None:
    if not process.settings["every_rank"]:
        output = os.open(os.path.join(folder, f"{job['rank']}.output"), os.O_WRONLY | os.O_CREAT)
        for number in (1, 2):
            os.dup2(output, number)
    os.environ.update(launchers.environment_of(job))
    target = forking.target_of(program)
    if target is None or process.ranks is None:
        os.execvpe(program[0], program, os.environ | {FOLDER_VARIABLE: folder})
    process.ranks.follow(folder, job["rank"])
    importlib.import_module("torch").default_generator.seed()  # Or all forks would draw the same numbers.
    forking.run(process, target)


def main(folder: str) -> None:
    process = dry_run.running[0]
    process.skips_shutdown = True
    job = launchers.job_of(process)
    with open(os.path.join(folder, "job.json")) as file:
        plan: dict[str, Any] = json.load(file)
    if target := forking.target_of(plan["programs"][0]):
        for module in ("torch", *plan["modules"]):
            with contextlib.suppress(Exception):  # Some are made by others, and cannot be imported by name.
                importlib.import_module(module)
        forking.prepare(target)
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    if (rank := _serve(folder, job["rank"], plan["first"])) is not None:
        _become(process, folder, job | {"rank": rank}, plan["programs"][rank % job["gpus_per_node"]])


if __name__ == "__main__":
    main(sys.argv[1])
