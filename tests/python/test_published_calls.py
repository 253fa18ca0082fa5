"""The calls of memsave_torch, neural-interactive-proofs and jax_sn, written as their users write them."""

import gzip
import itertools
import json
import runpy
from argparse import Namespace

import pytest
import torch
from conftest import ROOT
from torch import nn

import dryfit
from dryfit import (
    Measurement,
    MemoryMeasurement,
    OperatorAnalysis,
    RuntimeMeasurement,
    analyze_grad_memory,
    analyze_grad_timing,
    estimate_mem_savings,
    estimate_speedup,
    make_memory_parametrised_grad,
    parse_case,
    separate_grad_arguments,
    separate_surgical,
    skip_case_check,
)
from dryfit import operators as ops

MiB = 2**20
loss_fn = nn.CrossEntropyLoss
x, y, dev = torch.ones(4, 3, 8, 8), torch.tensor([0, 1, 2, 3]), torch.device("cpu")


def model_fn():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 5))


def shapes(tensors):
    return [tuple(tensor.shape) for tensor in tensors]


@pytest.mark.parametrize(
    ("estimate", "table", "numbers"),
    [
        (estimate_speedup, "speedup.csv", "time-conv.txt"),
        (estimate_mem_savings, "memory_savings.csv", "memory-conv.txt"),
    ],
)
def test_an_estimate_is_returned_or_saved(estimate, table, numbers, tmp_path):
    case = ["no_grad_conv_weights", "grad_input"]
    result = estimate(model_fn, loss_fn, x, y, None, "conv", dev, case, str(tmp_path), return_val=True)
    assert result > 0 and result.weights == "conv" and "The case" in str(result) and not list(tmp_path.iterdir())
    for _ in range(2):
        assert estimate(model_fn, loss_fn, x, y, None, "conv", dev, case, str(tmp_path)) is None
    saved = [float(line) for line in (tmp_path / "raw" / numbers).read_text().splitlines()]
    assert len(saved) == 2 and (tmp_path / table).exists()
    if estimate is estimate_mem_savings:
        assert result == saved[0] == MemoryMeasurement(model_fn, loss_fn, x, y, dev).after_forward(**parse_case(case))


def test_parse_case_is_a_mapping():
    flags = parse_case(["no_grad_conv_weights", "grad_input"])
    assert (flags["grad_conv_weights"], flags["grad_input"], flags["grad_norm_bias"]) == (False, True, True)
    assert {**parse_case(None)}["grad_embed_weights"] is False
    for case in (None, "conv", "input", "all", "surgical-last", ["surgical_first"]):
        assert parse_case(**parse_case(case)) == parse_case(dict(parse_case(case))) == parse_case(case)


NO_WEIGHTS = [f"no_grad_{kind}_{part}" for kind in ("linear", "conv", "norm") for part in ("weights", "bias")]


@pytest.mark.parametrize(
    ("model", "case", "skipped"),
    [
        ("vgg16", ["grad_norm_weights"], True),
        ("vgg16", None, False),
        ("memsave_resnet18", ["grad_norm_weights", "grad_norm_bias"], False),
        ("deepmodel", ["grad_norm_bias"], True),
        ("builtin:transformer", [*NO_WEIGHTS, "no_grad_embed_weights"], True),
        ("builtin:transformer", [*NO_WEIGHTS, "no_grad_embed_weights", "grad_input"], False),
        (nn.Embedding(4, 4), ["no_grad_embed_weights"], True),
        (model_fn, ["grad_norm_bias"], False),
    ],
)
def test_skip_case_check(model, case, skipped):
    assert skip_case_check(Namespace(model=model, case=case)) is skipped


class Detector(nn.Linear):
    def forward(self, images, targets):
        boxes = super().forward(images.flatten(1))
        return {"boxes": (boxes - torch.cat([target["boxes"] for target in targets])).sum(), "size": boxes.sum()}


class AddLosses(nn.Module):
    def forward(self, losses):
        return sum(losses.values())


