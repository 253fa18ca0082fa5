import copy
import json
import statistics

import numpy
import pytest
import torch

import dryfit
from dryfit import _C
from dryfit import operators as ops


def test_pytree_nbytes_counts_tensor_leaves():
    tree = {"a": [torch.ones(3), (torch.ones(2, 2).double(), None, 5)], 7: numpy.ones(4, "int8"), "c": "text"}
    assert dryfit.pytree_nbytes(tree) == 12 + 32 + 4
    assert dryfit.pytree_nbytes(ops.dense(torch.empty(200_000, 200_000, device="meta"))) == 160 * 10**9


def test_pytree_nbytes_sees_into_modules_iterators_and_sparse_tensors():
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    weights, buffers = 4 * (6 + 2 + 2 + 2), 4 * (2 + 2) + 8
    assert dryfit.pytree_nbytes(model.parameters()) == weights
    assert dryfit.pytree_nbytes(model) == dryfit.pytree_nbytes(model.state_dict().values()) == weights + buffers
    assert dryfit.pytree_nbytes({torch.zeros(1): torch.ones(1), torch.zeros(1): torch.ones(2)}) == 12
    eye = torch.eye(100)
    assert [dryfit.pytree_nbytes(each) for each in (eye.to_sparse(), eye.to_sparse_csr())] == [2000, 400 + 800 + 808]


def test_what_is_not_understood_is_neither_equal_nor_nothing():
    class Box:
        def __repr__(self):
            return "a box"

    for ask in (lambda: dryfit.pytree_nbytes([Box()]), lambda: dryfit.assert_pytree_allclose(Box(), Box())):
        with pytest.raises(dryfit.UsageError, match="Cannot look inside a Box"):
            ask()
    matrix, layer = torch.tensor([[1.0, 2], [3, 4]]), torch.nn.Linear(2, 2)
    for one, other in [
        (layer, torch.nn.Linear(2, 2)),
        (torch.nn.ReLU(), torch.nn.Tanh()),
        (ops.dense(matrix), ops.dense(matrix).T),
        (matrix.to_sparse(), matrix.triu().to_sparse_csr()),
        (matrix.triu().to_sparse(), matrix),
        (None, "None"),
    ]:
        dryfit.assert_pytree_allclose(one, one)
        with pytest.raises(AssertionError, match="The trees differ"):
            dryfit.assert_pytree_allclose(one, other)
    dryfit.assert_pytree_allclose([layer, matrix.to_sparse()], [copy.deepcopy(layer), matrix])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"w": [1.0, torch.tensor([1, 2.001])]}, r"\['w'\]\[1\]: 1 of 2 elements"),
        ({"w": [1.0, torch.tensor([1, float("nan")])]}, r"\['w'\]\[1\]"),
        ({"w": [1.0, torch.ones(3)]}, "shapes are 2 and 3"),
        ({"w": (1.0, torch.ones(2))}, "a list against a tuple"),
        ({"v": [1.0, torch.ones(2)]}, "key 'w' against 'v'"),
        ({"w": [1.0]}, "2 entries against 1"),
    ],
)
def test_a_difference_names_its_path(other, message):
    tree = {"w": [1.0, torch.tensor([1.0, 2.0])]}
    dryfit.assert_pytree_allclose(tree, {"w": [1 + 1e-13, torch.tensor([1.0, 2.0]).double()]})
    with pytest.raises(AssertionError, match=message):
        dryfit.assert_pytree_allclose(tree, other)


def test_custom_timeit_drops_the_first_calls():
    durations, spent = iter([50, 1, 2, 6]), []
    mean, deviation = dryfit.custom_timeit(lambda: spent.append(next(durations)), 4, 1, clock=lambda: sum(spent))
    assert (len(spent), mean, deviation) == (4, 3, pytest.approx(statistics.pstdev([1, 2, 6])))
    with pytest.raises(dryfit.UsageError, match="leaves no sample"):
        dryfit.custom_timeit(lambda: None, 3, 3)


def test_memory_of_a_method_of_your_own():
    memory = dryfit.analyze_memory(ops.diagonal(torch.ones(5000)), lambda operator, x: operator.mv(operator.mv(x)))
    assert (memory.argument, memory.output, memory.temp, memory.peak) == (40_000, 20_000, 20_000, 80_000)


class Ridge(dryfit.Parametrisation):
    def theta_base(self):
        return {"root": torch.linspace(1, 2, 2000, dtype=torch.float64), "unused": torch.ones(3)}

    def reconstruct_operator(self, theta):
        return ops.diagonal(theta["root"] ** 2 + torch.ones(2000, dtype=torch.float64))


def test_a_parametrisation_is_differentiated_in_theta():
    function = dryfit.make_memory_parametrised_grad(Ridge(), "inv")
    theta = Ridge().theta_base()
    root = theta["root"]
    wanted = ((1 / (root**2 + 1)).sum(), {"root": -2 * root / (root**2 + 1) ** 2, "unused": torch.zeros(3)})
    dryfit.assert_pytree_allclose(function(theta), wanted)
    assert function.memory.value.output == 8
    assert function.memory.value_and_grad.output == 8 + dryfit.pytree_nbytes(theta)
    assert [timing.count for timing in dryfit.analyze_grad_timing(Ridge(), "inv", n_samples=3)] == [2, 2]


