"""Python's trees of tensors, as the C++ library reads them. What is not understood is refused, never skipped."""

import argparse
import dataclasses
import datetime
import enum
import numbers
import os
import types
from collections.abc import ItemsView, Iterator, Mapping, Sequence, Set, ValuesView
from typing import Any

import numpy
import torch
from torch import nn
from torch.utils import _pytree as pytree

from dryfit import _C
from dryfit._errors import UsageError

# These hold no tensor, and their repr says all there is to compare.
_PLAIN = (
    *(types.NoneType, types.EllipsisType, bytes, range, slice, enum.Enum, os.PathLike, numbers.Number, datetime.date),
    *(type, types.FunctionType, types.BuiltinFunctionType, torch.dtype, torch.device, torch.layout, numpy.dtype),
)


def _keyed(mapping: Mapping[Any, Any]) -> dict[str | int, Any]:
    """Keys that are neither text nor whole numbers, such as tensors, become texts that stay apart."""
    keyed: dict[str | int, Any] = {}
    for key, value in mapping.items():
        name = key if isinstance(key, (str, int)) else "<tensor>" if isinstance(key, torch.Tensor) else repr(key)
        keyed[f"{name} #{len(keyed)}" if name in keyed else name] = value
    return keyed


def _of_module(module: nn.Module, comparing: bool) -> dict[str, Any]:
    tensors = dict([*module.named_parameters(), *module.named_buffers()])
    seen = set(map(id, tensors.values()))
    for prefix, part in module.named_modules():
        for name, value in vars(part).items():
            if isinstance(value, torch.Tensor) and id(value) not in seen:
                seen.add(id(value))
                tensors[f"{prefix}.{name}".lstrip(".")] = value
    return {**tensors, "(layers)": repr(module)} if comparing else tensors


def _of_operator(operator: _C.LinearOperator, comparing: bool) -> list[torch.Tensor]:
    """Operators with the same parameters can still differ, as A and A.T do, so their products are compared too."""
    if not comparing:
        return operator.parameters
    probe = torch.rand(operator.columns, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return [*operator.parameters, operator.mv(probe.to(operator.device, operator.dtype))]


def plain(node: Any, comparing: bool) -> Any:
    """One node as a tensor, a float, a text, a list, a tuple or a dict."""
    if isinstance(node, (torch.Tensor, list, tuple, str)):
        return node
    if isinstance(node, nn.Module):
        return _of_module(node, comparing)
    if isinstance(node, _C.LinearOperator):
        return _of_operator(node, comparing)
    if isinstance(node, Mapping):
        return _keyed(node)
    if isinstance(node, (numbers.Real, numpy.bool_)):
        return float(node)
    if isinstance(node, complex) or (hasattr(node, "__array__") and not isinstance(node, type)):
        array = numpy.array(node)
        return torch.from_numpy(array) if array.dtype.kind in "biufc" else [array.tolist()]
    if isinstance(node, _PLAIN):
        return f"<{node!r}>"
    if isinstance(node, torch.optim.Optimizer):
        return node.state_dict()
    if dataclasses.is_dataclass(node):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    if isinstance(node, (types.SimpleNamespace, argparse.Namespace)):
        return vars(node)
    if isinstance(node, (Sequence, ValuesView, ItemsView, Iterator)):
        return list(node)
    if isinstance(node, Set):
        return sorted(node, key=repr)
    if registered := pytree.SUPPORTED_NODES.get(type(node)):
        children, context = registered.flatten_fn(node)
        return [*children, repr(context)]
    raise UsageError(
        f"Cannot look inside a {type(node).__name__}, which may hold tensors. Give those instead, or register the type "
        "with torch.utils._pytree.register_pytree_node."
    )


def assert_pytree_allclose(a: Any, b: Any, rtol: float = 1e-12, atol: float = 1e-12) -> None:
    """Raises an AssertionError that names the path to the first leaf where the trees differ."""
    if difference := _C.pytree_difference(a, b, rtol, atol):
        raise AssertionError(difference)
