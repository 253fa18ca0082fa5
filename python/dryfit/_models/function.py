"""FILE.py:FUNCTION, and functions passed in Python."""

import functools
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from dryfit import _C
from dryfit._errors import UsageError
from dryfit._hooks.patches import Patches
from dryfit._models import torch_model
from dryfit._tensors import parameters_in

_CONTRACT = "It must return (model, inputs) or (model, inputs, loss_fn); with --input, the model alone will do."


def _required(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty and parameter.kind not in (
        parameter.VAR_POSITIONAL,
        parameter.VAR_KEYWORD,
    )


def _call(name: str, function: Callable[..., Any], options: _C.Options) -> tuple[Any, _C.ModelFacts]:
    """Calls the function with the sizes that it asks for."""
    facts = _C.ModelFacts()
    args, kwargs = [], {}
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name in ("seq", "input"):
            value = getattr(options, parameter.name)
            if not value and _required(parameter):
                raise UsageError(f"{name} takes `{parameter.name}`, so give --{parameter.name}.")
            if not value:
                if parameter.name == "seq" and type(parameter.default) is int and parameter.default > 0:
                    facts.seq = parameter.default
                continue
            setattr(facts, parameter.name, value)
        elif parameter.name in ("batch", "batch_size") or (position == 0 and _required(parameter)):
            value = facts.batch = options.batch
        elif _required(parameter):
            raise UsageError(
                f"{name} needs `{parameter.name}`, but may ask only for batch, seq and input. Give it a default."
            )
        else:
            continue
        if parameter.kind is parameter.POSITIONAL_ONLY:
            args.append(value)
        else:
            kwargs[parameter.name] = value
    return function(*args, **kwargs), facts


def _check_loss_fn(name: str, loss_fn: Any) -> None:
    if not callable(loss_fn):
        raise UsageError(
            f"{name} returned {type(loss_fn).__name__} as its loss_fn, which cannot be called. {_CONTRACT}"
        )
    try:
        inspect.signature(getattr(loss_fn, "forward", loss_fn)).bind(None)
    except TypeError:
        raise UsageError(
            f"The loss_fn of {name} must take the model's output alone, as in `lambda out: criterion(out, labels)`."
        ) from None
    except ValueError:  # A built-in function has no signature to check.
        pass


def _make(name: str, function: Callable[..., Any], options: _C.Options) -> torch_model.Program:
    returned, facts = _call(name, function, options)
    if isinstance(returned, torch.nn.Module) and options.input:
        facts.batch, facts.input = options.batch, options.input
        dtype = next((each.dtype for each in parameters_in(returned).values() if each.is_floating_point()), None)
        returned = (returned, torch.randn(options.batch, *options.input, dtype=dtype))
    if not isinstance(returned, (tuple, list)) or len(returned) not in (2, 3):
        shown = f"{len(returned)} values" if isinstance(returned, (tuple, list)) else type(returned).__name__
        raise UsageError(f"{name} returned {shown}. {_CONTRACT}")
    module, inputs, loss_fn = (*returned, None)[:3]
    if not isinstance(module, torch.nn.Module):
        raise UsageError(
            f"{name} returned {type(module).__name__} as its model, which is not an nn.Module. {_CONTRACT}"
        )
    if loss_fn is not None:
        _check_loss_fn(name, loss_fn)
    program = torch_model.Program(module, loss_fn=loss_fn, facts=facts)
    if isinstance(inputs, (torch.Tensor, PackedSequence)):
        program.args = (inputs,)
    elif isinstance(inputs, (tuple, list)):
        program.args = tuple(inputs)
    elif isinstance(inputs, Mapping):
        program.kwargs = dict(inputs)
    else:
        raise UsageError(f"{name} returned {type(inputs).__name__} as its inputs. Give a tensor, a tuple or a dict.")
    return program


def workload(name: str, function: Callable[..., Any]) -> _C.Workload:
    name = name.encode(errors="backslashreplace").decode()
    return _C.Workload(name, functools.partial(torch_model.build, functools.partial(_make, name, function)))


def load_module(path: str) -> ModuleType:
    """Imports FILE.py as Python would run it, with its folder on the path, but not as __main__."""
    path = os.path.expanduser(path)
    found = importlib.util.spec_from_file_location("_dryfit_" + os.path.basename(path).removesuffix(".py"), path)
    if not os.path.isfile(path) or found is None or found.loader is None:
        raise UsageError(f"There is no file {path}. Check the path in FILE.py:FUNCTION.")
    folder = os.path.dirname(os.path.abspath(path))
    if folder not in sys.path:
        sys.path.insert(0, folder)
    module = sys.modules[found.name] = importlib.util.module_from_spec(found)
    with open(path, "rb") as file, Patches() as patches:
        patches.set(sys, "argv", [path])
        # Compiled afresh: cached bytecode is dated to the second, and would miss a quick edit.
        exec(compile(file.read(), os.path.abspath(path), "exec"), vars(module))
    return module


def find_function(module: ModuleType, path: str, name: str) -> Callable[..., Any]:
    function: Callable[..., Any] | None = getattr(module, name, None)
    if function is None or not callable(function) or isinstance(function, torch.nn.Module):
        own = [
            key
            for key, value in vars(module).items()
            if inspect.isfunction(value) and value.__module__ == module.__name__
        ]
        cause = f"{path} has no function '{name}'. {_C.did_you_mean(name, own)}" if name else f"Write {path}:FUNCTION. "
        raise UsageError(f"{cause}Its functions: {', '.join(own) or 'none'}.")
    return function


def split_spec(spec: str) -> tuple[str, str]:
    """FILE.py:NAME as its two parts. The name may be missing."""
    path, _, name = spec.rpartition(":") if ".py:" in spec else (spec, "", "")
    return path, name


def load_function(spec: str) -> Callable[..., Any]:
    path, name = split_spec(spec)
    return find_function(load_module(path), path, name)


def from_file(spec: str) -> _C.Workload:
    return workload(spec, load_function(spec))