def test_a_detectors_loss_takes_the_losses_alone():
    targets = [{"boxes": torch.ones(1, 4), "labels": torch.tensor([1])}] * 4
    arguments = (lambda: Detector(192, 4), AddLosses, x, torch.Tensor([]), dev)
    assert RuntimeMeasurement(*arguments, targets=targets).forward_backward() > 0
    model, loss, images, _, moved, leafs, _ = Measurement(*arguments, targets).set_up()
    loss(model(images, moved)).backward()
    assert leafs[1].grad.tolist() == [8] * 4


def test_set_up_hands_over_what_it_built():
    measurement = Measurement(model_fn=model_fn, loss_fn=loss_fn, x=x, y=y, dev=dev)
    model, loss, inputs, labels, targets, leafs, no_leafs = measurement.set_up(
        synchronize=True, grad_conv_weights=False, grad_input=True
    )
    loss(model(inputs), labels).backward()
    assert shapes(leafs) == [(4, 3, 8, 8), (4,), (4,), (4,), (5, 144), (5,)] and leafs[0] is inputs
    assert shapes(no_leafs) == [(4,), (4, 3, 3, 3)] and targets is None and isinstance(loss, loss_fn)
    assert all(leaf.grad is not None for leaf in leafs) and all(leaf.grad is None for leaf in no_leafs)
    assert not x.requires_grad and measurement.dev == dev and measurement.set_up(False)[0] is not model


def test_what_a_subclass_sets_up_is_measured():
    class Doubled(MemoryMeasurement):
        def set_up(self, **flags):
            model, loss, inputs, labels, *rest = super().set_up(**flags)
            return model, loss, inputs.repeat(2, 1, 1, 1), labels.repeat(2), *rest

    flags = parse_case(["no_grad_linear_weights"])
    twice = MemoryMeasurement(model_fn, loss_fn, x.repeat(2, 1, 1, 1), y.repeat(2), dev).after_forward(**flags)
    assert Doubled(model_fn, loss_fn, x, y, dev).after_forward(**flags).to_dict() == twice.to_dict()


def test_measurements_behave_as_floats():
    clock = itertools.count(0, 0.25).__next__
    seconds = RuntimeMeasurement(model_fn, loss_fn, x, y, dev, clock=clock).forward_backward(**parse_case(None))
    assert (seconds * 4, 1 / seconds, seconds / seconds, sum([seconds, seconds]), f"{seconds:.1e}") == (
        1,
        4,
        1,
        0.5,
        "2.5e-01",
    )
    assert min(seconds, 1) == pytest.approx(0.25) and round(seconds, 1) == 0.2 and float(f"{seconds}") == 0.25
    memory = MemoryMeasurement(model_fn, loss_fn, x, y, dev).after_forward(grad_input=True)
    assert memory / 1024 == memory.forward_peak_bytes / 1024 and int(memory) == float(memory) == memory


def test_separate_grad_arguments_gives_lists():
    leafs, no_leafs = separate_grad_arguments(model_fn(), True, False, False, True, True, False, False)
    assert (shapes(leafs), shapes(no_leafs)) == ([(4,), (4,), (5, 144)], [(4, 3, 3, 3), (4,), (5,)])
    with pytest.raises(NotImplementedError, match="weight belongs to no"):
        separate_grad_arguments(nn.PReLU(), True, True, True, True, True, True, False)
    with pytest.raises(dryfit.UsageError, match="all of grad_linear_weights"):
        separate_grad_arguments(model_fn(), True, True)


def test_separate_surgical_gives_lists():
    assert shapes(separate_surgical(model_fn(), True, False)[0]) == [(4, 3, 3, 3), (4,)]
    assert shapes(separate_surgical(model_fn(), surgical_first=False, surgical_last=True)[0]) == [(5, 144), (5,)]
    for both in (True, False):
        with pytest.raises(ValueError, match="Exactly one"):
            separate_surgical(model_fn(), both, both)


