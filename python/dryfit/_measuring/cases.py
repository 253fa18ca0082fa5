"""Gradient cases and lean backward, on a model of your own."""

import argparse
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, overload

import torch
from torch import nn

from dryfit import _C
from dryfit._api import ModelLike, make_options, make_workload, older_objects_frozen
from dryfit._errors import UsageError
from dryfit._models.torch_model import parts_of

CaseLike: TypeAlias = "str | Sequence[str] | _C.GradientCase | None"
Separated: TypeAlias = tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]
SeparatedLists: TypeAlias = tuple[list[torch.Tensor], list[torch.Tensor]]

# In the order in which memsave_torch's separate_grad_arguments takes them.
_PARAMETER_FLAGS = (
    *(f"grad_{kind}_{part}" for kind in ("linear", "conv", "norm") for part in ("weights", "bias")),
    "grad_embed_weights",
)
_MEMSAVE_MODELS = {"deepmodel": "deep-conv", "deeprelumodel": "deep-relu-conv", "deeplinearmodel": "deep-linear"}


def case_text(case: CaseLike, flags: dict[str, bool]) -> str:
    if isinstance(case, Mapping) and not isinstance(case, _C.GradientCase):
        case, flags = None, {**case, **flags}
    words = [str(case)] if isinstance(case, (str, _C.GradientCase)) else list(case or ())
    for flag, on in flags.items():
        if on or not flag.startswith("surgical"):  # Those have no negative form.
            words.append(flag if on else f"no_{flag}")
    return "+".join(words) or (str(_C.parse_case("no_grad_input")) if flags else "")


def case_list(cases: str | Sequence[CaseLike]) -> list[str]:
    return _C.parse_case_list(cases) if isinstance(cases, str) else [case_text(case, {}) for case in cases]


def parse_case(case: CaseLike = None, **flags: bool) -> _C.GradientCase:
    """Turns words, such as "conv" or ["grad_input", "no_grad_norm_bias"], into flags. Keywords are flags too."""
    return _C.parse_case(case_text(case, flags) or "no_grad_input")


def _parts(model: nn.Module) -> list[_C.ModelPart]:
    if not isinstance(model, nn.Module):
        raise UsageError(f"The model must be an nn.Module, not {type(model).__name__}.")
    return parts_of(model)


def classify_parameters(model: nn.Module) -> dict[str, str]:
    """Each parameter's class, such as "conv_weights" or "other", by its name."""
    return _C.classify_parameters(_parts(model))


def _as_lists(separated: Separated) -> SeparatedLists:
    return list(separated[0].values()), list(separated[1].values())


@overload
def separate_grad_arguments(model: nn.Module, case: bool, *more: bool, **flags: bool) -> SeparatedLists: ...
@overload
def separate_grad_arguments(
    model: nn.Module, case: CaseLike = None, *, strict: bool = False, **flags: bool
) -> Separated: ...
def separate_grad_arguments(
    model: nn.Module, case: Any = None, *more: bool, strict: bool = False, **flags: bool
) -> Any:
    """The parameters that the case differentiates, and the others, by name. The model is not changed.

    memsave_torch's form has seven flags in place of the case. It gives two lists, and refuses an unknown layer.
    """
    if not isinstance(case, bool) and not more:
        return _C.separate_grad_arguments(_parts(model), parse_case(case, **flags), strict)
    given = [case, *more]
    if (list(flags) and sorted(flags) != sorted(_PARAMETER_FLAGS[len(given) :])) or len(given) + len(flags) != 7:
        raise UsageError(f"Give a case, or all of {', '.join(_PARAMETER_FLAGS)}.")
    if unknown := [name for name, kind in classify_parameters(model).items() if kind == "other"]:
        raise NotImplementedError(f"{unknown[0]} belongs to no linear, convolution, norm or embedding layer.")
    flags.update(zip(_PARAMETER_FLAGS, given, strict=False))
    return _as_lists(_C.separate_grad_arguments(_parts(model), parse_case(None, **flags), False))


@overload
def separate_surgical(model: nn.Module, first: bool = True) -> Separated: ...
@overload
def separate_surgical(model: nn.Module, first: bool, surgical_last: bool) -> SeparatedLists: ...
@overload
def separate_surgical(model: nn.Module, *, surgical_first: bool, surgical_last: bool) -> SeparatedLists: ...
def separate_surgical(
    model: nn.Module, first: bool = True, surgical_last: bool | None = None, *, surgical_first: bool | None = None
) -> Any:
    """The same for the first, or else the last, quarter of the modules that own parameters.

    memsave_torch's form has both flags, and gives two lists.
    """
    if surgical_first is None and surgical_last is None:
        return _C.separate_surgical(_parts(model), first)
    first = first if surgical_first is None else surgical_first
    if bool(first) == bool(surgical_last):
        raise UsageError("Exactly one of surgical_first and surgical_last must be true.")
    return _as_lists(_C.separate_surgical(_parts(model), first))


def _named_model(name: str) -> _C.Workload:
    """memsave_torch names models without their source, and its lean ones have the layers of the stock ones."""
    name = name.removeprefix("memsave_")
    try:
        return _C.find_workload(_MEMSAVE_MODELS.get(name, name))
    except UsageError:
        if ":" in name:
            raise
    return _C.find_workload(f"torchvision:{name}")


@overload
def skip_case_check(model: argparse.Namespace) -> bool: ...
@overload
def skip_case_check(model: nn.Module, case: CaseLike = None, **flags: bool) -> str | None: ...
def skip_case_check(model: Any, case: CaseLike = None, **flags: bool) -> Any:
    """Why the case must be skipped, if nothing in it needs a gradient.

    memsave_torch's form takes a Namespace with `model` and `case`, and says only whether to skip.
    """
    if isinstance(model, nn.Module) or not hasattr(model, "case"):
        return _C.skip_case_check(_parts(model), parse_case(case, **flags))
    given, text = model.model, case_text(model.case, {})
    if not text:
        return False
    if isinstance(given, str):
        return _C.case_is_pointless(_named_model(given), text.split("+"))
    return _C.case_is_pointless(_parts(given if isinstance(given, nn.Module) else given()), text.split("+"))


def estimate_cases(
    model: ModelLike,
    inputs: Any = None,
    loss_fn: Callable[..., Any] | None = None,
    *,
    cases: str | Sequence[CaseLike],
    **options: Any,
) -> _C.CaseComparison:
    """Like `estimate`, once per gradient case."""
    names, parsed = case_list(cases), make_options(options)
    workload = make_workload(model, inputs, loss_fn)
    with older_objects_frozen():
        return _C.estimate_cases(workload, names, parsed)


@contextlib.contextmanager
def lean(enabled: bool = True) -> Iterator[None]:
    """Forward passes in this block keep only what the wanted gradients need. Outputs and gradients stay the same."""
    with contextlib.closing(_C.Lean(enabled)):
        yield
