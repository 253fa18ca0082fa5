"""Stands in for the optimizers that DeepSpeed would compile."""

import functools
import types
from typing import Any

from dryfit import _C
from dryfit._errors import Error
from dryfit._rules import record_kernel
from dryfit._tensors import tensors_in
from dryfit._torch import Front


def _nothing(*_args: Any, **_kwargs: Any) -> None:
    pass


def _fused_optimizers() -> dict[str, Any]:

    def multi_tensor(name: str, _chunk: int, _overflowed: Any, lists: list[list[Any]], *_settings: Any) -> None:
        record_kernel(f"deepspeed::{name}", lists, lists[1:], kind="multi_tensor")  # The gradients come first.

    def lamb(parameter: Any, copy: Any, mean: Any, squares: Any, gradient: Any, *_settings: Any) -> Any:
        _partial_norms = [mean.new_empty(512) for _ in range(2)]
        ratio, state = mean.new_empty(1), [parameter, mean, squares]
        record_kernel("deepspeed::lamb", [gradient, *state, *state], [*state, copy, ratio], kind="multi_tensor")
        return ratio

    return {
        "fused_adam": types.SimpleNamespace(multi_tensor_adam=functools.partial(multi_tensor, "adam")),
        "fused_lion": types.SimpleNamespace(multi_tensor_lion=functools.partial(multi_tensor, "lion")),
        "fused_lamb": types.SimpleNamespace(lamb=lamb),
    }


def _host_optimizers() -> dict[str, Any]:

    def update(*arguments: Any) -> None:
        tensors = list(tensors_in(arguments))
        for tensor in tensors:
            _C.leave_without_contents(tensor, True)
        # All are read, and all but the gradient, which comes second, are written back.
        moved = 2 * sum(tensor.nbytes for tensor in tensors) - sum(tensor.nbytes for tensor in tensors[1:2])
        _C.record_host_work("deepspeed::cpu_optimizer", moved)

    def optimizer(name: str, **more: Any) -> Any:
        own = {f"create_{name}": _nothing, f"destroy_{name}": _nothing, f"{name}_update": update}
        return types.SimpleNamespace(**own, **more)

    adam = dict.fromkeys(("adam_update_scaled", "adam_update_scaled_copy", "adam_rollback"), update)
    abilities = dict.fromkeys(("adam_copy_supported", "adam_grad_scale_supported"), lambda: True)
    return {
        "cpu_adam": optimizer("adam", **adam, **abilities, adam_block_numel=lambda: 128),
        "cpu_lion": optimizer("lion"),
        "cpu_adagrad": optimizer("adagrad"),
    }


_EXTENSIONS = _fused_optimizers() | _host_optimizers()


def load(_front: Front, _original: Any, builder: Any, /, *_args: Any, **_kwargs: Any) -> Any:
    if builder.name not in _EXTENSIONS:
        raise Error(
            f"DeepSpeed would compile its extension {builder.name}, which the virtual GPU cannot run. It has ZeRO "
            "with the fused and CPU optimizers; leave NVMe, quantized collectives and fused layers out of the "
            "configuration."
        )
    return _EXTENSIONS[builder.name]


def is_compatible(_front: Front, _original: Any, builder: Any, /, *_args: Any) -> bool:
    return builder.name in _EXTENSIONS
