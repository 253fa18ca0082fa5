"""Step time in reports and in CUDA events. tests/core/time_test.cpp checks the clock and the kernels' rates."""

import json
import logging
import pickle
import time
import types
from time import perf_counter

import pytest
import timm
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import dryfit


def stack(batch, trained=range(4)):
    model = nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(4)))
    for index, layer in enumerate(model):
        layer.requires_grad_(index in trained)
    return model, torch.empty(batch, 4096)


def test_the_report_splits_the_time(cli):
    time = cli("estimate", "builtin:transformer", "--batch", 8, "--json").json["time"]
    assert time["low_seconds"] < time["step_seconds"] < time["high_seconds"]
    assert sum(time["phase_seconds"].values()) == pytest.approx(time["step_seconds"])
    assert sum(module["seconds"] for module in time["modules"]) == pytest.approx(time["step_seconds"])
    assert time["samples_per_second"] == pytest.approx(8 / time["step_seconds"])
    assert "A step takes about" in cli("estimate", "builtin:small-cnn").out


@pytest.mark.parametrize(("batch", "optimizer", "bound"), [(8192, "none", "compute"), (1, "adamw", "memory")])
def test_what_bounds_a_step(batch, optimizer, bound):
    assert dryfit.estimate(stack, batch=batch, optimizer=optimizer).time.bound == bound
    assert dryfit.estimate("builtin:small-cnn").time.bound == "launches"


# With 4,096 rows every product has the same shape, so shapes alone cannot tell a weight's gradient from an input's.
@pytest.mark.parametrize(("trained", "share"), [(range(4), 4 / 11), ([0], 1 / 8), ([3], 1 / 5)])
def test_the_weight_gradients_share_is_their_share_of_the_products(trained, share):
    time = dryfit.estimate(lambda batch: stack(batch, trained), batch=4096, optimizer="none").time
    assert time.weight_gradient_seconds / time.step_seconds == pytest.approx(share, rel=0.03)


def test_tensor_cores_are_used_only_where_the_precision_allows():
    seconds = [
        dryfit.estimate(stack, batch=8192, precision=name).time.step_seconds for name in ("fp32", "tf32", "bf16")
    ]
    assert seconds[0] > 4 * seconds[1] > 6 * seconds[2]


def test_a_card_without_rates_gives_memory_but_no_time(cli, tmp_path):
    card = {"name": "mine", "compute_capability": [8, 6], "multiprocessors": 8}
    (tmp_path / "gpu.json").write_text(json.dumps({**card, "memory_bytes": "8GiB", "context_bytes": "300MiB"}))
    result = cli("estimate", "builtin:small-cnn", "--gpu", tmp_path / "gpu.json", "--json").json
    assert result["fits"] and result["time"] is None
    assert "memory_bandwidth_bytes_per_second" in result["why_no_time"]


def test_cuda_events_read_the_clock_in_mid_run():
    with dryfit.virtual_gpu("a100-80gb"):
        x = torch.empty(8192, 8192, device="cuda")
        start, middle, end = (torch.cuda.Event(enable_timing=True) for _ in range(3))
        start.record()
        x @ x
        middle.record()
        one = start.elapsed_time(middle)
        x @ x @ x
        end.record()
        assert 1 < one / (2e3 * 8192**3 / 19.5e12) < 1.4
        assert middle.elapsed_time(end) == pytest.approx(2 * one, rel=0.01)
        with pytest.raises((RuntimeError, ValueError), match="recorded"):
            start.elapsed_time(torch.cuda.Event(enable_timing=True))


def gpu_seconds(work):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.empty(1 << 30, device="cuda").neg_()  # The host gets ahead.
    start.record()
    work()
    end.record()
    return start.elapsed_time(end) / 1000


@pytest.mark.parametrize("backend", ["FLASH", "EFFICIENT", "CUDNN"])
def test_attentions_backward_has_five_products_to_forwards_two(backend):
    with dryfit.virtual_gpu("h100-80gb"), sdpa_kernel(getattr(SDPBackend, f"{backend}_ATTENTION")):
        query = torch.empty(8, 16, 8192, 128, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        out = scaled_dot_product_attention(query, query, query)
        forward = gpu_seconds(lambda: scaled_dot_product_attention(query, query, query))
        assert 2.5 < gpu_seconds(lambda: out.backward(out)) / forward < 4


def test_a_copy_takes_its_bytes_over_the_link():
    with dryfit.virtual_gpu("a100-80gb"):
        x = torch.empty(1 << 28, device="cuda")
        pinned, pageable = torch.empty(1 << 28, pin_memory=True), torch.empty(1 << 28)
        quick, slow = (gpu_seconds(lambda to=to: to.copy_(x, non_blocking=True)) for to in (pinned, pageable))
    assert 1 < quick / (x.nbytes / 31.5e9) < 1.5 and slow > 1.5 * quick


def test_an_optimizer_on_the_cpu_takes_time():
    with dryfit.virtual_gpu("a100-80gb") as gpu:
        weight = nn.Parameter(torch.zeros(1 << 20))
        weight.grad = torch.randn(1 << 20, device="cuda").cpu()
        torch.optim.SGD([weight]).step()
    seconds = dryfit.predict_time(gpu.recording, {"host_memory_bytes_per_second": 1e6}).bound_seconds["transfers"]
    assert seconds == pytest.approx(3 * weight.nbytes / 1e6, rel=0.01)  # It reads both, and writes the weight.


@pytest.mark.parametrize("clock", ["time.time()", "time.perf_counter_ns() / 1e9", "perf_counter()"])
def test_the_users_clock_shows_the_predicted_time(clock):
    read = eval(compile(f"lambda: {clock}", __file__, "eval"))
    with dryfit.virtual_gpu("t4"):
        x = torch.empty(16384, 16384, device="cuda")
        start = read()
        predicted = gpu_seconds(lambda: [(x @ x).shape for _ in range(100)])
        queued = read()
        torch.cuda.synchronize()
        time.sleep(0.05)
        done = read()
        time.sleep(0.05)  # With no work for the GPU, real time passes.
        assert read() - done >= 0.05
        assert predicted > 100 and queued - start < 0.1 and done - start == pytest.approx(predicted + 0.05, abs=0.06)
        assert abs(logging.makeLogRecord({}).created - time.clock_gettime(time.CLOCK_REALTIME)) < 5
        kept = pickle.loads(pickle.dumps(time.time))
    assert isinstance(time.time, types.BuiltinFunctionType) and isinstance(perf_counter, types.BuiltinFunctionType)
    assert abs(kept() - time.time()) < 5


def test_groups_of_an_uneven_width_take_the_published_time_with_the_channels_last():
    """timm's table of inference on torch 2.4 gives 131.6 ms. This model was left out when the parameter was set."""
    with dryfit.virtual_gpu("rtx4090"), torch.device("cuda"), torch.no_grad(), torch.autocast("cuda"):
        model = timm.create_model("regnety_032").eval().to(memory_format=torch.channels_last)
        images = torch.empty(512, 3, 224, 224, memory_format=torch.channels_last)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        model(images)
        end.record()
        assert start.elapsed_time(end) == pytest.approx(131.6, rel=0.12)


def test_deterministic_algorithms_fill_each_empty_tensor():
    torch.use_deterministic_algorithms(True)
    try:
        with dryfit.virtual_gpu() as gpu:
            torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    finally:
        torch.use_deterministic_algorithms(False)
    assert gpu.estimate().time.step_seconds > (1 << 30) / gpu.gpu.memory_bandwidth_bytes_per_second
