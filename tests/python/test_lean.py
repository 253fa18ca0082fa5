"""Lean backward against stock PyTorch, and against the published peaks."""

import contextlib
import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import dryfit

CASES = ["all", "all+input", "input", "conv", "norm", "surgical-first", "surgical-last", "input+grad_conv_bias"]


@pytest.fixture(autouse=True, scope="module")
def empty_tensors_hold_nan():
    """So that reading a tensor of which only the shape was kept shows in the gradients."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    yield
    torch._C._set_deterministic_algorithms(False, warn_only=False)


@st.composite
def networks(draw):
    dims = draw(st.sampled_from([1, 2, 2, 3]))
    layers = []
    for _ in range(draw(st.integers(2, 3))):
        common = {"groups": draw(st.sampled_from([1, 2, 4])), "bias": draw(st.booleans())}
        if draw(st.integers(0, 3)) == 0:
            layers.append(getattr(nn, f"ConvTranspose{dims}d")(4, 4, 3, draw(st.integers(1, 2)), **common))
        else:
            stride, padding = draw(st.sampled_from([(1, "same"), (1, 1), (2, 1)]))
            mode = draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"]))
            layers.append(getattr(nn, f"Conv{dims}d")(4, 4, 3, stride, padding, padding_mode=mode, **common))
        if draw(st.booleans()):
            layers.append(getattr(nn, f"BatchNorm{dims}d")(4, affine=draw(st.booleans())).train(draw(st.booleans())))
        layers.append(nn.ReLU(inplace=draw(st.booleans())))
        if draw(st.booleans()):
            layers.append(getattr(nn, f"MaxPool{dims}d")(3, 1, 1))
    return nn.Sequential(*layers), (3, 4, *{1: [701], 2: [27, 25], 3: [9, 9, 9]}[dims])


def apply_case(model, case):
    wanted, _ = dryfit.separate_grad_arguments(model, case)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in wanted)
    return list(wanted.values())


def step(model, x, case, guard, *, autocast=False, reentrant=None, twice=False):
    """The output, the gradients and the state afterwards. Backward runs outside the guard."""
    model, x = copy.deepcopy(model), x.clone()
    leaves = apply_case(model, case)
    if dryfit.parse_case(case).grad_input or reentrant or not leaves:
        leaves.append(x.requires_grad_())
    with guard, torch.autocast("cpu", enabled=autocast):
        output = model(x) if reentrant is None else checkpoint(model, x, use_reentrant=reentrant)
    loss = output.square().sum()
    if twice:
        loss = sum(gradient.square().sum() for gradient in torch.autograd.grad(loss, leaves, create_graph=True))
    loss.backward()
    return output, [leaf.grad for leaf in leaves], model.state_dict()


def assert_same_step(*args, **kwargs):
    stock = step(*args, contextlib.nullcontext(), **kwargs)
    torch.testing.assert_close(step(*args, dryfit.lean(), **kwargs), stock, rtol=0, atol=0, equal_nan=True)


@settings(max_examples=100)
@given(
    networks(),
    st.sampled_from(CASES),
    st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.float16, "autocast"]),
    st.booleans(),
    st.sampled_from([None, None, None, False, True]),
)
def test_outputs_gradients_and_state_are_stocks_to_the_bit(network, case, dtype, channels_last, reentrant):
    model, shape = network
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    if dtype != "autocast":
        model, x = model.to(dtype), x.to(dtype)
    if channels_last and x.dim() == 4:
        model, x = model.to(memory_format=torch.channels_last), x.to(memory_format=torch.channels_last)
    assert_same_step(model, x, case, autocast=dtype == "autocast", reentrant=reentrant)


@given(networks(), st.sampled_from(CASES))
def test_double_backward_is_stocks(network, case):
    model, shape = network
    assert_same_step(model, torch.randn(shape, generator=torch.Generator().manual_seed(0)), case, twice=True)


def test_infinities_and_nan_pass_as_in_stock():
    x = torch.randn(2, 4, 32, 32)
    x.view(-1)[:5] = torch.tensor([torch.inf, -torch.inf, torch.nan, 0.0, -0.0])
    model = nn.Sequential(nn.ReLU(), nn.MaxPool2d(1), nn.Conv2d(4, 4, 1), nn.Hardtanh())
    assert_same_step(model, x, "input")


def test_a_retained_graph_gives_the_same_gradient_again():
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(inplace=True), nn.Linear(64, 64), nn.Linear(64, 64))
    x = torch.randn(8, 16, 64, requires_grad=True)  # The ReLU then works in place on a view.
    (expected,) = torch.autograd.grad(model.requires_grad_(False)(x).sum(), x)
    with dryfit.lean():
        loss = model(x).sum()
    for _ in range(2):
        assert torch.equal(torch.autograd.grad(loss, x, retain_graph=True)[0], expected)
    assert dryfit.estimate(model, x, lean=True).memory.saved_for_backward_bytes == x.numel() // 8


def test_changing_a_relus_output_is_still_an_error():
    with dryfit.lean():
        output = torch.randn(9000, requires_grad=True).relu().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_function_transforms_work_inside():
    gradient = torch.func.vmap(torch.func.grad(lambda x: x.relu().sum()))
    x = torch.randn(3, 5)
    with dryfit.lean():
        assert torch.equal(gradient(x), (x > 0).float())


@given(networks(), st.sampled_from(["all", "input", "surgical-first"]), st.booleans())
def test_no_predicted_figure_is_above_stocks(network, case, norm_eval):
    model, shape = network
    stock, lean = (
        dryfit.estimate(model, torch.empty(shape), case=case, norm_eval=norm_eval, lean=lean, steps=1).memory
        for lean in (False, True)
    )
    assert lean.saved_for_backward_bytes <= stock.saved_for_backward_bytes
    assert lean.forward_peak_bytes <= stock.forward_peak_bytes
    assert lean.peak_allocated_bytes <= stock.peak_allocated_bytes


# Forward peaks in GiB from memsave_torch (Bhatia and Dangel), for: all, input, input with norms in eval, norm.
@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("resnet101", [8.56, 5.24, 1.42, 5.24]),
        ("resnext101_64x4d", [16.75, 9.87, None, 9.87]),
        ("efficientnet_v2_l", [None, 18.64, 10.45, 18.64]),  # In `all` there is nothing to drop; docs/evidence.md.
    ],
)
def test_predicted_peaks_are_below_the_published_ones(name, published):
    pytest.importorskip("torchvision")
    for gib, (case, norm_eval) in zip(
        published, [("all", False), ("input", False), ("input", True), ("norm", False)], strict=True
    ):
        if gib:
            options = {"batch": 64, "input": "3x224x224", "optimizer": "none", "steps": 1, "lean": True}
            result = dryfit.estimate(f"torchvision:{name}", case=case, norm_eval=norm_eval, **options)
            assert result.memory.forward_peak_bytes <= gib * 2**30
