"""Values on demand, against the CPU; and which assumed values put the verdict in doubt."""

import gc
import re
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dryfit


def data(*sizes):
    return torch.rand(*sizes, generator=torch.Generator().manual_seed(0))


def unknown(*sizes):
    return torch.randn(*sizes, device="cuda")


def regulate_length(device):
    durations = (data(32, 150) * 16).to(device).long()
    return [torch.empty(150, 8, device=device).repeat_interleave(row, 0).shape[0] for row in durations]


def pad_to_box_count(device):
    targets = torch.cat([(data(2000, 1) * 4).floor(), data(2000, 5)], 1).to(device)
    counts = targets[:, 0].unique(return_counts=True)[1]
    return torch.zeros(4, counts.max(), 5, device=device).shape


def route(device):
    chosen = (data(8192, 8) * 128).long().to(device)
    members = F.one_hot(chosen, 128).permute(2, 1, 0)
    return [len(torch.where(members[expert])[0]) for expert in members.sum((1, 2)).gt(0).nonzero()[:3, 0]]


def fill_in_a_loop(device):
    padded = torch.zeros(3000, 600, device=device)
    for row in range(3000):
        padded[row, : row % 600] = 1
    return padded.count_nonzero().item()


def change_inputs_afterwards(device):
    array, small = np.ones(5000, np.float32), torch.ones(1, device=device)
    moved = torch.from_numpy(array).to(device, copy=True)
    doubled = moved * 2 + small
    array[:] = 7
    small += 10
    moved[:100] = 0
    moved.add_(moved)
    return doubled.sum().item(), moved.sum().item(), small.item()


def write_two_views_at_once(device):
    flat = torch.ones(4000, device=device)
    torch._foreach_mul_([flat[:1000], flat[2000:]], [3, 5])
    return flat.sum().item()


