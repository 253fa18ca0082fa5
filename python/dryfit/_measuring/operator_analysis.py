"""OperatorAnalysis with Python's conveniences: theta as any pytree, methods as names or callables, keywords."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeAlias, TypeVar

import torch
from torch.utils import _pytree as pytree

from dryfit import _C, operators
from dryfit._default_device import default_device
from dryfit._errors import UsageError
from dryfit._hooks.patches import Patches
from dryfit._models.function import load_function

MethodLike: TypeAlias = str | Callable[[_C.LinearOperator, torch.Tensor], torch.Tensor]
Figure = TypeVar("Figure")
Arguments = ParamSpec("Arguments")


class WithGradient(NamedTuple, Generic[Figure]):
    """A figure for the sum of the output alone, and for that sum together with its gradient in theta."""

    value: Figure
    value_and_grad: Figure

    def to_dict(self) -> dict[str, Any]:
        return {name: figure.to_dict() for name, figure in self._asdict().items()}


class Parametrisation:
    """An operator as a function of theta, a tensor or a pytree of them.

    `theta_base` may also be a method. Both it and `reconstruct_operator` may take an earlier operator first, which is
    then given to the analysis beside the parametrisation.
    """

    theta_base: Any

    def reconstruct_operator(self, theta: Any) -> _C.LinearOperator:
        raise UsageError(f"{type(self).__name__} must define reconstruct_operator(theta).")

    @classmethod
    def analyze_grad_memory(cls, operator: Any, method: MethodLike = "mv") -> WithGradient[_C.OperatorMemory]:
        return analyze_grad_memory(cls, operator, method)

    @classmethod
    def analyze_grad_timing(
        cls, operator: Any, method: MethodLike = "mv", n_samples: int = 100, ignore_n: int = 1
    ) -> WithGradient[_C.OperatorTiming]:
        return analyze_grad_timing(cls, operator, method, n_samples, ignore_n)


OperatorThetaParametrised = Parametrisation


class ParametrisedGrad:
    """Maps theta to the sum of the output and its gradient. `memory` is what that takes."""

    def __init__(self, native: _C.ParametrisedGrad) -> None:
        self._native = native
        self.memory = WithGradient(*native.memory)

    def __repr__(self) -> str:
        return f"ParametrisedGrad(memory={self.memory})"

    def to_dict(self) -> dict[str, Any]:
        return {"memory": self.memory.to_dict()}

    def __call__(self, theta: Any) -> tuple[torch.Tensor, Any]:
        leaves, form = pytree.tree_flatten(theta)
        value, gradients = self._native.value_and_grad(leaves)
        given = iter(gradients)
        return value, pytree.tree_unflatten(
            [next(given) if leaf.is_floating_point() or leaf.is_complex() else None for leaf in leaves], form
        )


def _method(method: MethodLike) -> _C.Method:
    return _C.Method(method) if callable(method) else _C.Method(str(method), _C.SolveOptions())


def _operator(given: Any) -> _C.LinearOperator:
    if isinstance(given, _C.LinearOperator):
        return given
    if isinstance(given, torch.Tensor):
        return operators.dense(given)
    raise UsageError(f"Expected a LinearOperator or a matrix, but got {type(given).__name__}.")


def _accepts(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True


def _in_form_of(given: Any, twin: _C.LinearOperator) -> Any:
    """`twin`, which is `given` on other tensors, with the class and the attributes that its user expects."""
    if isinstance(given, torch.Tensor):
        return twin.parameters[0] if given.layout == torch.strided else twin
    if type(given) is _C.LinearOperator:
        return twin
    tensors = {id(old): new for old, new in zip(given.parameters, twin.parameters, strict=True)}
    made = _C.LinearOperator.__new__(type(given))
    like = torch.empty(0, dtype=twin.dtype, device=twin.device)
    _C.LinearOperator.__init__(made, twin.rows, twin.columns, twin.parameters, twin.structure, like)
    vars(made).update(pytree.tree_map(lambda value: tensors.get(id(value), value), vars(given)))
    return made


def _parametrisation(given: Any, operator: Any = None) -> _C.Parametrisation:
    if isinstance(given, _C.Parametrisation):
        return given
    if not hasattr(given, "reconstruct_operator"):
        if operator is not None:
            raise UsageError(f"{given!r} must have theta_base and reconstruct_operator.")
        return _C.parametrise(_operator(given))
    if isinstance(given, type) and "self" in inspect.signature(given.reconstruct_operator).parameters:  # type: ignore[attr-defined]
        given = given() if _accepts(given, 0) else given(operator)
    theta = getattr(given, "theta_base", None)
    if callable(theta):
        theta = theta() if _accepts(theta, 0) else theta(operator)
    leaves, form = pytree.tree_flatten(theta)
    if not leaves or not all(isinstance(leaf, torch.Tensor) for leaf in leaves):
        name = getattr(given, "__name__", type(given).__name__)
        raise UsageError(f"The theta_base of {name} must be a tensor or a pytree of tensors.")

    def reconstruct_operator(tensors: list[torch.Tensor]) -> Any:
        return given.reconstruct_operator(pytree.tree_unflatten(tensors, form))

    def reconstruct_from(twin: _C.LinearOperator, tensors: list[torch.Tensor]) -> Any:
        return given.reconstruct_operator(_in_form_of(operator, twin), pytree.tree_unflatten(tensors, form))

    if _accepts(given.reconstruct_operator, 1):
        return _C.Parametrisation(leaves, reconstruct_operator)
    return _C.parametrise(_operator(operator), leaves, reconstruct_from)


class _AlsoOnClass(Generic[Arguments, Figure]):
    """A method that may also be called on the class, which then makes an instance with the default GPU."""

    def __init__(self, method: Callable[Concatenate[Any, Arguments], Figure]) -> None:
        self._method = method

    def __get__(self, instance: Any, owner: type) -> Callable[Arguments, Figure]:
        if instance is not None:
            return self._method.__get__(instance)  # type: ignore[no-any-return]

        @functools.wraps(self._method)
        def call(*args: Any, **kwargs: Any) -> Figure:
            given_self = args and isinstance(args[0], owner)
            return self._method(*(args if given_self else (owner(), *args)), **kwargs)

        return call


def _with_operator(method: Callable[..., Figure]) -> Callable[..., Figure]:
    """Also takes jax_sn's form, in which the parametrisation is followed by the operator that it changes."""

    @functools.wraps(method)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Figure:
        if "operator" in kwargs:
            cls = kwargs.pop("cls", args[0] if args else self)
            args = (_parametrisation(cls, kwargs.pop("operator")),)
        elif len(args) > 1 and isinstance(args[1], (_C.LinearOperator, torch.Tensor)):
            args = (_parametrisation(*args[:2]), *args[2:])
        elif args and hasattr(self, "reconstruct_operator") and not hasattr(args[0], "reconstruct_operator"):
            args = (_parametrisation(self, args[0]), *args[1:])
        return method(self, *args, **kwargs)

    return call


