"""Whether code that has not run could reach the GPU or change a size, going by what its variables hold."""

import datetime
import itertools
import sys
import types
from typing import Any

import torch

from dryfit import _C
from dryfit._agent.following.expressions import UNKNOWN, Expression, values_in

# Code that is given only these, and Python's own, can do neither.
_PARTS_OF_TORCH = ("torch.utils.tensorboard", "torch.utils.data", "torch.distributed.distributed_c10d")
_HARMLESS_PACKAGES = ("numpy", "tqdm", "wandb", "tensorboardX", *_PARTS_OF_TORCH)
_HARMLESS_TYPES = (float, str, datetime.datetime)


def is_clock(value: Any) -> bool:
    return callable(value) and (
        getattr(value, "__module__", "") == "time" or getattr(value, "__self__", None) is datetime.datetime
    )


def _is_harmless(value: Any) -> bool:
    if any(value is each for each in (__import__, eval, exec)):
        return False
    if isinstance(value, list | tuple | dict):
        return all(map(_is_harmless, itertools.islice(value.values() if isinstance(value, dict) else value, 8)))
    is_method = isinstance(value, types.MethodType | types.BuiltinMethodType)
    if is_method and not isinstance(value.__self__, types.ModuleType | None):
        value = value.__self__
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and value.is_floating_point()
    is_named = isinstance(value, types.FunctionType | types.BuiltinFunctionType | type)
    module = value.__name__ if isinstance(value, types.ModuleType) else (value if is_named else type(value)).__module__
    is_pythons = str(module).partition(".")[0] in sys.stdlib_module_names and module != "functools"
    return value is UNKNOWN or is_clock(value) or is_pythons or str(module).startswith(_HARMLESS_PACKAGES)


def _passes_on_harm(frame: types.FrameType, expression: Expression) -> bool:
    """Whether it gives other code a value that could be a size or a switch."""
    name = expression.end.opname
    if expression.is_returned:
        return expression.has_value and not _C.returns_only_floats(frame.f_code)
    if expression.stored_name:
        [old] = values_in(frame, [(expression.stored_name,)])
        return old is not UNKNOWN and not isinstance(old, _HARMLESS_TYPES)
    if name == "STORE_ATTR" and expression.paths:
        [old] = values_in(frame, [(*expression.paths[-1], expression.end.argval)])
        return not isinstance(old, _HARMLESS_TYPES)
    return name.startswith("STORE_") or (
        expression.has_value and not name.startswith(("POP_", "RAISE", "FOR_", "GET_"))
    )


def sets_a_switch(frame: types.FrameType, expression: Expression) -> bool:
    """Whether it only stores True or False. A model's switch is left out, as its skipped calls do not show the use."""
    if [type(each) for each in expression.constants] != [bool] or expression.is_stepwise:
        return False
    if expression.stored_attribute and len(expression.paths) == 1:
        return not isinstance(values_in(frame, expression.paths)[0], torch.nn.Module)
    return expression.stored_name is not None and not expression.paths


def is_harmful(frame: types.FrameType, expression: Expression) -> bool:
    paths = expression.paths[:-1] if expression.end.opname == "STORE_ATTR" else expression.paths
    return _passes_on_harm(frame, expression) or not all(map(_is_harmless, values_in(frame, paths)))