class Products(dryfit.TrainingTimeable):
    def run(self, profiler):
        for _ in range(self.num_steps):
            torch.ones(4, 4).mm(torch.ones(4, 4))
            profiler.step()


def products_in(profile):
    return next(row for row in profile.key_averages() if row.key == "aten::mm").count


@pytest.mark.parametrize("hook", ["_get_profiler_args", "get_profiler_args"])
def test_either_hook_changes_the_settings(hook):
    def override(self, log_dir, record_shapes, profile_memory, with_stack):
        args = getattr(Products, hook)(self, log_dir, record_shapes, profile_memory, with_stack)
        args.profile_memory = False
        return args

    profile = type("Changed", (Products,), {hook: override})().time()
    assert profile.peak_bytes is None and profile.recorded_steps == [3, 4, 5, 7, 8, 9]


def test_the_hook_takes_torchs_keywords(tmp_path):
    class Scheduled(Products):
        def _get_profiler_args(self, log_dir, record_shapes, profile_memory, with_stack):
            args = super()._get_profiler_args(
                log_dir=log_dir, record_shapes=record_shapes, profile_memory=profile_memory, with_stack=with_stack
            )
            args.update(schedule=torch.profiler.schedule(wait=1, warmup=1, active=2), **self.more)
            return args

    timeable = Scheduled()
    timeable.more = {"on_trace_ready": torch.profiler.tensorboard_trace_handler(str(tmp_path), use_gzip=True)}
    profile = timeable.time()
    assert profile.recorded_steps == [2, 3, 6, 7] and products_in(profile) == 4 and "recorded 2-3, 6-7" in str(profile)
    traces = [json.loads(gzip.decompress(file.read_bytes()))["traceEvents"] for file in tmp_path.iterdir()]
    assert [sum(event.get("name") == "aten::mm" for event in trace) for trace in traces] == [2, 2]
    timeable.more = {"execution_trace_observer": None}
    with pytest.raises(dryfit.UsageError, match="cannot honour 'execution_trace_observer'"):
        timeable.time()


def test_a_profile_has_torchs_views(tmp_path):
    profile = Products().time(log_dir=str(tmp_path), record_shapes=True, profile_memory=True, with_stack=False)
    assert products_in(profile) == 6 and "aten::mm" in profile.key_averages().table(sort_by="self_cpu_time_total")
    assert [event.input_shapes for event in profile.events() if event.name == "aten::mm"] == [[[4, 4], [4, 4]]] * 6
    ours = next(row for row in profile.operations if row.name == "aten::mm")
    theirs = next(row for row in profile.key_averages(group_by_input_shape=True) if row.key == "aten::mm")
    assert theirs.self_cpu_time_total == pytest.approx(ours.self_seconds * 1e6, abs=0.1)
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event.get("name") == "aten::mm" for event in events) == 6
    profile.save(tmp_path / "saved.json")
    with pytest.raises(dryfit.UsageError, match="totals, not events"):
        dryfit.load(tmp_path / "saved.json").key_averages()


N = 1024
DIAGONAL = ops.diagonal(torch.full((N,), 2.0))


def test_the_analysis_is_callable_on_the_class():
    memory = OperatorAnalysis.analyze_memory(DIAGONAL, "mv")
    assert dict(memory) == {"peak": 12 * N / MiB, "argument": 8 * N / MiB, "output": 4 * N / MiB, "temp": 0}
    assert OperatorAnalysis.analyze_memory(OperatorAnalysis("t4"), DIAGONAL).peak == memory.peak == 12 * N
    seconds = OperatorAnalysis.analyze_timing(DIAGONAL, "inv", 5, 2)
    assert seconds.count == 3 and seconds * 2 == 2 * seconds.mean


class OfTheta:
    theta_base = torch.ones(N)

    @staticmethod
    def reconstruct_operator(theta):
        return ops.diagonal(theta)