class OperatorAnalysis(_C.OperatorAnalysis):
    """Memory from the virtual GPU and measured time. Override `make_vector` to apply to something other than ones.

    An operator also serves as a parametrisation, whose theta is its own parameters.
    """

    @_AlsoOnClass
    def analyze_memory(self, operator: Any, method: MethodLike = "mv") -> _C.OperatorMemory:
        return self._memory(_operator(operator), _method(method))

    @_AlsoOnClass
    def analyze_timing(
        self, operator: Any, method: MethodLike = "mv", n_samples: int = 100, ignore_n: int = 1
    ) -> _C.OperatorTiming:
        return self._timing(_operator(operator), _method(method), n_samples, ignore_n)

    @_AlsoOnClass
    @_with_operator
    def analyze_grad_memory(self, parametrisation: Any, method: MethodLike = "mv") -> WithGradient[_C.OperatorMemory]:
        return WithGradient(*self._grad_memory(_parametrisation(parametrisation), _method(method)))

    @_AlsoOnClass
    @_with_operator
    def analyze_grad_timing(
        self, parametrisation: Any, method: MethodLike = "mv", n_samples: int = 100, ignore_n: int = 1
    ) -> WithGradient[_C.OperatorTiming]:
        return WithGradient(*self._grad_timing(_parametrisation(parametrisation), _method(method), n_samples, ignore_n))

    @_AlsoOnClass
    def make_memory_parametrised_grad(
        self, parametrisation: Any = None, method: MethodLike = "mv", *, method_or_f: MethodLike | None = None
    ) -> Any:
        """A ParametrisedGrad. Given a method alone, it returns `analyze_grad_memory` with that method bound."""
        bound = method_or_f or parametrisation
        if (
            isinstance(bound, _C.LinearOperator)
            or hasattr(bound, "reconstruct_operator")
            or not (isinstance(bound, str) or callable(bound))
        ):
            return ParametrisedGrad(self._parametrised_grad(_parametrisation(parametrisation), _method(method)))
        _method(bound)  # An unknown name is refused now.

        def analyze(operator: Any, parametrisation_case: Any = None) -> WithGradient[_C.OperatorMemory]:
            given = [each for each in (parametrisation_case, operator) if each is not None]
            given.sort(key=lambda each: not hasattr(each, "reconstruct_operator"))
            return self.analyze_grad_memory(_parametrisation(*given), bound)

        return analyze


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
            torch.set_default_dtype(dtype.to_real())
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
