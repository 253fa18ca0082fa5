"""dryfit profile -- COMMAND. The counts follow from the scripts: six recorded steps of so many products each."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest

import dryfit

START = """
import sys, torch
torch.set_num_threads(1)
model = torch.nn.Linear(8, 4)
"""
TRAINING = f"""{START}
optimizers = [torch.optim.SGD([each], lr=0.1) for each in model.parameters()]
open("earlier.txt", "w").write("changed")
open("tokens.txt", "w").write(sys.argv[1])
try:
    for step in range(10**6):
        with torch.profiler.record_function("mine"):
            model(torch.ones(2, 8)).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
        print("step", step)
finally:
    torch.save(model.state_dict(), "final.pt")
"""
BY_HAND = f"""{START}
for step in range(int(sys.argv[1])):
    model(torch.ones(2, 8)).sum().backward()
    with torch.no_grad():
        model.weight -= model.weight.grad
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, tmp_path_factory):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


def test_a_script_is_profiled_and_stopped_without_harm():
    Path("train.py").write_text(TRAINING)
    Path("earlier.txt").write_text("mine")
    words = [
        "profile",
        "--json",
        "--save",
        "p.json",
        "--group-by",
        "module",
        "--log-dir",
        "traces",
        "--",
        "train.py",
        "--json",
    ]
    done = subprocess.run([sys.executable, "-m", "dryfit", *words], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "step 8" in done.stderr and "step 9" not in done.stderr, done.stderr
    report = json.loads(done.stdout)
    assert report["recorded_steps"] == [3, 4, 5, 7, 8, 9] and dryfit.load("p.json").to_dict() == report
    rows = {row["name"]: row for row in report["operations"]}
    assert [rows["aten::addmm"][key] for key in ("calls", "flops", "module")] == [6, 6 * 2 * 2 * 8 * 4, "Linear"]
    assert (rows["Optimizer.step#SGD.step"]["calls"], rows["mine"]["calls"]) == (12, 6)
    assert all(row["self_seconds"] >= 0 for row in report["entries"])
    assert [b"aten::addmm" in gzip.decompress(Path(trace).read_bytes()) for trace in report["traces"]] == [True] * 2
    assert Path("earlier.txt").read_text() == "mine" and not Path("tokens.txt").exists()
    assert Path(report["files"]["scratch_folder"] + str(Path("tokens.txt").resolve())).read_text() == "--json"
    assert not Path("final.pt").exists() and str(Path("final.pt").resolve()) in report["files"]["held_back"]


def test_updates_by_hand_are_steps_and_too_few_are_an_error():
    Path("train.py").write_text(BY_HAND)
    schedule = dryfit.Schedule(wait=0, warmup=1, active=2, repeat=1)
    profile = dryfit.time_command(["train.py", "3"], schedule)
    assert next(row.calls for row in profile.operations if row.name == "aten::addmm") == 2
    with pytest.raises(dryfit.Error, match="ended after 2 of the 3 steps"):
        dryfit.time_command(["train.py", "2"], schedule)


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("--warmup 0 -- train.py", 2, "needs a warm-up step"),
        ("--batch 4 -- train.py", 2, "chooses its own model"),
        ("builtin:small-cnn -- train.py", 2, "not both"),
        ("builtin:small-cnn --network none", 2, "--network is about a command"),
        ("-- false", 1, "failed with status 1 after 0 of the 10 steps"),
    ],
)
def test_refusals(cli, words, status, message):
    outcome = cli("profile", *words.split())
    assert (outcome.status, outcome.out) == (status, "") and message in outcome.err


def test_a_model_may_still_follow_the_dashes(cli):
    assert cli("profile", "--json", "--repeat", 1, "--", "small-cnn").json["total_steps"] == 6
