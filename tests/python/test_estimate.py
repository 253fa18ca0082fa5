import copy
import json

import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import dryfit

CONFIGS = ROOT / "examples" / "configs"
GIB = 1 << 30


def mlp(batch):
    layers = [nn.Sequential(nn.Linear(700, 1400), nn.GELU(), nn.Linear(1400, 700)) for _ in range(4)]
    return nn.Sequential(*layers), torch.randn(batch, 700)


def categories(result):
    return result.to_dict()["memory"]["at_peak_bytes"]


def test_resnet50():
    result = dryfit.estimate("torchvision:resnet50", batch=64, optimizer="sgd-momentum")
    assert result.memory.peak_allocated_bytes == pytest.approx(5511 << 20, rel=0.01)
    assert result.model.parameters == 25_557_032
    assert result.flops.forward / 64 / 2 == pytest.approx(4.089e9, rel=1e-3)  # torchvision's published multiply-adds.
    assert sum(categories(result).values()) == result.memory.peak_allocated_bytes
    assert len(str(result).splitlines()) <= 50


def test_a_step_that_draws_on_the_host_repeats_and_says_so():
    class RandomCrop(nn.Linear):
        def forward(self, x):
            return super().forward(x[: torch.randint(1, len(x), (), device="cpu").item()])

    results = []
    for seed in (1, 2):
        state = torch.manual_seed(seed).get_state()
        results.append(dryfit.estimate(lambda: (RandomCrop(64, 64), torch.empty(100_000, 64))))
        assert torch.equal(torch.get_rng_state(), state)
    assert results[0].memory.step_peaks_bytes == results[1].memory.step_peaks_bytes
    assert "random numbers on the host" in str(results[0])
    assert "random numbers on the host" not in str(dryfit.estimate("builtin:transformer", checkpoint=True))


def test_the_builtin_resnet_equals_torchvisions():
    ours, theirs = (dryfit.estimate(f"{source}:resnet18", batch=16) for source in ("builtin", "torchvision"))
    for figure in ("parameters", "activation_elements"):
        assert getattr(ours.model, figure) == getattr(theirs.model, figure)
    assert (ours.flops.forward, ours.flops.backward) == (theirs.flops.forward, theirs.flops.backward)
    assert ours.memory.saved_for_backward_bytes == theirs.memory.saved_for_backward_bytes
    assert ours.memory.peak_allocated_bytes == pytest.approx(theirs.memory.peak_allocated_bytes, rel=0.005)


def test_llama_with_lora_and_checkpointing_fits_where_full_training_does_not():
    settings = {"seq": 2048, "gpu": "rtx4090"}
    full = dryfit.estimate(f"hf:{CONFIGS}/llama3-8b.json", **settings)
    light = dryfit.estimate(f"hf:{CONFIGS}/llama3-8b.json", lora=16, checkpoint=True, **settings)
    assert (full.model.parameters, full.fits, light.fits) == (8_030_261_248, False, True)
    assert (
        full.memory.spare_bytes == full.memory.limit_bytes - full.memory.peak_reserved_bytes - full.memory.context_bytes
    )
    assert "DOES NOT FIT by" in str(full)
    assert light.model.trainable_parameters == 32 * 16 * ((4096 + 4096) + (4096 + 1024))
    assert light.flops.recomputed > 0.7 * light.flops.forward


@pytest.mark.parametrize(("precision", "gpu"), [(None, "h100-80gb"), ("fp32", "a100-80gb")])
def test_mixtral_runs_two_of_eight_experts(precision, gpu):
    result = dryfit.estimate(f"hf:{CONFIGS}/mixtral-8x7b.json", seq=512, precision=precision, gpu=gpu, steps=2)
    assert result.model.parameters == 46_702_792_704
    assert result.flops.forward / 2 / 512 == pytest.approx(12.9e9, rel=0.02)  # The published active parameters.


def test_faster_rcnn_names_what_it_assumed():
    result = dryfit.estimate("torchvision:fasterrcnn_resnet50_fpn", batch=2, steps=2)
    box_head = next(layer for layer in result.model.layers if layer.name == "roi_heads.box_head.fc6")
    # It samples 512 regions per image. Taken as both positive and negative, a few are drawn twice.
    assert box_head.activation_elements == pytest.approx(2 * 512 * 1024, rel=0.1)
    assert any("keep every box" in text and "boxes.py:" in text for text in result.assumptions)


def test_a_factory_that_a_library_once_swapped_still_builds_on_the_gpu(monkeypatch):
    with monkeypatch.context() as patches, torch.device("meta"):  # As from_pretrained does.
        patches.setattr(torch, "linspace", lambda *args, **kwargs: None)
        torch.utils._device._device_constructors.cache_clear()
        torch.empty(1)
    result = dryfit.estimate(lambda: (torch.nn.Linear(4, 4), torch.ones(2, 4) * torch.linspace(0, 1, 4)))
    assert result.model.parameters == 20