class OfOperatorAndTheta(dryfit.OperatorThetaParametrised):
    @staticmethod
    def theta_base(operator):
        return operator.parameters[0]

    @staticmethod
    def reconstruct_operator(operator, theta):
        return ops.with_parameters(operator, [theta, *operator.parameters[1:]])


@pytest.mark.parametrize("cls", [OfTheta, OfTheta(), OfOperatorAndTheta])
def test_the_gradients_analysis_takes_a_class_and_an_operator(cls):
    value, gradient = analyze_grad_memory(cls, DIAGONAL, "mv")
    assert (value["output"], gradient["output"]) == (4 / MiB, (4 + 4 * N) / MiB)
    assert value["argument"] == gradient["argument"] == 8 * N / MiB
    bound = make_memory_parametrised_grad(lambda operator, vector: operator.mv(vector))
    assert [dict(each) for each in bound(DIAGONAL, cls)] == [dict(value), dict(gradient)]
    assert [seconds.count for seconds in analyze_grad_timing(cls, DIAGONAL, "inv", 4, 1)] == [3, 3]


def test_only_theta_is_differentiated():
    bands = ops.tridiagonal(torch.full((N,), 4.0), torch.ones(N - 1), torch.ones(N - 1))
    gradient = OfOperatorAndTheta.analyze_grad_memory(bands, "mv")[1]
    assert (gradient.argument, gradient.output) == (4 * (4 * N - 2), 4 + 4 * N)


def test_a_subclass_keeps_its_attributes_on_the_virtual_gpu():
    class Shifted(ops.LinearOperator):
        def __init__(self, weights, shift):
            super().__init__(len(weights), len(weights), [weights, shift])
            self.weights, self.shift = weights, shift

        def apply(self, parameters, vector):
            return (parameters[0] + parameters[1]) * vector

    class ByWeights(dryfit.OperatorThetaParametrised):
        theta_base = staticmethod(lambda operator: operator.weights)
        reconstruct_operator = staticmethod(lambda operator, theta: Shifted(theta, operator.shift))

    assert ByWeights.analyze_grad_memory(Shifted(torch.ones(N), torch.ones(N)), "mv")[1].output == 4 + 4 * N


def test_every_result_prints_and_has_a_dict():
    estimate = dryfit.estimate("builtin:small-cnn")
    results = [
        estimate,
        dryfit.compare(estimate, dryfit.estimate("builtin:small-cnn", batch=2)),
        dryfit.estimate_cases("builtin:small-cnn", cases="all"),
        dryfit.fit("builtin:small-cnn", batch=2),
        dryfit.measure(model_fn(), x, repeats=2, what_if=True),
        dryfit.analyze_operator("diagonal", 8, samples=1),
        Products().time(),
        parse_case("conv"),
        dryfit.analyze_grad_memory(DIAGONAL),
        make_memory_parametrised_grad(DIAGONAL),
    ]
    seen = set()
    while results:
        result = results.pop()
        if isinstance(result, list):
            results += result
        elif type(result).__module__.startswith("dryfit") and type(result) not in seen:
            seen.add(type(result))
            assert " at 0x" not in str(result) + repr(result) and json.dumps(result.to_dict())
            results += [getattr(result, name) for name, kind in vars(type(result)).items() if type(kind) is property]
    assert len(seen) > 30
    memory = MemoryMeasurement(lambda: nn.Linear(512, 512, bias=False), None, torch.ones(512)).after_forward()
    assert str(memory).startswith("MeasuredMemory(forward_peak_bytes=1.00 MiB, ")


def test_a_bare_model_is_estimated_from_the_shape_of_its_input():
    result = dryfit.estimate(lambda: nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2)), input="1x28x28")
    assert result.model.activation_elements == 2 * 8 * 26 * 26 + 8 * 13 * 13


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("gradient_cases.py", "of the forward peak"),
        ("scheduled_profile.py", "aten::addmm"),
        ("operator_gradient.py", "with gradient"),
    ],
)
def test_the_examples_run(name, printed, capsys):
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    assert printed in capsys.readouterr().out
