"""Slurm jobs. Nothing here has Slurm, and nothing is submitted."""

import pytest
from dry_runs import dry  # noqa: F401

SHOW = """
import os, torch
names = "SLURM_NNODES SLURM_NTASKS SLURM_PROCID SLURM_JOB_NAME WORLD_SIZE".split()
print("sees", torch.cuda.device_count(), *(os.environ.get(name) for name in names))
torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", os.environ["SLURM_LOCALID"])) % torch.cuda.device_count())
if int(os.environ.get("WORLD_SIZE", os.environ.get("SLURM_NTASKS", 1))) > 1:
    torch.distributed.init_process_group("nccl")
    print("ranks", torch.distributed.get_world_size())
torch.ones(1).cuda()
"""
TORCHRUN = """nodes=($(scontrol show hostnames $SLURM_JOB_NODELIST))
module load cuda
srun -l --mpi pmix torchrun --nnodes ${#nodes[@]} --nproc-per-node $SLURM_GPUS_ON_NODE train.py"""


@pytest.mark.parametrize(
    ("lines", "command", "expected"),
    [
        ("-N 4\n--gres=gpu:h100:8  # A whole node.\n-J big", TORCHRUN, "sees 8 4 4 0 big 32\nranks 32"),
        (
            "--nodes=2 --ntasks-per-node 4\n--gpus-per-node=4",
            "srun python train.py",
            "sees 4 2 8 0 job.sbatch None\nranks 8",
        ),
        ("-n4\n--gpus-per-task=1", "srun python train.py", "sees 1 1 4 0 job.sbatch None\nranks 4"),
        ("--gpus=2\n--exclusive", "python train.py", "sees 2 1 None 0 job.sbatch None"),
    ],
)
def test_a_job_has_the_size_and_the_variables_of_its_lines(dry, lines, command, expected):
    dry.write("train.py", SHOW)
    options = "".join(f"#SBATCH {line}\n" for line in lines.split("\n"))
    # As an editor on Windows saves it. Slurm ignores what follows the first command.
    text = f"\ufeff#!/bin/bash -l\n{options}set -e\n#SBATCH -N 99\n{command}\n"
    (dry.folder / "job.sbatch").write_text(text, newline="\r\n")
    report = dry.report("job.sbatch")
    assert expected in report["output"] and (report["verdict"], report["findings"]) == ("fits", [])


def test_srun_alone_gives_each_rank_its_own_numbers(dry):
    dry.write("train.py", SHOW)
    report = dry.report("--rank", "all", "srun", "--ntasks", "2", "--gres", "gpu:2", "python", "train.py")
    assert "sees 2 1 2 0 None" in report["output"] and "sees 2 1 2 1 None" in report["output"]


@pytest.mark.parametrize(
    ("line", "problem"),
    [("--nodes=many", "many"), ("--ntasks-per-node=8 --gres=gpu:2", "8 tasks on a node with 2"), ("hetjob", "unlike")],
)
def test_a_job_that_cannot_be_run_is_refused(dry, line, problem):
    dry.write("job.sbatch", f"#SBATCH {line}\ntouch ran")
    done = dry("job.sbatch")
    assert done.returncode == 2 and problem in done.stderr
