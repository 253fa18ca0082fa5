"""The functions that need Python's conveniences: keywords, context managers, callables as models."""

import contextlib
import gc
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch

from dryfit import _C
from dryfit._errors import UsageError
from dryfit._models import function

ModelLike: TypeAlias = "str | Callable[..., Any] | tuple[Any, ...] | _C.Workload"


def _memory_text(memory: str | int) -> str:
    return memory if isinstance(memory, str) else f"{operator.index(memory)} B"


def make_request(
    keywords: dict[str, Any], command: _C.CommandName, also: Sequence[str] = (), only_the_step: bool = False
) -> _C.Request:
    """`also` names the options that the caller has taken out, for the message about an unknown one."""
    given = dict(keywords)
    if hasattr(given.get("memory"), "__index__"):
        given["memory"] = _memory_text(given["memory"])
    if isinstance(case := given.get("case"), _C.GradientCase):
        given["case"] = str(case)
    elif isinstance(case, (list, tuple)):
        given["case"] = "+".join(map(str, case))
    return _C.Request(given, command, also, only_the_step)


def make_options(keywords: dict[str, Any]) -> _C.Options:
    return make_request(keywords, _C.CommandName.estimate, only_the_step=True).options


def make_workload(model: ModelLike, inputs: Any = None, loss_fn: Callable[..., Any] | None = None) -> _C.Workload:
    if isinstance(model, torch.nn.Module):
        if inputs is None:
            raise UsageError("A module needs its inputs too: dryfit.estimate(model, inputs).")
        model = (model, inputs, loss_fn)
    elif inputs is not None or loss_fn is not None:
        raise UsageError(
            "Only an nn.Module takes inputs and loss_fn; other models make their own. Options are keywords."
        )
    if isinstance(model, tuple) and model:
        parts = model
        return function.workload(type(parts[0]).__name__, lambda: parts)
    if isinstance(model, str):
        return _C.find_workload(model)
    if isinstance(model, _C.Workload):
        return model
    if callable(model):
        return function.workload(getattr(model, "__name__", type(model).__name__), model)
    raise UsageError(f"A model is a name such as 'hf:gpt2', a function or an nn.Module, not {type(model).__name__}.")


@contextlib.contextmanager
def older_objects_frozen() -> Iterator[None]:
    """Keeps the garbage collector from walking the imported libraries again and again, which outlasts an estimate."""
    if gc.get_freeze_count():
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def estimate(
    model: ModelLike, inputs: Any = None, loss_fn: Callable[..., Any] | None = None, **options: Any
) -> _C.Estimate:
    """Predicts a training step on a virtual GPU.

    `model` is a MODEL such as "hf:gpt2", a function that returns `(model, inputs)` or `(model, inputs, loss_fn)`, or an
    nn.Module followed by its inputs. A module is never changed. The options are those of `dryfit estimate`.
    """
    parsed = make_options(options)
    workload = make_workload(model, inputs, loss_fn)
    with older_objects_frozen():
        return _C.estimate(workload, parsed)


def register_workload(name: str, make: Callable[..., Any]) -> None:
    """Makes a model function available as a MODEL under this name."""
    _C.register_workload(function.workload(name, make))


@contextlib.contextmanager
def virtual_gpu(
    gpu: str = _C.DEFAULT_GPU,
    *,
    memory: str | int = "",
    allocator: str | None = None,
    overcommit: bool = False,
    **job: int,
) -> Iterator[_C.VirtualGpu]:
    """Inside this block, "cuda" is a virtual GPU. With `overcommit`, running out of memory does not raise."""
    options = make_request(job, _C.CommandName.run, ["overcommit"], only_the_step=True).options
    device = _C.VirtualGpu(gpu, _memory_text(memory), allocator, overcommit, options.job)
    try:
        yield device
    finally:
        device.close()
