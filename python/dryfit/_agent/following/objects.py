"""What the skipping of calls needs to know of Python's objects. python/bindings/object_state.cpp asks."""

import dis
import enum
import io
import pickle
import sys
import types
from typing import Any, NamedTuple

import torch
from torch import nn

from dryfit import _errors

_OTHER, _TORCH, _MODULE, _TORCH_MODULE, _TENSOR, _WEIGHT, _FUNCTION, _CONSTANT = range(8)
_CONSTANTS = (type, types.ModuleType, torch.dtype, torch.memory_format, enum.Enum, types.GetSetDescriptorType)
_BY_IDENTITY = (nn.Module, types.FunctionType, types.MethodType, types.ModuleType, type)


def _is_users(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return kind.__module__ == "__main__" or _errors.is_users(getattr(module, "__file__", None) or "<frozen>")


def about_class(kind: type) -> tuple[int, tuple[type, ...]]:
    """Its sort, and those of its bases that the user wrote."""
    if issubclass(kind, torch.Tensor):
        return _WEIGHT if issubclass(kind, nn.Parameter) else _TENSOR, ()
    if issubclass(kind, types.FunctionType | types.MethodType):
        return _FUNCTION, ()
    is_torchs = str(kind.__module__).startswith(("torch.", "dryfit."))
    if issubclass(kind, nn.Module):
        # Batch norm counts its batches, to no effect on its work.
        is_torchs |= issubclass(kind, nn.modules.batchnorm._NormBase)
        return _TORCH_MODULE if is_torchs else _MODULE, tuple(filter(_is_users, kind.__mro__))
    if issubclass(kind, _CONSTANTS) and not (is_torchs and issubclass(kind, enum.Enum)):
        return _CONSTANT, ()
    return _TORCH if is_torchs else _OTHER, ()


def variables_of(code: types.CodeType) -> set[str] | None:
    """The global variables that the user's code refers to. None for a library's."""
    if not _errors.is_users(code.co_filename):
        return None
    inner = (variables_of(each) or () for each in code.co_consts if isinstance(each, types.CodeType))
    return {each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")}.union(*inner)


class Form(NamedTuple):
    """A call's result without its tensors."""

    pickled: bytes
    others: list[Any]
    """What is no part of the result, though it refers to it."""

    def filled_with(self, tensors: list[torch.Tensor]) -> Any:
        return _Assembler(self, tensors).load()


class _Assembler(pickle.Unpickler):
    def __init__(self, form: Form, tensors: list[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(form.pickled))
        self._parts = (tensors, form.others)

    def persistent_load(self, place: Any) -> Any:
        return self._parts[place[0]][place[1]]


def take_apart(result: Any) -> tuple[list[torch.Tensor], Form | None]:
    """A lone tensor needs no form. Raises whatever a result raises that cannot be pickled."""
    if isinstance(result, torch.Tensor):
        return [result], None
    parts: tuple[list[Any], list[Any]] = ([], [])
    places: dict[int, tuple[int, int]] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> tuple[int, int] | None:
            # A local class or function has no name that pickle could go by.
            is_other = isinstance(value, _BY_IDENTITY)
            if not (is_other or isinstance(value, torch.Tensor)):
                return None
            if id(value) not in places:
                places[id(value)] = (is_other, len(parts[is_other]))
                parts[is_other].append(value)
            return places[id(value)]

    file = io.BytesIO()
    try:
        Pickler(file, pickle.HIGHEST_PROTOCOL).dump(result)
        if any(isinstance(each, nn.Module) for each in parts[1]):
            raise pickle.PicklingError("Its form would keep a model alive.")
        return parts[0].copy(), Form(file.getvalue(), parts[1].copy())
    finally:
        for each in parts:  # The class above is in a cycle with them.
            each.clear()
