"""dryfit.fit."""

from typing import Any

from dryfit import _C
from dryfit._api import ModelLike, make_options, make_workload, older_objects_frozen


def fit(model: ModelLike, *, vary: str = "", **options: Any) -> _C.Fit | list[_C.Fit]:
    """Finds the largest batch that fits; with `vary="seq"`, the longest sequence; with `batch`, ways to make it fit.

    `model` is a MODEL such as "hf:gpt2", or a function that takes `batch`. The options are those of `dryfit fit`.
    With `gpu="all"` the result is a list, with one entry for each GPU.
    """
    parsed = make_options(options, _C.CommandName.fit, also=["vary"])
    goal = _C.choose_goal(vary, options.get("batch") is not None, options.get("seq") is not None)
    workload = make_workload(model)
    with older_objects_frozen():
        return (_C.fit_on_every_gpu if parsed.gpu.lower() == "all" else _C.fit)(workload, parsed, goal)
