"""Comparing results, and the assertion for tests."""

import os
from collections.abc import Callable
from typing import Any, TypeAlias

from dryfit import _C
from dryfit._api import ModelLike, _memory_text, estimate
from dryfit._errors import UsageError

Recorded: TypeAlias = _C.Estimate | _C.Recording | str | os.PathLike[str]


def _as_estimate(recorded: Recorded) -> _C.Estimate:
    if isinstance(recorded, (str, os.PathLike)):
        recorded = _C.Recording.load(recorded)
    if isinstance(recorded, _C.Recording):
        return _C.summarize(recorded)
    if not isinstance(recorded, _C.Estimate):
        raise UsageError(f"An Estimate, a Recording or a Recording's file is needed, not {type(recorded).__name__}.")
    return recorded


def compare(before: Recorded, after: Recorded, max_growth: str | None = None) -> _C.Comparison:
    """What changed, and in which modules. `passed` says whether the peak kept to `max_growth`: "5%" or "200MiB"."""
    return _C.compare(_as_estimate(before), _as_estimate(after), None if max_growth is None else str(max_growth))


def assert_fits(
    model: "ModelLike | _C.Estimate | _C.Recording",
    inputs: Any = None,
    loss_fn: Callable[..., Any] | None = None,
    *,
    max_peak: str | int = "unlimited",
    baseline: Recorded | None = None,
    max_growth: str | None = None,
    **options: Any,
) -> _C.Estimate:
    """Fails a test, with the report, unless a training step fits its GPU. The other arguments are `estimate`'s.

    The peak of allocated memory must also be within `max_peak`, and within `max_growth` (default none) of `baseline`'s.
    """
    __tracebackhide__ = True  # pytest shows the caller's line instead.
    if max_growth is not None and baseline is None:
        raise UsageError("max_growth needs a baseline, such as a Recording saved from the main branch.")
    before = None if baseline is None else _as_estimate(baseline)
    if isinstance(model, (_C.Estimate, _C.Recording)):
        if options or inputs is not None or loss_fn is not None:
            raise UsageError("A finished estimate takes no inputs or options. Give the model instead.")
        result = _as_estimate(model)
    else:
        result = estimate(model, inputs, loss_fn, **options)
    if failure := _C.check_fits(
        result, _memory_text(max_peak), before, "0%" if max_growth is None else str(max_growth)
    ):
        raise AssertionError(failure)
    return result
