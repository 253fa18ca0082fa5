"""Measuring real steps."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn

from dryfit import _C
from dryfit._api import ModelLike, make_request, make_workload
from dryfit._errors import UsageError
from dryfit._measuring.cases import CaseLike, case_list, case_text
from dryfit._models import torch_model
from dryfit._tensors import tensors_in


def split_options(keywords: dict[str, Any]) -> tuple[_C.Options, _C.MeasureOptions]:
    given = dict(keywords)
    cases, progress, clock = (given.pop(name, None) for name in ("cases", "progress", "clock"))
    request = make_request(given, _C.CommandName.measure, also=("progress", "clock"))
    if cases is not None:
        request.measure.cases = case_list(cases)
    if progress is not None:
        request.measure.set_progress(progress)
    if clock is not None:
        request.measure.set_clock(clock)
    return request.options, request.measure


def measure(
    models: "ModelLike | list[ModelLike]", inputs: Any = None, loss_fn: Callable[..., Any] | None = None, **options: Any
) -> _C.Study:
    """Measures forward, loss and backward for real, per gradient case.

    `models` is a model as for `estimate`, or a list of them. A module is never changed. The options are those of
    `dryfit measure`; `progress=print` shows how far it is, and `clock` replaces the monotonic clock.
    """
    parsed, how = split_options(options)
    listed = models if isinstance(models, list) else [models]
    return _C.measure([make_workload(model, inputs, loss_fn) for model in listed], parsed, how)


def maybe_synchronize(device: str | torch.device) -> None:
    """Waits for the device's queued work. The CPU has none."""
    _C.maybe_synchronize(torch.device(device))


def _on_main_output(loss: Callable[..., Any], output: Any, *y: Any) -> Any:
    """Torch's own losses take a tensor, which a segmentation model returns under "out"."""
    is_torchs = getattr(loss, "__module__", "").startswith("torch.nn.")
    return loss(output["out"] if is_torchs and isinstance(output, Mapping) and "out" in output else output, *y)


class _Criterion(nn.Module):
    """A module, so that a loss with class weights is moved to the device."""

    def __init__(self, loss: Callable[..., Any]) -> None:
        super().__init__()
        self.loss = loss

    def forward(self, output: Any, *y: Any) -> Any:
        return _on_main_output(self.loss, output, *y)


def _takes_one_argument(loss: Callable[..., Any]) -> bool:
    try:
        inspect.signature(getattr(loss, "forward", loss)).bind(None)
    except (TypeError, ValueError):
        return False
    return True


def program_of(model: nn.Module, loss: Callable[..., Any] | None, x: Any, y: Any, targets: Any) -> torch_model.Program:
    """A detector is given its targets and returns its losses, so its loss function may do without `y`."""
    args = (x,) if targets is None else (x, targets)
    if loss is None:
        return torch_model.Program(model, args)
    has_y = y is not None and (targets is None or not _takes_one_argument(loss))
    return torch_model.Program(model, args, targets=(y,) if has_y else (), loss_fn=_Criterion(loss))


def check_factories(model_fn: Any, loss_fn: Any) -> None:
    if isinstance(model_fn, nn.Module) or isinstance(loss_fn, nn.Module):
        raise UsageError("model_fn and loss_fn are factories, such as `lambda: model` and nn.CrossEntropyLoss.")


class MeasuredParts(NamedTuple):
    """What a measurement runs, on its device. `leafs` are differentiated, and `no_leafs` are not."""

    model: nn.Module
    loss_fn: Callable[..., Any]
    x: Any
    y: Any
    targets: Any
    leafs: list[torch.Tensor]
    no_leafs: list[torch.Tensor]


class _Builder:
    """Builds the model for the library, and remembers it. It is apart from the Measurement so as to make no cycle."""

    def __init__(self) -> None:
        self.make: Callable[[], torch_model.Program] | None = None
        self.built: torch_model.TorchModel | None = None

    def __call__(self, options: _C.Options, device: torch.device) -> torch_model.TorchModel:
        make, self.make, self.built = self.make, None, None
        assert make is not None
        self.built = torch_model.build(lambda _options: make(), options, device)
        return self.built


