"""Measuring real steps."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import torch
from torch import nn

from dryfit import _C, _model
from dryfit._api import ModelLike, make_options, make_workload
from dryfit._cases import CaseLike, case_list, case_text
from dryfit._errors import UsageError

_HOW = ("cases", "device", "repeats", "warmup", "what_if", "weights", "factors", "results_dir", "restart")


def _split_options(keywords: dict[str, Any]) -> tuple[_C.Options, _C.MeasureOptions]:
    given = {name: value for name, value in keywords.items() if value is not None}
    if given.pop("optimizer", "none") != "none":
        raise UsageError("optimizer does not apply: a measurement is forward and backward on a real device.")
    how = _C.MeasureOptions()
    if "progress" in given:
        how.set_progress(given.pop("progress"))
    if "clock" in given:
        how.set_clock(given.pop("clock"))
    for name in given.keys() & _HOW:
        value = given.pop(name)
        try:
            setattr(how, name, case_list(value) if name == "cases" else str(value) if name == "device" else value)
        except TypeError:
            raise UsageError(f"{name}={value!r} has the wrong type. See 'dryfit measure -h'.") from None
    return make_options(given, _C.CommandName.measure, also=(*_HOW, "progress", "clock")), how


def measure(
    models: "ModelLike | list[ModelLike]", inputs: Any = None, loss_fn: Callable[..., Any] | None = None, **options: Any
) -> _C.Study:
    """Measures forward, loss and backward for real, per gradient case.

    `models` is a model as for `estimate`, or a list of them. A module is never changed. The options are those of
    `dryfit measure`; `progress=print` shows how far it is, and `clock` replaces the monotonic clock.
    """
    parsed, how = _split_options(options)
    listed = models if isinstance(models, list) else [models]
    return _C.measure([make_workload(model, inputs, loss_fn) for model in listed], parsed, how)


def estimate_speedup(
    model: ModelLike, inputs: Any = None, loss_fn: Callable[..., Any] | None = None, **options: Any
) -> _C.WhatIf:
    """The weight gradients' share of a step's time, and the speed-up if they were cheaper."""
    return _C.estimate_speedup(make_workload(model, inputs, loss_fn), *_split_options(options))


def estimate_mem_savings(
    model: ModelLike, inputs: Any = None, loss_fn: Callable[..., Any] | None = None, **options: Any
) -> _C.WhatIf:
    """The weight gradients' share of a step's memory, with lean backward and without."""
    return _C.estimate_mem_savings(make_workload(model, inputs, loss_fn), *_split_options(options))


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
        **options: Any,
    ) -> None:
        if isinstance(model_fn, nn.Module) or isinstance(loss_fn, nn.Module):
            raise UsageError("model_fn and loss_fn are factories, such as `lambda: model` and nn.CrossEntropyLoss.")

        def make(_options: _C.Options) -> _model.Program:
            args = (x,) if targets is None else (x, targets)
            if loss_fn is None:
                return _model.Program(model_fn(), args)
            return _model.Program(model_fn(), args, targets=() if y is None else (y,), loss_fn=_Criterion(loss_fn()))

        self._open(_C.Workload("the model", functools.partial(_model.build, make)), device, options)

    @classmethod
    def of(cls, model: ModelLike, device: str | torch.device = "cpu", **options: Any) -> Self:
        """For a MODEL such as "torchvision:resnet18", or a model function."""
        measurement = cls.__new__(cls)
        measurement._open(make_workload(model), device, options)
        return measurement

    def _open(self, workload: _C.Workload, device: str | torch.device, options: dict[str, Any]) -> None:
        parsed, self._how = _split_options(options)
        self._core = self._kind(workload, torch.device(device), parsed)

    def set_up(self, case: CaseLike = None, **flags: bool) -> None:
        """Builds the model and its inputs afresh, applies the case and synchronises."""
        self._core.set_up(case_text(case, flags))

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
        return self._core.forward_backward(case_text(case, flags), self._how)


class MemoryMeasurement(Measurement):
    _kind = _C.MemoryMeasurement
    _core: _C.MemoryMeasurement

    def after_forward(self, case: CaseLike = None, **flags: bool) -> _C.MeasuredMemory:
        """Sets up, warms up, and counts the forward pass's peak and what is live after it."""
        return self._core.after_forward(case_text(case, flags))