def test_timm_and_the_input_option():
    small, large = (
        dryfit.estimate("timm:vit_tiny_patch16_224", input=shape, steps=1) for shape in ("3x96x96", (3, 192, 192))
    )
    assert large.model.parameters - small.model.parameters == (144 - 36) * 192


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("sgd", torch.optim.SGD),
        ("sgd-momentum", lambda p: torch.optim.SGD(p, momentum=0.9)),
        ("sgd-momentum-fused", lambda p: torch.optim.SGD(p, momentum=0.9, fused=True)),
        ("adam", torch.optim.Adam),
        ("adamw", torch.optim.AdamW),
        ("adamw-fused", lambda p: torch.optim.AdamW(p, fused=True)),
        ("adamw-looped", lambda p: torch.optim.AdamW(p, foreach=False)),
        ("rmsprop", torch.optim.RMSprop),
        ("adagrad", torch.optim.Adagrad),
    ],
)
@pytest.mark.parametrize(("accumulate", "precision"), [(1, "fp32"), (3, "bf16-mixed")])
def test_the_step_is_that_of_a_python_loop(name, make, accumulate, precision):
    with dryfit.virtual_gpu() as gpu:
        with torch.device("cuda"):
            model, x = mlp(64)
        optimizer = make(model.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            for _ in range(accumulate):
                with torch.autocast("cuda", torch.bfloat16, enabled=precision != "fp32"):
                    loss = model(x).sum()
                (loss / accumulate if accumulate > 1 else loss).backward()
                del loss
            optimizer.step()
    result = dryfit.estimate(mlp, batch=64, optimizer=name, accumulate=accumulate, precision=precision, steps=3)
    assert result.memory.step_peaks_bytes == gpu.estimate().memory.step_peaks_bytes
    assert result.memory.peak_reserved_bytes == gpu.peak_reserved_bytes
    assert categories(result) == pytest.approx(categories(gpu.estimate()), abs=1024)  # Two scalars, at a phase's edge.


LAYERS = {
    "linear": lambda: nn.Linear(12, 12),
    "conv": lambda: nn.Conv1d(6, 6, 3, padding=1),
    "transposed": lambda: nn.ConvTranspose1d(6, 6, 3, padding=1),
    "layer norm": lambda: nn.LayerNorm(12),
    "relu": nn.ReLU,
    "silu": nn.SiLU,
    "softmax": lambda: nn.Softmax(-1),
    "pool": lambda: nn.MaxPool1d(3, 1, 1),
}


@given(st.lists(st.tuples(st.sampled_from(list(LAYERS)), st.booleans()), max_size=6), st.integers(1, 5))
def test_saved_bytes_and_flops_equal_those_of_a_real_run(layers, batch):
    model = nn.Sequential(*(LAYERS[name]().requires_grad_(trains) for name, trains in layers), nn.Linear(12, 12))
    x, labels = torch.randn(batch, 6, 12), torch.zeros(batch, 12, dtype=torch.long)
    saved = {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with FlopCounterMode(display=False) as counter:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            loss = F.cross_entropy(model(x), labels)
        loss.backward()
    for parameter in model.parameters():
        saved.pop(parameter.data_ptr(), None)

    def program():
        on_device = torch.zeros(batch, 12, dtype=torch.long)
        return model, x, lambda output: F.cross_entropy(output, on_device)

    result = dryfit.estimate(program, steps=1)
    assert result.memory.saved_for_backward_bytes == sum(saved.values())
    assert result.flops.forward + result.flops.backward == counter.get_total_flops()


def test_the_users_model_is_not_changed():
    model = nn.Sequential(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)), nn.Linear(8, 2)).eval()
    x = torch.randn(4, 8, requires_grad=True)
    before = copy.deepcopy(model)
    for source in ((model, x), lambda: (nn.Sequential(model, nn.Linear(2, 2)), x)):
        dryfit.estimate(source, precision="bf16", lora=2, checkpoint=True)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert repr(model) == repr(before) and not model.training and "forward" not in vars(model[0])
    assert all(weight.requires_grad and weight.grad is None for weight in [x, *model.parameters()])


@pytest.mark.parametrize("model", [mlp, "builtin:deep-relu-conv", "builtin:transformer", "torchvision:vgg11"])
def test_checkpointing_trades_memory_for_flops(model):
    plain, checkpointed = (dryfit.estimate(model, batch=32, checkpoint=on, steps=1) for on in (False, True))
    assert checkpointed.memory.saved_for_backward_bytes < 0.75 * plain.memory.saved_for_backward_bytes
    assert checkpointed.flops.backward == plain.flops.backward + checkpointed.flops.recomputed > plain.flops.backward


