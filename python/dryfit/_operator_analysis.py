"""OperatorAnalysis with Python's conveniences: theta as any pytree, methods as names or callables, keywords."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import torch
from torch.utils import _pytree as pytree

from dryfit import _C, operators
from dryfit._default_device import default_device
from dryfit._errors import UsageError
from dryfit._models.function import load_function
from dryfit._patches import Patches

MethodLike: TypeAlias = str | Callable[[_C.LinearOperator, torch.Tensor], torch.Tensor]
Figure = TypeVar("Figure")


class WithGradient(NamedTuple, Generic[Figure]):
    """A figure for the sum of the output alone, and for that sum together with its gradient in theta."""

    value: Figure
    value_and_grad: Figure


class Parametrisation:
    """An operator as a function of theta, a tensor or a pytree of them. `theta_base` may also be a method."""

    theta_base: Any

    def reconstruct_operator(self, theta: Any) -> _C.LinearOperator:
        raise UsageError(f"{type(self).__name__} must define reconstruct_operator(theta).")


class ParametrisedGrad:
    """Maps theta to the sum of the output and its gradient. `memory` is what that takes."""

    def __init__(self, native: _C.ParametrisedGrad) -> None:
        self._native = native
        self.memory = WithGradient(*native.memory)

    def __call__(self, theta: Any) -> tuple[torch.Tensor, Any]:
        leaves, form = pytree.tree_flatten(theta)
        value, gradients = self._native.value_and_grad(leaves)
        given = iter(gradients)
        return value, pytree.tree_unflatten(
            [next(given) if leaf.is_floating_point() else None for leaf in leaves], form
        )


def _method(method: MethodLike) -> _C.Method:
    return _C.Method(method) if callable(method) else _C.Method(str(method), _C.SolveOptions())


def _operator(given: Any) -> _C.LinearOperator:
    if isinstance(given, _C.LinearOperator):
        return given
    if isinstance(given, torch.Tensor):
        return operators.dense(given)
    raise UsageError(f"Expected a LinearOperator or a matrix, but got {type(given).__name__}.")


def _parametrisation(given: Any) -> _C.Parametrisation:
    if not hasattr(given, "reconstruct_operator"):
        return _C.parametrise(_operator(given))
    theta = getattr(given, "theta_base", None)
    leaves, form = pytree.tree_flatten(theta() if callable(theta) else theta)
    if not leaves or not all(isinstance(leaf, torch.Tensor) for leaf in leaves):
        raise UsageError(f"The theta_base of {type(given).__name__} must be a tensor or a pytree of tensors.")

    def reconstruct_operator(tensors: list[torch.Tensor]) -> Any:
        return given.reconstruct_operator(pytree.tree_unflatten(tensors, form))

    return _C.Parametrisation(leaves, reconstruct_operator)


class OperatorAnalysis(_C.OperatorAnalysis):
    """Memory from the virtual GPU and measured time. Override `make_vector` to apply to something other than ones.

    An operator also serves as a parametrisation, whose theta is its own parameters.
    """

    def analyze_memory(self, operator: Any, method: MethodLike = "mv") -> _C.OperatorMemory:
        return self._memory(_operator(operator), _method(method))

    def analyze_timing(
        self, operator: Any, method: MethodLike = "mv", n_samples: int = 100, ignore_n: int = 1
    ) -> _C.OperatorTiming:
        return self._timing(_operator(operator), _method(method), n_samples, ignore_n)

    def analyze_grad_memory(self, parametrisation: Any, method: MethodLike = "mv") -> WithGradient[_C.OperatorMemory]:
        return WithGradient(*self._grad_memory(_parametrisation(parametrisation), _method(method)))

    def analyze_grad_timing(
        self, parametrisation: Any, method: MethodLike = "mv", n_samples: int = 100, ignore_n: int = 1
    ) -> WithGradient[_C.OperatorTiming]:
        return WithGradient(*self._grad_timing(_parametrisation(parametrisation), _method(method), n_samples, ignore_n))

    def make_memory_parametrised_grad(self, parametrisation: Any, method: MethodLike = "mv") -> ParametrisedGrad:
        return ParametrisedGrad(self._parametrised_grad(_parametrisation(parametrisation), _method(method)))


_usual = OperatorAnalysis()
analyze_memory = _usual.analyze_memory
analyze_timing = _usual.analyze_timing
analyze_grad_memory = _usual.analyze_grad_memory
analyze_grad_timing = _usual.analyze_grad_timing
make_memory_parametrised_grad = _usual.make_memory_parametrised_grad


def _factory(name: str, make: Callable[..., Any]) -> Callable[..., _C.LinearOperator]:
    """`make` takes the size. It runs with the wanted dtype and device as the defaults, and may also ask for them."""
    signature = inspect.signature(make)

    def build(size: int, dtype: torch.dtype, device: torch.device) -> _C.LinearOperator:
        asked = {key: value for key, value in {"dtype": dtype, "device": device}.items() if key in signature.parameters}
        try:
            signature.bind(size, **asked)
        except TypeError:
            raise UsageError(f"{name} must take the size, and may also take `dtype` and `device`.") from None
        with Patches() as patches, default_device(device):
            patches.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(dtype)
            made = make(size, **asked)
        if not isinstance(made, (_C.LinearOperator, torch.Tensor)):
            raise UsageError(f"{name} must return a LinearOperator or a matrix, but returned {type(made).__name__}.")
        return _operator(made)

    return build


def from_file(spec: str) -> Callable[..., _C.LinearOperator]:
    return _factory(spec, load_function(spec))


def register_operator(kind: str, make: Callable[..., Any]) -> None:
    """Makes a function of the size available as a KIND."""
    _C.register_operator(kind, _factory(kind, make))


def analyze_operator(kind: str | Callable[..., Any], size: int | Iterable[int], **keywords: Any) -> _C.OperatorReport:
    """`dryfit operator` as a function, with its options as keywords. `kind` may also be a function of the size."""
    options = _C.OperatorOptions()
    for key, value in {"sizes": list(size) if isinstance(size, Iterable) else [size], **keywords}.items():
        try:
            setattr(options, key, str(value).removeprefix("torch.") if key in ("dtype", "device") else value)
        except (AttributeError, TypeError):
            raise UsageError(f"{key}={value!r} is unknown or has the wrong type. See 'dryfit operator -h'.") from None
    if isinstance(kind, str):
        return _C.analyze_operator(kind, None, options)
    name = getattr(kind, "__name__", "operator")
    return _C.analyze_operator(name, _factory(name, kind), options)
