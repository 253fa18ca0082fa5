"""dryfit.fit and dryfit.find_cheapest."""

import numbers
import os
from collections.abc import Callable, Mapping
from typing import Any

from dryfit import _C
from dryfit._api import ModelLike, make_request, make_workload, older_objects_frozen
from dryfit._errors import UsageError


def fit(
    model: ModelLike, *, on_found: Callable[[_C.Fit], object] | None = None, **options: Any
) -> _C.Fit | list[_C.Fit]:
    """Finds the largest batch that fits; with `vary="seq"`, the longest sequence; with `batch`, ways to make it fit.

    `model` is a MODEL such as "hf:gpt2", or a function that takes `batch`. The options are those of `dryfit fit`.
    With `gpu="all"` the result is a list, with one entry for each GPU, and `on_found` gets each as it is found.
    """
    if options.keys() & {"cheapest", "prices", "tokens", "samples", "max_gpus"}:
        raise UsageError("In Python, fit --cheapest is dryfit.find_cheapest(model, prices=..., tokens=...).")
    request, workload = make_request(options, _C.CommandName.fit), make_workload(model)
    with older_objects_frozen():
        if request.options.gpu.lower() == "all":
            fits: list[_C.Fit] = _C.fit_on_every_gpu(workload, request, on_found)
            return fits
        return _C.fit(workload, request)


def find_cheapest(
    model: ModelLike,
    *,
    prices: str | os.PathLike[str] | Mapping[str, float] | None = None,
    on_found: Callable[[_C.SetUp], object] | None = None,
    **options: Any,
) -> _C.Cheapest:
    """Lists set-ups by cost, with the options of `dryfit fit --cheapest`. `on_found` gets each as it is found.

    `prices` is a CSV file, or maps cards to the price of one for an hour. Without it, GPU-hours are the cost.
    """
    pairs = []
    if isinstance(prices, Mapping) and prices and all(isinstance(each, numbers.Real) for each in prices.values()):
        pairs, prices = [(str(card), float(price)) for card, price in prices.items()], None
    elif not isinstance(prices, str | os.PathLike | None):
        raise UsageError("prices is a CSV file, or maps cards to numbers, as in {'h100-80gb': 2.49}.")
    request, workload = make_request(options | {"prices": prices}, _C.CommandName.fit), make_workload(model)
    with older_objects_frozen():
        return _C.find_cheapest(workload, request, pairs, on_found)
