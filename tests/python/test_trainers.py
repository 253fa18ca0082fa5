"""TRL's trainers and DeepSpeed, unmodified, under `dryfit run`. Several share a process, as imports are slow."""

import json
from pathlib import Path

import pytest
from dry_runs import dry  # noqa: F401

import dryfit

pytestmark = pytest.mark.libraries
pytest.importorskip("trl")
SCRIPT = Path(__file__).with_name("trainers.py")
PARAMETERS = 2 * (4 * 256**2 + 3 * 256 * 512) + (2 * 1002 + 5) * 256


def steps_taken(report):
    lines = [json.loads(line) for line in report["output"].splitlines() if line.startswith('{"')]
    return {name: steps for line in lines for name, steps in line.items()}


def test_trls_trainers_run(dry):
    names = ["sft", "dpo", "grpo", "qlora", "liger"]
    report = dry.report("--steps", "all", "--save", dry.folder.parent / "run.json", SCRIPT, *names)
    assert steps_taken(report) == dict.fromkeys(names, 2)
    assert report["fits"]
    assert "'completions/min_length': '8'" in report["output"]  # GRPO trains on whole completions.
    assert any("managed memory" in text for text in report["assumptions"])
    kernels = " ".join(set(dryfit.Recording.load(dry.folder.parent / "run.json").operation_names()))
    for kernel in ("adam_8bit_blockwise", "dequantize_blockwise_bf16_nf4", "flash_attn_2::varlen_bwd", "_swiglu_"):
        assert kernel in kernels


def test_the_trainer_runs_zero_3(dry):
    pytest.importorskip("deepspeed")
    report = dry.report("--world-size", 4, "--steps", "all", SCRIPT, "zero3")
    assert steps_taken(report) == {"zero3": 2}
    assert report["model"]["parameters"] == PARAMETERS
    # A quarter of the fp32 master weights, and after the first step of Adam's two moments too.
    bytes_each = 4 if report["memory"]["peak"]["step"] == 1 else 12
    assert report["memory"]["at_peak_bytes"]["optimizer"] == pytest.approx(bytes_each * PARAMETERS / 4, rel=0.02)