class Returns(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.first, self.second, self.wrap = nn.Linear(4, 4), nn.LazyLinear(4), wrap

    def forward(self, x, scale=1):
        return self.wrap(self.first(x) * scale, self.second(x))


@pytest.mark.parametrize(
    ("wrap", "layers_trained"),
    [
        (lambda a, b: {"loss": a.sum(), "logits": b}, 1),
        (lambda a, b: {"one": a.sum(), "two": b.sum()}, 2),
        (lambda a, b: (a, [b, a.argmax()]), 2),
    ],
)
@pytest.mark.parametrize("inputs", [torch.ones(3, 4), (torch.ones(3, 4), 2), {"x": torch.ones(3, 4), "scale": 2}])
def test_the_default_loss_and_the_forms_of_input(wrap, layers_trained, inputs):
    assert dryfit.estimate(Returns(wrap), inputs).flops.backward == layers_trained * 2 * 3 * 4 * 4


def test_memory_that_keeps_growing_is_reported():
    kept = []
    result = dryfit.estimate(Returns(lambda a, b: kept.append(a.new_empty(1 << 24)) or a), torch.ones(3, 4))
    assert any("still growing" in text for text in result.assumptions)


def test_a_saved_recording_gives_the_same_report(tmp_path):
    result = dryfit.estimate(mlp, batch=8, memory="600MiB")
    for name in ("step.json", "step.json.gz"):
        result.recording.save(tmp_path / name)
        assert dryfit.summarize(dryfit.Recording.load(tmp_path / name)).to_json() == result.to_json()
    assert json.loads((tmp_path / "step.json").read_text())["version"] == 3


def test_an_error_in_the_users_model_keeps_its_cause():
    with pytest.raises(dryfit.Error, match=r"test_estimate.py:\d+: ZeroDivisionError") as caught:
        dryfit.estimate(Returns(lambda a, b: 1 / 0), torch.ones(3, 4))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    with pytest.raises(dryfit.UsageError, match="Did you mean batch"):
        dryfit.estimate(mlp, bach=2)


@pytest.mark.parametrize(("gibibytes", "fits"), [(3, True), (5, False)])
def test_a_memory_fraction_is_the_limit(gibibytes, fits):
    def make():
        return nn.Linear(4, 1), torch.empty(gibibytes * GIB // 4096 // 4, 4096).view(-1, 4)[:8]

    result = dryfit.estimate(make, memory="16GiB", allocator="per_process_memory_fraction:0.25")
    assert (result.fits, result.memory.spare_bytes) == (fits, 4 * GIB - result.memory.peak_reserved_bytes)


def test_torchs_fast_encoder_costs_what_the_ordinary_one_does():
    def encoder(fast):
        layer = nn.TransformerEncoderLayer(64, 4, 256, batch_first=True)
        layer.activation_relu_or_gelu = int(fast)
        return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), torch.randn(8, 100, 64)

    fast, ordinary = (dryfit.estimate(lambda on=on: encoder(on), inference=True) for on in (True, False))
    per_layer = 2 * 800 * (4 * 64 * 64 + 2 * 64 * 256) + 4 * 8 * 100 * 100 * 64
    assert fast.flops.forward == ordinary.flops.forward == 2 * per_layer


def test_a_model_that_the_function_moves_is_not_changed():
    model = mlp(1)[0]
    weights = copy.deepcopy(model.state_dict())
    moved = dryfit.estimate(lambda: (model.cuda(), torch.randn(4, 700)), lora=4, checkpoint=True)
    unmoved = dryfit.estimate(lambda: (model, torch.randn(4, 700)), lora=4, checkpoint=True)
    assert categories(moved) == categories(unmoved)
    torch.testing.assert_close(model.state_dict(), weights)
    assert all(each.requires_grad for each in model.parameters()) and "forward" not in vars(model[0])


def test_a_loss_module_with_parameters_is_trained():
    class Head(nn.Linear):
        def forward(self, features):
            return super().forward(features).sum()

    result = dryfit.estimate(lambda: (nn.Linear(128, 128, bias=False), torch.randn(1, 128), Head(128, 1024, False)))
    assert result.model.parameters == 128 * 1152
    assert result.memory.at_peak_bytes.optimizer == 2 * 4 * 128 * 1152


def test_what_makes_a_figure_too_low_is_stated():
    def half_used():
        model = nn.Linear(8, 8)
        model.spare = nn.Linear(10, 10)
        return model, torch.randn(1, 8)

    stated = " ".join(dryfit.estimate(half_used, steps=1).assumptions)
    assert "110 trainable parameters, from spare.weight on" in stated and "Only one optimizer step" in stated
