"""The stand-in for flash-attn. torch has its own copy of FlashAttention-2, which the oracle checks, to compare with."""

import importlib
import importlib.util
import itertools
import runpy
import sys
import textwrap

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import dryfit
from dryfit._libraries.flash_attn import host_code

pytestmark = pytest.mark.skipif(importlib.util.find_spec("flash_attn") is not None, reason="flash-attn is installed")


def leaves(*shapes):
    return [torch.ones(shape, dtype=torch.bfloat16, device="cuda", requires_grad=True) for shape in shapes]


def run(attend, *shapes, gpu="a100-80gb"):
    with dryfit.virtual_gpu(gpu) as card:
        out = attend(*leaves(*shapes))
        out.backward(torch.ones_like(out))
    return card.estimate()


def flash(name, package="flash_attn", **settings):
    return lambda *tensors: getattr(importlib.import_module(package), name)(*tensors, **settings)


def torchs_own(*tensors):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        heads_first = (tensor.transpose(1, 2) for tensor in tensors)
        return torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)


@pytest.mark.parametrize(("length", "shared_heads", "width"), [(2048, 16, 64), (1000, 4, 128), (777, 16, 80)])
def test_it_takes_what_torchs_copy_takes(length, shared_heads, width):
    shapes = [(4, length, heads, width) for heads in (16, shared_heads, shared_heads)]
    ours, theirs = run(flash("flash_attn_func", causal=True), *shapes), run(torchs_own, *shapes)
    assert ours.memory.peak_allocated_bytes == pytest.approx(theirs.memory.peak_allocated_bytes, abs=2048)
    assert (ours.flops.forward, ours.flops.backward) == (theirs.flops.forward, theirs.flops.backward)
    assert any("stood in" in text for text in ours.assumptions)


def test_packed_arguments_get_one_gradient():
    packed = run(flash("flash_attn_qkvpacked_func"), (2, 1024, 3, 8, 64))
    apart = run(flash("flash_attn_func"), *[(2, 1024, 8, 64)] * 3)
    assert packed.memory.peak_allocated_bytes == apart.memory.peak_allocated_bytes


@pytest.mark.parametrize("package", ["flash_attn", "flash_attn_interface"])
def test_varying_lengths_cost_their_squares(package):
    def attend(*tensors):
        offsets = torch.tensor([0, 100, 1100, 1400], dtype=torch.int32, device="cuda")
        return flash("flash_attn_varlen_func", package)(*tensors, offsets, offsets, 1000, 1000)

    result = run(attend, *[(1400, 8, 64)] * 3, gpu="h100-80gb")
    assert result.flops.forward == 4 * 8 * 64 * (100**2 + 1000**2 + 300**2)


def test_a_window_counts_the_pairs_of_its_mask():
    for queries, keys, left, right in itertools.product((1, 5, 9), (1, 5, 9), (-1, 0, 3, 20), (-1, 0, 2)):
        ahead = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries)
        mask = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
        assert host_code._pairs_in_window(queries, keys, left, right) == mask.sum()


@pytest.mark.parametrize(
    ("gpu", "change", "message"),
    [("t4", torch.Tensor.half, "Ampere GPUs or newer"), ("a100-80gb", torch.Tensor.float, "fp16 and bf16")],
)
def test_it_refuses_what_the_real_one_does(gpu, change, message):
    with pytest.raises(RuntimeError, match=message):
        run(lambda q: flash("flash_attn_func")(*[change(q)] * 3), (1, 8, 2, 64), gpu=gpu)


@pytest.mark.parametrize(
    ("handler", "switch", "is_imported"), [("pass", "", False), ("pass", "1", True), ("raise", "", True)]
)
def test_a_script_with_a_fallback_gets_it(handler, switch, is_imported, tmp_path, monkeypatch):
    script = f"""
        try:
            import flash_attn
        except ImportError:
            {handler}
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    monkeypatch.setenv("DRYFIT_FLASH_ATTN", switch)
    with dryfit.virtual_gpu() as gpu:
        assert ("flash_attn" in runpy.run_path(str(tmp_path / "script.py"))) == is_imported
    assert any("fallback ran" in text for text in gpu.estimate().assumptions) != is_imported
    assert "flash_attn" not in sys.modules


@pytest.mark.parametrize(
    "name",
    [
        "flash_attention_2",
        "flash_attention_3",
        pytest.param("kernels-community/flash-attn3", marks=pytest.mark.libraries),
    ],
)
def test_transformers_leaves_the_padding_out(name):
    if "/" in name:
        pytest.importorskip("kernels")
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.LlamaConfig(**sizes, vocab_size=100)

    def flops(lengths):
        with dryfit.virtual_gpu("h100-80gb") as gpu, torch.device("cuda"):
            model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=name, dtype="bfloat16")
            mask = (torch.arange(512) < torch.tensor(lengths)[:, None]).long()
            model(input_ids=mask, attention_mask=mask, labels=mask).loss.backward()
        return gpu.estimate().flops.forward

    assert flops([512, 512]) - flops([512, 100]) == 4 * 256 * (512**2 - 100**2)


def test_it_compiles_as_one_graph():
    def compiled(q, k, v):
        attend = importlib.import_module("flash_attn_interface").flash_attn_func
        return torch.compile(lambda q: attend(q, k, v, causal=True, window_size=(63, 0)), fullgraph=True)(q)

    result = run(compiled, *[(2, 1024, 8, 64)] * 3, gpu="h100-80gb")
    assert result.warnings == []
    assert result.flops.forward == 4 * 2 * 8 * 64 * (1024 * 64 - 63 * 64 // 2)
    assert result.flops.backward == 2 * result.flops.forward


def attend_to_two_sequences(q, k, v):
    from torch.nn.attention.varlen import varlen_attn

    offsets = torch.tensor([0, 1024, 4096], dtype=torch.int32, device="cuda")
    return varlen_attn(q, k, v, offsets, offsets, 3072, 3072)


def test_torchs_varying_lengths_count_the_pairs_within_each_sequence():
    estimate = run(attend_to_two_sequences, *[(4096, 8, 64)] * 3)
    assert estimate.flops.forward == 4 * 8 * 64 * (1024**2 + 3072**2) == estimate.flops.backward / 2
    assert not [text for text in estimate.assumptions if "Uncounted" in text]


def test_torch_can_hand_its_own_attention_to_version_3():
    def attend(*heads):
        torch.nn.attention.activate_flash_attention_impl("FA3")
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(*heads)

    estimate = run(attend, *[(2, 8, 1024, 64)] * 3, gpu="h100-80gb")
    assert {"flash_attn_3::fwd", "flash_attn_3::bwd"} <= set(estimate.recording.operation_names())
    assert torch.nn.attention.current_flash_attention_impl() is None
