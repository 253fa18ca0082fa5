"""Small inputs on which estimators go wrong. The values are arithmetic, or were measured on the CPU."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import dryfit

MIB = 1 << 20


class Apply(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def small_cnn():
    return nn.Sequential(nn.Conv2d(1, 20, 5), nn.ReLU(), nn.Conv2d(20, 64, 5), nn.ReLU())


def without_workspace(result):
    return result.memory.peak_allocated_bytes - result.memory.at_peak_bytes.workspace


@pytest.mark.parametrize("model", ["builtin:small-cnn", lambda: (small_cnn(), torch.randn(1, 1, 28, 28))])
def test_activation_elements_need_no_weights(model):
    counted = dryfit.estimate(model).model
    assert counted.activation_elements == 74_240
    assert [layer.activation_elements for layer in counted.layers if layer.calls] == [11_520, 11_520, 25_600, 25_600]


@pytest.mark.parametrize(("holds_output", "peak"), [(False, 385_536), (True, 534_016)])
def test_the_peak_does_not_grow_with_repeated_calls(holds_output, peak, monkeypatch):
    monkeypatch.setenv("CUDNN_CONV_WSCAP_DBG", "0")
    with dryfit.virtual_gpu() as gpu:
        model, image = small_cnn().cuda(), torch.randn(1, 1, 28, 28, device="cuda")
        for _ in range(5):
            output = model(image)
            if not holds_output:
                del output
    assert gpu.peak_allocated_bytes == peak


def test_a_reused_layer_counts_once_per_call():
    layer = linear(256, 256)
    result = dryfit.estimate(nn.Sequential(*[layer] * 12), torch.randn(64, 256))
    assert (result.memory.saved_for_backward_bytes, result.flops.forward) == (786_432, 100_663_296)
    assert (result.model.parameters, result.model.activation_elements) == (256 * 256, 12 * 64 * 256)


def test_tensors_without_a_name_are_seen():
    result = dryfit.estimate(Apply(lambda x: x.sin().cos().sin()), torch.randn(1000, 64, requires_grad=True))
    assert result.memory.saved_for_backward_bytes == 768_000


@pytest.mark.parametrize(("inference", "saved"), [(False, 512_000), (True, 0)])
def test_training_and_inference_differ(inference, saved):
    model = nn.Sequential(linear(64, 64), nn.Tanh(), linear(64, 64))
    assert dryfit.estimate(model, torch.randn(1000, 64), inference=inference).memory.saved_for_backward_bytes == saved


def test_tied_weights_count_once():
    model = nn.Sequential(nn.Embedding(500, 32), linear(32, 500))
    model[1].weight = model[0].weight
    result = dryfit.estimate(model, torch.zeros(4, 9, dtype=torch.long), optimizer="none")
    assert (result.model.parameters, result.memory.at_peak_bytes.parameters) == (16_000, 64_000)


@pytest.mark.parametrize("attend", [F.scaled_dot_product_attention, lambda q, k, v: (q @ k.mT).softmax(-1) @ v])
@pytest.mark.parametrize("gpu", ["a100-80gb", "h100-80gb", "t4"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_attention_has_the_same_flops_fused_or_written_out(attend, gpu, precision):
    model, heads = Apply(lambda x: attend(x, x, x)), torch.randn(2, 4, 96, 32, requires_grad=True)
    flops = dryfit.estimate(model, heads, gpu=gpu, precision=precision).flops
    assert (flops.forward, flops.backward) == (9_437_184, 2 * 9_437_184)


def test_a_fused_lstm_has_flops():
    assert dryfit.estimate(nn.LSTM(24, 40, bias=False), torch.randn(7, 3, 24)).flops.forward == 430_080


def test_middle_dimensions_count_on_every_repeat():
    for _ in range(3):
        assert dryfit.estimate(linear(48, 96), torch.randn(4, 50, 48)).flops.forward == 1_843_200


def test_groups_count_in_backward():
    model = nn.Conv2d(32, 32, 3, padding=1, groups=32, bias=False)
    flops = dryfit.estimate(model, torch.randn(1, 32, 16, 16, requires_grad=True)).flops
    assert (flops.forward, flops.backward) == (147_456, 294_912)


def test_reading_a_value_names_the_assumed_branch():
    def forward(first, second, x):
        h = first(x)
        if h.abs().max().item() > 1e4:
            h = h.clamp(-1e4, 1e4)
        return second(h)

    result = dryfit.estimate(lambda: (Apply(forward, linear(8, 8), linear(8, 8)), torch.randn(4, 8)))
    line = f"test_known_answers.py:{forward.__code__.co_firstlineno + 2}"
    assert sum(line in text and "taken as 1" in text for text in result.assumptions) == 1
    assert "clamp" not in result.recording.operation_names()


def test_a_module_can_be_cast():
    assert (
        dryfit.estimate(lambda: (nn.Linear(4, 4).to(torch.bfloat16), torch.randn(1, 4).bfloat16())).model.parameters
        == 20
    )
    with dryfit.virtual_gpu():
        model = nn.Linear(4, 4).cuda().to(torch.bfloat16)
        assert torch.cuda.memory_stats()["requested_bytes.all.current"] == 40
        assert model.weight.dtype == torch.bfloat16


def train_only(layers, trained):
    model = nn.Sequential(*layers).requires_grad_(trained == "all")
    if trained != "all":
        model[0 if trained == "first" else -1].requires_grad_()
    return model


@pytest.mark.parametrize(("trained", "saved"), [("all", 655_360), ("first", 655_360), ("last", 131_072)])
def test_freezing_convolutions_need_not_save_memory(trained, saved):
    model = train_only([nn.Conv2d(8, 8, 3, padding=1, bias=False) for _ in range(5)], trained)
    assert dryfit.estimate(model, torch.randn(4, 8, 32, 32)).memory.saved_for_backward_bytes == saved


@pytest.mark.parametrize(
    ("trained", "saved", "flops"),
    [("all", 655_360, 117_440_512), ("first", 131_072, 83_886_080), ("last", 131_072, 50_331_648)],
)
def test_freezing_linear_layers(trained, saved, flops):
    result = dryfit.estimate(train_only([linear(128, 128) for _ in range(5)], trained), torch.randn(256, 128))
    assert (result.memory.saved_for_backward_bytes, result.flops.forward + result.flops.backward) == (saved, flops)


@pytest.mark.parametrize(("optimizer", "mebibytes"), [("adam", 40), ("adam-fused", 32), ("adam-looped", 35)])
def test_the_optimizers_temporaries_count(optimizer, mebibytes, kept_workspaces):
    model = nn.Sequential(*(linear(512, 512) for _ in range(8)))
    result = dryfit.estimate(model, torch.randn(1, 512), optimizer=optimizer, steps=2)
    assert without_workspace(result) == pytest.approx(mebibytes * MIB, abs=16 << 10)
    # A fused update allocates nothing, so its peak is reached with the last gradient, and lasts through the update.
    assert result.memory.peak.phase == ("backward" if optimizer == "adam-fused" else "optimizer")


def test_attribution_keeps_no_tensor_alive():
    def peak(call):
        with dryfit.virtual_gpu() as gpu, torch.device("cuda"):
            blocks = [(linear(256, 1024), nn.GELU(), linear(1024, 256)) for _ in range(4)]
            x = torch.randn(512, 256)
            for up, act, down in blocks:
                x = checkpoint(lambda x, u=up, a=act, d=down: call(d, call(a, call(u, x))), x, use_reentrant=False)
            x.sum().backward()
        return gpu.peak_allocated_bytes, len(gpu.estimate().model.layers)

    attributed, bare = peak(lambda module, x: module(x)), peak(lambda module, x: module.forward(x))
    assert attributed[0] == bare[0]
    assert attributed[1] > bare[1] == 0


def test_the_second_step_peaks_higher(tmp_path):
    transformers.GPT2Config().save_pretrained(tmp_path)
    result = dryfit.estimate(f"hf:{tmp_path}", batch=8, seq=1024)
    first, second = result.memory.step_peaks_bytes[:2]
    # Adam's two moments, plus what the allocator leaves unsplit around them.
    assert result.model.parameters * 8 // MIB == 949
    assert second - first == pytest.approx(949 * MIB, rel=0.015)
    assert result.memory.peak_allocated_bytes >= second


def test_a_model_does_not_notice_that_it_is_traced(monkeypatch):
    masks = []
    attend = F.scaled_dot_product_attention
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda *a, **k: masks.append(k["attn_mask"]) or attend(*a, **k)
    )
    config = transformers.LlamaConfig(
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
        vocab_size=99,
        use_cache=False,
    )
    tokens = torch.ones(2, 32, dtype=torch.long)
    dryfit.estimate(transformers.LlamaForCausalLM(config), {"input_ids": tokens, "labels": tokens})
    assert masks
    assert all(mask is None for mask in masks)
