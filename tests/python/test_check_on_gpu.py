"""scripts/check-on-gpu, with the mock driver for a card and the build that the tests use."""

import os
import subprocess
import sys
import tarfile
import time

import mock_cuda
import pytest
from conftest import ROOT

import dryfit

SCRIPT = ROOT / "scripts/check-on-gpu"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))


def archived(name):
    with tarfile.open("dryfit-checks.tar.gz") as archive:
        return archive.extractfile(f"dryfit-checks/{name}").read()


@pytest.mark.skipif(not mock_cuda.available(), reason="needs torch's CUDA wheels and a C++ compiler")
def test_a_failing_check_does_not_lose_the_others(tmp_path):
    (tmp_path / "broken.py").write_text("raise SystemExit('no such data')")
    done = mock_cuda.run([SCRIPT, "--no-build", "broken.py", ROOT / "scripts/gpu_checks/llama.py"])
    assert done.returncode == 1, done.stderr
    summary = archived("summary.txt").decode()
    assert "broken: failed" in summary and "llama: ok" in summary and summary in done.stdout
    assert b"no such data" in archived("broken.log") and b"Beside the real GPU" in archived("llama.md")
    assert b"\ntorch " in archived("set-up.log") and b"mock-gpu" in archived("card.log")
    assert sorted(os.listdir()) == ["broken.py", "dryfit-checks.tar.gz"]

    (tmp_path / "llama.json.gz").write_bytes(archived("llama.json.gz"))
    peak = dryfit.load("llama.json.gz").to_dict()["check"]["peak_allocated_bytes"]
    assert peak["real"] == peak["predicted"] > 1 << 30


@pytest.mark.parametrize(("cmake", "minutes", "why"), [("exit 3", "5", "failed"), ("sleep 100", "0.2", "out of time")])
def test_a_build_that_fails_or_hangs_leaves_its_log_in_time(tmp_path, monkeypatch, cmake, minutes, why):
    (tmp_path / "cmake").write_text(f'#!/bin/sh\n[ "$1" = --version ] && exit\necho configuring\n{cmake}\n')
    (tmp_path / "cmake").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    start = time.monotonic()
    assert subprocess.run([sys.executable, SCRIPT, "--minutes", minutes]).returncode == 1
    assert time.monotonic() - start < 60
    assert f"build: {why}" in archived("summary.txt").decode() and b"configuring" in archived("build.log")


@pytest.mark.parametrize(
    ("words", "said"), [("--out mine", "--force"), ("--out no/such", "cannot write"), ("a/x.py b/x.py", "must differ")]
)
def test_it_refuses_before_it_starts(tmp_path, words, said):
    (tmp_path / "mine").write_text("mine")
    done = subprocess.run([sys.executable, SCRIPT, *words.split()], capture_output=True, text=True)
    assert done.returncode == 2 and said in done.stderr and (tmp_path / "mine").read_text() == "mine"
