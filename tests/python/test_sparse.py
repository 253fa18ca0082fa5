"""Sparse tensors on the virtual GPU, against the CPU and arithmetic. test_oracle.py checks their peaks."""

import pytest
import torch
from torch import nn

import dryfit

pytestmark = pytest.mark.filterwarnings("ignore:.*[Ss]parse.*:UserWarning")


def matrix(device, seed=0):
    """Uncoalesced, with repeated entries, and too many values to be computed at once."""
    indices = torch.randint(90, (2, 2000), generator=torch.Generator().manual_seed(seed))
    return torch.sparse_coo_tensor(indices, torch.ones(2000), (90, 90)).to(device)


def structure(tensor):
    facts = [tensor.layout, tensor.shape, tensor.dtype]
    if tensor.layout == torch.strided:
        return facts
    return [*facts, sorted(tensor.to_sparse().coalesce().indices().t().tolist())]


CALLS = {
    "coalesce": lambda a, b, x: a.coalesce(),
    "add": lambda a, b, x: a - 2 * b,
    "add to dense": lambda a, b, x: x @ x.t() + a,
    "scale": lambda a, b, x: (a.coalesce().sqrt() / 3).t() * x[:, 0],
    "mask": lambda a, b, x: (x @ x.t()).sparse_mask(a.coalesce()),
    "mask sparse": lambda a, b, x: b.sparse_mask(a),
    "cat": lambda a, b, x: torch.cat([a, b]),
    "sum": lambda a, b, x: torch.sparse.sum(a, 1),
    "softmax": lambda a, b, x: torch.sparse.softmax(a, 1),
    "select": lambda a, b, x: a.index_select(0, torch.tensor([3, 3, 7], device=a.device)),
    "narrow": lambda a, b, x: a.narrow_copy(0, 5, 20),
    "square": lambda a, b, x: torch.sparse.mm(a, b),
    "product": lambda a, b, x: torch.sparse.addmm(x, a, x),
    "dense first": lambda a, b, x: x.t() @ a,
    "vector": lambda a, b, x: a @ x[:, 0],
    "batch": lambda a, b, x: torch.bmm(torch.stack([a, b]), torch.stack([x, x])),
    "round trip": lambda a, b, x: a.to_dense().to_sparse(),
    "dense to csr": lambda a, b, x: a.to_dense().to_sparse_csr(),
    "csr": lambda a, b, x: a.to_sparse_csr(),
    "csr from the host": lambda a, b, x: matrix("cpu").to_sparse_csr().to(x.device),
    "csc": lambda a, b, x: a.to_sparse_csr().to_sparse_csc(),
    "csr product": lambda a, b, x: torch.sparse.mm(a.to_sparse_csr(), x),
    "csc product": lambda a, b, x: a.to_sparse_csc() @ x,
    "csr second": lambda a, b, x: x.t() @ a.to_sparse_csr(),
    "csr vector": lambda a, b, x: a.to_sparse_csr() @ x[:, 0],
    "csr add": lambda a, b, x: a.to_sparse_csr() + b.to_sparse_csr(),
    "csr square": lambda a, b, x: a.to_sparse_csr() @ b.to_sparse_csr(),
    "csr sum": lambda a, b, x: a.to_sparse_csr().sum(1, keepdim=True),
    "csr to dense": lambda a, b, x: a.to_sparse_csr().to_dense().to_sparse(),
    "sampled": lambda a, b, x: torch.sparse.sampled_addmm(a.to_sparse_csr(), x, x.t()),
}


@pytest.mark.parametrize("name", CALLS)
def test_results_have_the_cpus_shapes_and_indices(name):
    def run(device):
        return structure(CALLS[name](matrix(device), matrix(device, 1), torch.ones(90, 8, device=device)))

    expected = run("cpu")
    with dryfit.virtual_gpu() as gpu:
        assert run("cuda") == expected
    assert not gpu.estimate().warnings


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_both_operands_of_a_product_get_gradients(layout):
    def run(device):
        graph = matrix(device).coalesce().to_sparse(layout=layout).requires_grad_()
        features = torch.ones(90, 8, device=device, requires_grad=True)
        torch.sparse.mm(graph, features).sum().backward()
        return structure(graph.grad), structure(features.grad)

    expected = run("cpu")
    with dryfit.virtual_gpu():
        assert run("cuda") == expected


def test_a_product_costs_two_flops_for_each_entry_and_column():
    entries = matrix("cpu").coalesce()._nnz()
    with dryfit.virtual_gpu() as gpu:
        torch.sparse.mm(matrix("cuda"), torch.ones(90, 8, device="cuda", requires_grad=True)).sum().backward()
    flops = gpu.estimate().flops
    assert (flops.forward, flops.backward) == (2 * entries * 8, 2 * entries * 8)


@pytest.mark.parametrize(("rows", "most"), [(10_000, 5000), (300, 300)])
def test_unknown_indices_take_the_upper_bound_and_say_so(rows, most):
    with dryfit.virtual_gpu() as gpu:
        table = nn.Embedding(rows, 16, sparse=True, device="cuda")
        table(torch.randn(5000, device="cuda").long()).sum().backward()
        assert table.weight.grad.coalesce()._nnz() == most
    assert any("upper bound" in each for each in gpu.estimate().assumptions)


def test_padding_has_no_gradient():
    with dryfit.virtual_gpu():
        table = nn.Embedding(100, 16, sparse=True, padding_idx=0, device="cuda")
        table(torch.tensor([0, 5, 0, 7, 5]).cuda()).sum().backward()
        assert (table.weight.grad._nnz(), table.weight.grad.coalesce()._nnz()) == (3, 2)


@pytest.mark.parametrize(
    ("name", "make"), [("adam", torch.optim.SparseAdam), ("adagrad", torch.optim.Adagrad), ("sgd", torch.optim.SGD)]
)
def test_estimate_updates_as_torch_optim_does(name, make):
    def build():
        return nn.Embedding(100_000, 64, sparse=True), torch.arange(50_000) % 40_000

    with dryfit.virtual_gpu():
        with torch.device("cuda"):
            table, ids = build()
        optimizer = make(table.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            table(ids).square().sum().backward()
            optimizer.step()
        expected = torch.cuda.max_memory_allocated()
    memory = dryfit.estimate(*build(), loss_fn=lambda output: output.square().sum(), optimizer=name).memory
    assert memory.peak_allocated_bytes == pytest.approx(expected, abs=1024)
    if name != "sgd":  # Its peak is in backward.
        assert memory.at_peak_bytes.gradients == pytest.approx(50_000 * 64 * 4, rel=0.02)


def test_what_torch_refuses_is_refused():
    with pytest.raises(dryfit.UsageError, match="sparse gradient"):
        dryfit.estimate(nn.Embedding(10, 4, sparse=True), torch.arange(3), optimizer="rmsprop")
    with dryfit.virtual_gpu():
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            torch.sparse.mm(matrix("cuda"), torch.ones(80, 8, device="cuda"))
        with pytest.raises(RuntimeError, match="same device"):
            torch.sparse.mm(matrix("cpu"), torch.ones(90, 8, device="cuda"))
        with pytest.raises(NotImplementedError, match="not implemented for 'Half'"):
            torch.sparse.mm(matrix("cuda").half(), torch.ones(90, 8, device="cuda").half())
        with pytest.raises(NotImplementedError, match="no rule for hspmm"):
            torch.hspmm(matrix("cuda"), torch.ones(90, 8, device="cuda"))