def test_an_analysis_can_choose_its_vector():
    class Ramp(dryfit.OperatorAnalysis):
        def make_vector(self, operator):
            return super().make_vector(operator).cumsum(0)

    seen = []
    Ramp().analyze_timing(ops.diagonal(torch.ones(3)), lambda _, x: seen.append(x.tolist()) or x, 2)
    assert seen == [[1, 2, 3]] * 2


def test_a_captured_tensor_gets_advice():
    weights = torch.ones(4)
    with pytest.raises(dryfit.UsageError, match="pass captured tensors"):
        dryfit.analyze_memory(ops.function(lambda _, x: weights * x, 4, 4), "mv")


def real_peak_bytes(work):
    with torch.profiler.profile(profile_memory=True) as profiler:
        work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return numpy.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).max()


def test_an_iterative_solve_takes_the_predicted_memory_however_long_it_runs():
    size, products = 20_000, []

    def apply(parameters, x):
        products[-1] += 1
        return parameters[0] * x

    peaks = []
    for spread in (2, 100):
        products.append(0)
        diagonal = torch.linspace(1, spread, size, dtype=torch.float64, requires_grad=True)
        operator = ops.function(apply, size, size, [diagonal], ops.Structure.positive_definite)
        b = torch.ones(size, dtype=torch.float64)
        peaks.append(real_peak_bytes(lambda operator=operator, b=b: operator.inv(b).sum().backward()))
    assert products[1] > 5 * products[0] and peaks[0] == peaks[1]
    memory = dryfit.analyze_grad_memory(operator, "inv").value_and_grad
    assert memory.peak - memory.argument == pytest.approx(peaks[0], rel=0.01)


def test_the_160_gb_operator_is_sized(cli):
    result = cli("operator", "dense", "--size", 200_000, "--method", "mv", "--no-timing", "--json").json
    assert result["memory_bytes"]["argument"] == result["memory_bytes"]["peak"] - 800_000 == 160 * 10**9 + 800_000
    assert result["gradient"]["memory_bytes"]["output"] == 160 * 10**9 + 4
    assert result["seconds"] is None and not result["fits"]


def test_an_operator_too_large_for_this_machine_is_not_timed(cli):
    outcome = cli("operator", "dense", "--size", 10**7)
    assert outcome.status == 0 and "is not timed" in outcome.out


def test_tridiagonal_memory_is_linear(cli):
    words = ["--size", "100000", "1,000,000", "--method", "inv", "--no-timing", "--json"]
    small, large = cli("operator", "tridiagonal", *words).json["rows"]
    for side in (lambda row: row, lambda row: row["gradient"]):
        assert side(large)["memory_bytes"]["peak"] / side(small)["memory_bytes"]["peak"] == pytest.approx(10, rel=1e-3)


@pytest.mark.parametrize("kind", _C.operator_kinds())
def test_every_kind_is_sized_and_timed(cli, kind):
    result = cli("operator", kind, "--size", "1,48", "--method", "inv", "--samples", 2, "--json").json
    assert [row["size"] for row in result["rows"]] == [1, 48]
    assert result["memory_bytes"]["output"] == 48 * 4
    assert result["seconds"]["count"] == result["gradient"]["seconds"]["count"] == 2


def test_an_operator_from_a_file(cli, tmp_path):
    file = tmp_path / "mine.py"
    file.write_text(
        "import torch, dryfit\n"
        "def ramp(size): return dryfit.operators.diagonal(torch.arange(size) + 0.0)\n"
        "def nothing(size): pass\n"
    )
    result = cli("operator", f"{file}:ramp", "--size", 100, "--dtype", "float64", "--samples", 1, "--json").json
    assert result["memory_bytes"]["argument"] == 1600
    singular = cli("operator", f"{file}:ramp", "--size", 100, "--method", "inv")
    assert singular.status == 1 and "singular" in singular.err and singular.err.count("\n") == 1
    assert "must return a LinearOperator" in cli("operator", f"{file}:nothing", "--size", 3).err


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("dence --size 3", 2, "Did you mean dense"),
        ("dense", 2, "--size"),
        ("dense --size 0", 2, "at least 1"),
        ("dense --size 16,384", 2, "--size 16384, or --size 16 384"),
        ("dense --size 3 --method det", 2, "mv and inv"),
        ("dense --size 3 --dtype int8", 2, "Unknown dtype"),
        ("dense --size 3 --dtype bf16 --method inv", 2, "float32 or float64"),
        ("dense --size 4000000000", 1, "overflow"),
        ("function --size 500 --method inv --max-iterations 1", 1, "did not converge"),
    ],
)
def test_bad_requests_get_one_line(cli, words, status, message):
    outcome = cli("operator", *words.split())
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (status, "", 1) and message in outcome.err


def test_a_saved_report_loads_again(tmp_path):
    report, file = dryfit.analyze_operator("diagonal", [10, 100], samples=2), tmp_path / "report.json"
    report.save(file)
    assert str(dryfit.OperatorReport.load(file)) == str(report) and "n^1.0" in str(report)
    for change, message in [({"version": 2}, "newer"), ({"format": 1}, "not saved by"), ({"rows": []}, "damaged")]:
        file.write_text(json.dumps(report.to_dict() | change))
        with pytest.raises(dryfit.Error, match=message):
            dryfit.OperatorReport.load(file)
