"""What the weight gradients cost, in dryfit's form of the call and in memsave_torch's."""

import functools
import os
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import nn

from dryfit import _C
from dryfit._api import ModelLike, make_workload
from dryfit._errors import UsageError
from dryfit._measuring.cases import CaseLike, parse_case
from dryfit._measuring.measure import check_factories, program_of, split_options
from dryfit._models import torch_model

Estimator: TypeAlias = Callable[[_C.Workload, _C.Options, _C.MeasureOptions], _C.WhatIf]

# With None, the weights in question are those of the kind that has more layers.
_WEIGHTS = {"conv": "conv", "linear": "linear", "transformer": "linear", "VLM": None}


def _memsave_form(
    estimator: Estimator,
    /,
    model_fn: Callable[[], nn.Module],
    loss_fn: Callable[[], Callable[..., Any]],
    x: Any,
    y: Any,
    targets: Any,
    architecture: str,
    dev: str | torch.device,
    case: CaseLike,
    results_dir: str | os.PathLike[str] | None,
    return_val: bool = False,
    **options: Any,
) -> _C.WhatIf | None:
    check_factories(model_fn, loss_fn)
    if architecture not in _WEIGHTS:
        raise UsageError(f"Unknown architecture {architecture!r}. Choose {', '.join(_WEIGHTS)}.")
    if not return_val and not results_dir:
        raise UsageError("The result would be lost. Give a results_dir, or return_val=True.")
    build = functools.partial(torch_model.build, lambda _options: program_of(model_fn(), loss_fn(), x, y, targets))
    options.update(weights=_WEIGHTS[architecture], device=dev, case=parse_case(case))
    options.update(results_dir=None if return_val else results_dir)
    result = estimator(_C.Workload(getattr(model_fn, "__name__", "the model"), build), *split_options(options))
    return _C.WhatIfWithCase(result) if return_val else None


def _also_memsave_form(estimator: Estimator) -> Callable[[Callable[..., _C.WhatIf]], Callable[..., Any]]:
    def decorate(own_form: Callable[..., _C.WhatIf]) -> Callable[..., Any]:
        @functools.wraps(own_form)
        def call(*args: Any, **kwargs: Any) -> _C.WhatIf | None:
            is_memsave = len(args) > 3 or "architecture" in kwargs
            return _memsave_form(estimator, *args, **kwargs) if is_memsave else own_form(*args, **kwargs)

        return call

    return decorate


@_also_memsave_form(_C.estimate_speedup)
def estimate_speedup(
    model: ModelLike, inputs: Any = None, loss_fn: Callable[..., Any] | None = None, **options: Any
) -> _C.WhatIf:
    """The weight gradients' share of a step's time, and the speed-up if they were cheaper.

    memsave_torch's form is `(model_fn, loss_fn, x, y, targets, architecture, dev, case, results_dir, return_val)`.
    The result is then a number too, the seconds of `case`. Without `return_val` it is saved instead.
    """
    return _C.estimate_speedup(make_workload(model, inputs, loss_fn), *split_options(options))


@_also_memsave_form(_C.estimate_mem_savings)
def estimate_mem_savings(
    model: ModelLike, inputs: Any = None, loss_fn: Callable[..., Any] | None = None, **options: Any
) -> _C.WhatIf:
    """Their share of a step's memory, with lean backward and without. The forms are those of `estimate_speedup`."""
    return _C.estimate_mem_savings(make_workload(model, inputs, loss_fn), *split_options(options))
