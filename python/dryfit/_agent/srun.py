"""Stands in for srun: it runs one task here. src/command/slurm.cpp reads the options."""

import os
import sys

from dryfit._agent import supervised
from dryfit._agent.supervisor import ask
from dryfit._errors import Error
from dryfit._hooks import launchers


def main(words: list[str]) -> None:
    process = supervised.current()
    step = ask("srun", words=words, variables={key: os.environ[key] for key in os.environ if key.startswith("SLURM_")})
    job = launchers.job_of(process) | step["job"]
    job["rank"] %= job["world_size"]
    environment = os.environ | step["variables"] | launchers.environment_of_task(job, step["ranks_per_task"])
    if step["sees_one_card"]:
        environment[launchers.ONE_CARD_VARIABLE] = "1"
    program = step["program"]
    os.execvpe(program[0], program, environment)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except (Error, OSError) as error:
        supervised.current().warn(f"srun failed: {error}")
        sys.exit(f"srun: {error}")