class Measurement:
    """One model on a real device.

    `model_fn()` makes the module, which is called on `x`, or on `x` and the detection `targets`. `loss_fn()` makes a
    function of the output and `y`; without one, the output's losses are added up. The options are those of `measure`.
    """

    _kind: ClassVar[type[_C.Measurement]] = _C.Measurement
    _core: Any

    def __init__(
        self,
        model_fn: Callable[[], nn.Module],
        loss_fn: Callable[[], Callable[..., Any]] | None,
        x: Any,
        y: Any = None,
        device: str | torch.device = "cpu",
        targets: Any = None,
        *,
        dev: str | torch.device | None = None,
        **options: Any,
    ) -> None:
        check_factories(model_fn, loss_fn)
        self.model_fn, self.loss_fn, self.x, self.y, self.targets = model_fn, loss_fn, x, y, targets
        self._builder = _Builder()
        parsed, self._how = split_options(options)
        self.dev = torch.device(device if dev is None else dev)
        self._core = self._kind(_C.Workload("the model", self._builder), self.dev, parsed)

    def _offer(self, make_parts: Callable[[], Any]) -> None:
        """Says what the library is to build next: a model, a loss, x, y and targets."""
        self._builder.make = lambda: program_of(*make_parts())

    def _fresh_parts(self) -> tuple[Any, ...]:
        return self.model_fn(), None if self.loss_fn is None else self.loss_fn(), self.x, self.y, self.targets

    def _prepare(self, case: CaseLike, flags: dict[str, bool]) -> str:
        """The case for the library to apply. What a subclass's `set_up` returns is measured as it is."""
        if type(self).set_up is not Measurement.set_up:
            parts = self.set_up(**flags) if case is None else self.set_up(case, **flags)
            if parts is not None:
                self._offer(lambda: parts[:5])
                return ""
        self._offer(self._fresh_parts)
        return case_text(case, flags)

    def set_up(self, case: "CaseLike | bool" = None, synchronize: bool = True, **flags: bool) -> Any:
        """Builds the model and its inputs afresh, applies the case, and returns them as MeasuredParts.

        It always synchronises. `synchronize`, which may also come first, is there for memsave_torch's users.
        """
        self._offer(self._fresh_parts)
        self._core.set_up(case_text(None if isinstance(case, bool) else case, flags))
        built = self._builder.built
        assert built is not None
        (x, *targets), _, labels = built._arrange(built.inputs())
        y = labels[0] if labels else self.y.to(self.dev) if isinstance(self.y, torch.Tensor) else self.y
        tensors = [*tensors_in([x, y]), *(parameter for _, parameter in built.parameters())]
        leafs, no_leafs = ([each for each in tensors if each.requires_grad == wanted] for wanted in (True, False))
        loss = built._loss_fn.loss if isinstance(built._loss_fn, _Criterion) else built._loss_fn
        return MeasuredParts(built.module, loss, x, y, targets[0] if targets else None, leafs, no_leafs)

    @property
    def parameters(self) -> dict[str, torch.Tensor]:
        """Those of the model that was set up last."""
        return dict(self._core.parameters())

    @property
    def unused_parameters(self) -> list[str]:
        """What the last measurement differentiated but left without a gradient."""
        return list(self._core.unused_parameters())


class RuntimeMeasurement(Measurement):
    """It also takes `repeats`, `warmup` and `clock`."""

    _kind = _C.RuntimeMeasurement
    _core: _C.RuntimeMeasurement

    def forward_backward(self, case: CaseLike = None, **flags: bool) -> _C.Samples:
        """Sets up, warms up, and times forward, loss and backward."""
        return self._core.forward_backward(self._prepare(case, flags), self._how)


class MemoryMeasurement(Measurement):
    _kind = _C.MemoryMeasurement
    _core: _C.MemoryMeasurement

    def after_forward(self, case: CaseLike = None, **flags: bool) -> _C.MeasuredMemory:
        """Sets up, warms up, and counts the forward pass's peak and what is live after it."""
        return self._core.after_forward(self._prepare(case, flags))
