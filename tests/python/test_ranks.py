"""Ranks that differ: pipelines, send and recv, experts and context parallelism."""

import json
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from conftest import ROOT
from dry_runs import dry  # noqa: F401
from test_distributed import TORCHRUN

import dryfit

STAGES = ROOT / "tests" / "python" / "stages.py"
PIPELINE = ROOT / "examples" / "scripts" / "pipeline.py"
MIB = 1 << 20
JOIN = """
    import os, torch, torch.distributed as dist
    dist.init_process_group("nccl")
    rank = dist.get_rank()
    def mebibytes(count):
        return torch.empty(count << 20, dtype=torch.uint8, device="cuda")
"""


def facts_in(output):
    lines = (line for line in output.splitlines() if line.startswith('{"rank"'))
    return sorted(map(json.loads, lines), key=lambda facts: facts["rank"])


def real_facts(ranks, kinds):
    command = [sys.executable, "-m", *TORCHRUN, f"--nproc-per-node={ranks}", STAGES, *kinds]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return facts_in(done.stdout)


def test_each_rank_holds_and_hears_what_a_real_gloo_rank_does(dry):
    kinds = ["talk", "gpipe", "1f1b", "interleaved", "experts"]
    real = real_facts(2, kinds)
    report = dry.report("--world-size", 2, "--rank", "all", "--steps", "all", STAGES, *kinds)
    assert facts_in(report["output"]) == real
    assert real[0]["gpipe"]["saved"] == 2 * real[0]["1f1b"]["saved"]
    assert real[1]["experts"]["saved"] > 2 * real[0]["experts"]["saved"]


@pytest.mark.skipif("DRYFIT_FOUR_RANKS" not in os.environ, reason="it takes a minute; set DRYFIT_FOUR_RANKS=1")
def test_stages_with_fsdp_or_tensor_parallelism_hold_what_real_gloo_ranks_do(dry):
    kinds = ["talk", "sharded", "split", "experts"]
    report = dry.report("--world-size", 4, "--rank", "all", "--steps", "all", STAGES, *kinds)
    assert facts_in(report["output"]) == real_facts(4, kinds)


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    """Four equal stages, each sharded over 256 GPUs."""
    path = tmp_path_factory.mktemp("pipeline") / "run.json"
    dryfit.run([PIPELINE], world_size=1024, network_gbps=100_000, steps="all").recording.save(path)
    return path


def test_one_process_runs_for_each_stage_and_the_bubble_is_the_textbooks(cli, pipeline):
    report = cli("report", pipeline, "--json").json
    ranks, seconds = report["ranks"], report["time"]["step_seconds"]
    assert [(each["rank"], each["alike_ranks"]) for each in ranks] == [(0, []), (256, []), (512, []), (768, [])]
    assert report["memory"]["peak_reserved_bytes"] == max(each["peak_reserved_bytes"] for each in ranks)
    stages, micro_batches = 4, 8
    for each in ranks[1:3]:  # The first computes no gradient for its input, and the last has the loss.
        assert each["bubble_seconds"] / seconds == pytest.approx((stages - 1) / (micro_batches + stages - 1), rel=0.04)
    assert report["time"]["samples_per_second"] == pytest.approx(micro_batches * 16384 / seconds)
    assert sum(report["time"]["bound_seconds"].values()) == pytest.approx(seconds)


def test_the_trace_and_the_page_show_the_stages_on_one_clock(cli, pipeline, tmp_path):
    outcome = cli("report", pipeline, "--perfetto", tmp_path / "trace.json", "--html", tmp_path / "page.html")
    assert outcome.status == 0, outcome.err
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    titles = [event["args"]["name"] for event in events if event.get("name") == "process_name"]
    assert [title.partition(":")[0] for title in titles] == ["rank 0", "rank 256", "rank 512", "rank 768"]

    def last_start(process, name):
        return max(event["ts"] for event in events if event["pid"] == process and event.get("name") == name)

    # The last backward pass goes from the last stage to the first.
    assert last_start(4, "mm") < last_start(3, "mm") < last_start(2, "mm") < last_start(1, "mm")
    assert last_start(1, "recv") == last_start(2, "send")
    assert '"lanes"' in (tmp_path / "page.html").read_text()


def test_all_ranks_are_run_and_those_alike_are_listed_once(dry):
    dry.write("job.py", JOIN + "    kept = mebibytes(64 if rank == 2 else 20)")
    report = dry.report("--rank", "all", "--world-size", 4, "job.py")
    listed = [(each["rank"], each["alike_ranks"], each["peak_allocated_bytes"]) for each in report["ranks"]]
    assert listed == [(0, [1, 3], 20 * MIB), (2, [], 64 * MIB)]
    assert report["memory"]["peak_allocated_bytes"] == 64 * MIB


def test_a_job_fails_with_any_of_its_ranks_and_never_hangs(dry):
    script = """
    def attempt(action):
        try:
            action()
        except RuntimeError as error:
            print(error)
    message = mebibytes(1)
    if rank == 0:
        attempt(lambda: dist.recv(message, 1))
        attempt(lambda: dist.recv(message, 1))
        dist.send(message, 1)
        dist.recv(message, 1)
    else:
        dist.send(mebibytes(2), 0)
        attempt(lambda: dist.recv(message, 0))
        mebibytes(100_000)
    """
    dry.write("job.py", JOIN + script)
    report = dry.report("--world-size", 2, "--rank", 0, "job.py", status=1)
    assert (report["verdict"], report["settings"]["rank"]) == ("does-not-fit", "1 of 2")
    assert "rank 1 failed" in report["output"] and report["output"].count("Traceback") == 1
    assert f"Rank 1 sends {2 * MIB} bytes where rank 0 receives {MIB}" in report["output"]
    assert "Rank 0 waits for a message that rank 1 never sends" in report["output"]


@pytest.mark.parametrize("rotation", ["allgather", "alltoall"])
def test_context_parallelism_divides_the_sequence(rotation):
    from torch.distributed.tensor.experimental import _attention, context_parallel
    from torch.nn.attention import SDPBackend, sdpa_kernel

    ranks, heads, length, width = 4, 8, 8192, 64
    with dryfit.virtual_gpu(world_size=ranks) as gpu, sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        mesh = dist.init_device_mesh("cuda", (ranks,))
        _attention.set_rotate_method(rotation)
        tokens = torch.randn(1, heads, length, width, device="cuda", dtype=torch.bfloat16)
        with context_parallel(mesh, buffers=[tokens], buffer_seq_dims=[2], no_restore_buffers={tokens}):
            query = tokens.detach().requires_grad_()
            output = torch.nn.functional.scaled_dot_product_attention(query, query, query, is_causal=True)
            output.sum().backward()
    assert output.shape == (1, heads, length // ranks, width)
    # Its own block is counted whole, and of each other rank's the half that the mask leaves.
    block_flops = 4 * heads * (length // ranks) ** 2 * width
    assert gpu.estimate().flops.forward == block_flops * (1 + (ranks - 1) / 2)


def test_without_the_other_ranks_a_recv_says_what_it_leaves_out():
    with dryfit.virtual_gpu(world_size=2) as gpu:
        dist.init_process_group("nccl")
        dist.recv(torch.ones(1, device="cuda"), 1)
    assert any("No other rank ran" in text for text in gpu.estimate().assumptions)