PROGRAMS = [
    regulate_length,
    pad_to_box_count,
    route,
    fill_in_a_loop,
    change_inputs_afterwards,
    write_two_views_at_once,
    lambda device: F.one_hot((data(80, 80) * 21).to(device).long()).shape,
    lambda device: bool((torch.ones(8, 2048, device=device) == 1).all()),
    lambda device: data(64, 3, 32, 32).to(device, torch.bfloat16).mT.gt(0.9).nonzero().shape,
    lambda device: torch.arange(5_000_000, device=device).remainder(7).eq(0).sum().item(),
    lambda device: (data(100, 100).to(device) * 2).cpu().tolist(),
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_what_follows_from_real_data_equals_the_cpus(program):
    expected = program("cpu")
    with dryfit.virtual_gpu() as gpu:
        assert program("cuda") == expected
    assert not [each for each in gpu.estimate().assumptions if "real data" in each]


def test_a_recipe_holds_no_memory_and_no_tensor():
    with dryfit.virtual_gpu():
        host = data(1000, 1000)
        total, source = (host.cuda() * 2).sum(), weakref.ref(host)
        expected = (host * 2).sum().item()
        del host
        gc.collect()
        assert (torch.cuda.memory_allocated(), source()) == (512, None)
        assert total.item() == pytest.approx(expected)


@pytest.mark.parametrize("trainable", [True, False])
def test_weights_are_not_kept(trainable):
    layer = nn.Linear(100, 100).requires_grad_(trainable)
    with dryfit.virtual_gpu():
        assert layer.cuda().weight.detach().sum().item() == 1


def test_a_read_over_the_budget_gets_a_stand_in():
    with dryfit.virtual_gpu() as gpu:
        square = torch.ones(4096, 4096, device="cuda")
        assert (square @ square).sum().item() == 1
    assert any("taken as 1" in each for each in gpu.estimate().assumptions)


def test_offloading_does_not_fill_the_hosts_memory():
    with dryfit.virtual_gpu() as gpu:
        assert torch.zeros(1 << 17, device="cuda").cpu().sum() == 0
        torch.zeros(1 << 28, device="cuda").cpu()
    assert sum("stand-in values" in each for each in gpu.estimate().assumptions) == 1


def test_a_kernel_loses_only_the_values_that_it_writes():
    with dryfit.virtual_gpu():
        read, written = torch.full((5000,), 2.0, device="cuda"), torch.full((5000,), 2.0, device="cuda")
        earlier = written + 1
        dryfit.record_kernel("mine", [read], [written])
        assert [each.sum().item() for each in (read, written, earlier)] == [10_000, 1, 15_000]


def test_opt_builds_no_mask_without_padding():
    transformers = pytest.importorskip("transformers")
    config = transformers.OPTConfig(hidden_size=64, ffn_dim=64, num_hidden_layers=1, num_attention_heads=1)
    with dryfit.virtual_gpu() as gpu, torch.device("cuda"):
        transformers.OPTModel(config).half()(torch.full((4, 2048), 9))
    assert "_scaled_dot_product_flash_attention" in gpu.recording.operation_names()


@pytest.mark.parametrize(("batch", "width"), [(64, 512), (1, 4)])
def test_distributions_accept_stand_ins(batch, width, monkeypatch):
    kinds = torch.distributions
    monkeypatch.setattr(kinds.Distribution, "_validate_args", True)  # torch.compile switches it off for good.
    with dryfit.virtual_gpu():
        y = unknown(batch, width)
        for each in (
            kinds.Normal(y, y.exp()),
            kinds.Categorical(logits=y),
            kinds.OneHotCategorical(y.softmax(-1)),
            kinds.Bernoulli(y.sigmoid()),
            kinds.Beta(y.exp(), y.exp()),
            kinds.Dirichlet(y.exp()),
            kinds.Poisson(y.exp()),
            kinds.Uniform(y, y + 1),
            kinds.MultivariateNormal(y[:, :4], torch.eye(4, device="cuda")),
        ):
            assert each.log_prob(each.sample()).shape == each.batch_shape
        with pytest.raises(ValueError, match="scale"):
            kinds.Normal(y, -torch.ones_like(y))


def count_classes(x):
    return F.one_hot(x.long())


def crop(x):
    return x[: x.sum().long()]


def log_loss(x):
    return x[:9].sum().item(), x.tolist(), (x > 0).sum().item(), x.argmax().item(), bool(x.isnan().any())


def draw_a_length(x):
    return x[: torch.randint(9, (), device="cuda").item()]


def select(x):
    return x[x > 0], x.unique(), x.view(-1, 8).argmax(1).bincount()


@pytest.mark.parametrize(
    ("program", "doubts"), [(count_classes, 1), (crop, 1), (log_loss, 0), (draw_a_length, 0), (select, 0)]
)
def test_without_experiments_only_a_whole_number_without_a_bound_is_a_warning(program, doubts):
    with dryfit.virtual_gpu() as gpu:
        program(unknown(8000))
    assert ["test_values.py:" in each for each in gpu.estimate().warnings] == [True] * doubts


@pytest.mark.parametrize(("width", "verdict"), [(1 << 16, "fits"), (1 << 20, "unsure")])
def test_even_routing_is_a_doubt_only_if_its_worst_case_might_not_fit(width, verdict):
    with dryfit.virtual_gpu("t4") as gpu:
        (tokens,) = torch.where(unknown(8000, 8).topk(1).indices[:, 0] == 0)
        assert unknown(8000, 1)[tokens].expand(-1, width).contiguous().shape == (1000, width)
    assert gpu.estimate().verdict == verdict


@pytest.mark.parametrize("rows", [16, 20_000])
@pytest.mark.parametrize(
    "move",
    [
        lambda x: x,
        lambda x: torch.cat([x, x.flip(0), torch.zeros_like(x)]),
        lambda x: x.view(4, -1).t().flatten()[torch.arange(len(x) - 1)],
        lambda x: x.int().clone().cpu().cuda(),
        lambda x: torch.where(unknown(len(x)) > 0, x, 2),
        lambda x: x.repeat(4).cpu(),
    ],
)
def test_there_are_no_more_classes_than_choices(rows, move):
    with dryfit.virtual_gpu():
        logits = unknown(rows, 3)
        for classes in (logits.argmax(1), logits.max(1).indices, logits.softmax(1).multinomial(1)[:, 0]):
            found = move(classes).unique().tolist()
            assert len(set(found)) == len(found) > 0
            assert set(found) <= {0, 1, 2}


def test_a_confusion_matrix_has_its_size():
    with dryfit.virtual_gpu() as gpu:
        targets = (data(9000) * 10).long().cuda()
        assert (targets * 10 + unknown(9000, 10).argmax(1)).bincount(minlength=100).shape == (100,)
    assert gpu.estimate().warnings == []


def test_made_up_values_are_possible():
    with dryfit.virtual_gpu():
        x = unknown(9000)
        assert x.view(-1, 1).max(1).indices.max().item() == 0
        assert 0 <= (x.sigmoid() / 4).max().item() <= 0.25
        assert 5 <= x.clamp(5, 7).mean().item() <= 7
        assert (x.isinf().sum().item(), x.isfinite().sum().item()) == (0, 9000)
        assert 0 not in x[:50].topk(30).indices.tolist() + x[:50].argsort()[:5].tolist()


def test_a_peak_that_rests_on_a_mask_is_given_without_it_too(tmp_path):
    with dryfit.virtual_gpu() as gpu:
        table = unknown(4096, 4096)
        table[table[:, 0] > 0].neg()
    gpu.recording.save(tmp_path / "saved.json")
    estimate = dryfit.load(tmp_path / "saved.json")
    assert (estimate.verdict, estimate.memory.peak_allocated_bytes >> 20) == ("fits", 192)
    assert estimate.memory.peak_without_assumed_bytes >> 20 == 64
    assert re.search(r"rests on an assumption.*test_values\.py:", estimate.assumed_peak)


def test_running_out_on_a_mask_is_said_to_rest_on_it():
    with dryfit.virtual_gpu("t4") as gpu, pytest.raises(torch.OutOfMemoryError):
        unknown(1 << 11, 1 << 20)[unknown(1 << 11) > 0]
    assert gpu.estimate().assumed_peak.startswith("Running out rests on an assumption")
