"""Finding the tensors in a module, and in whatever it takes or returns."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, PackedSequence):
        yield value.data
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif isinstance(value, (list, tuple)):
        for element in value:
            yield from tensors_in(element)
    elif dataclasses.is_dataclass(value):
        yield from tensors_in([getattr(value, field.name, None) for field in dataclasses.fields(value)])


# A user's class may give `modules`, `parameters` or `buffers` another meaning, so these three call none of its methods.
def modules_in(root: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """As `named_modules`."""
    seen, waiting = set(), [(prefix, root)]
    while waiting:
        name, module = waiting.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield name, module
            children = [(_join(name, key), child) for key, child in module._modules.items() if child is not None]
            waiting += reversed(children)


def parameters_in(root: nn.Module, prefix: str = "") -> dict[str, nn.Parameter]:
    """As `named_parameters`."""
    return _members(root, prefix, "_parameters")


def buffers_in(root: nn.Module, prefix: str = "") -> dict[str, torch.Tensor]:
    """As `named_buffers`."""
    return _members(root, prefix, "_buffers")


def _members(root: nn.Module, prefix: str, kind: str) -> dict[str, Any]:
    by_id: dict[int, tuple[str, torch.Tensor]] = {}
    for name, module in modules_in(root, prefix):
        for key, tensor in getattr(module, kind).items():
            if tensor is not None:
                by_id.setdefault(id(tensor), (_join(name, key), tensor))
    return dict(by_id.values())


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name
