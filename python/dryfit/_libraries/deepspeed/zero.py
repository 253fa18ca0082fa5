"""ZeRO: where its steps end, and what its memory is for."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from dryfit import _C
from dryfit._hooks.patches import Patches
from dryfit._tensors import tensors_in
from dryfit._torch import Front
from dryfit._torch.packing import Packed

# The attributes of ZeRO's optimizers, by what they hold. The fp32 master weights count as the optimizer's.
_BUFFERS = {
    "parameters": ("bit16_groups_flat", "fp16_partitioned_groups_flat"),
    "gradients": (
        "grad_partitions_flat_buffer",
        "grads_in_partition",
        "averaged_gradients",
        "fp32_groups_gradients_flat",
    ),
    "optimizer": (
        *("single_partition_of_fp32_groups", "fp32_partitioned_groups_flat"),
        *("fp32_groups_flat_partition", "fp32_groups_flat"),
    ),
    "workspace": ("temp_grad_buffer_for_gpu_offload",),
}


@contextlib.contextmanager
def _untouched_host_buffers() -> Iterator[None]:
    """Offloading keeps 16 bytes a parameter on the host. Without contents, they take none of this machine's memory."""

    def make(make_empty: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device") or (args[0].device if args and torch.is_tensor(args[0]) else "cpu")
        if isinstance(device, int) or torch.device(device).type != "cpu":
            return original(*args, **kwargs)
        tensor = make_empty(*args, **kwargs)
        return tensor if _C.leave_without_contents(tensor) else original(*args, **kwargs)

    def unfilled(size: Any, fill_value: Any, *, dtype: Any = None, **kwargs: Any) -> Any:
        return empty(size, dtype=dtype or torch.tensor(fill_value).dtype, **kwargs)

    empty, empty_like = torch.empty, torch.empty_like
    makers = {"empty": empty, "zeros": empty, "full": unfilled, "empty_like": empty_like, "zeros_like": empty_like}
    with Patches() as patches:
        for name, make_empty in makers.items():
            patches.wrap(torch, name, functools.partial(make, make_empty))
        yield


def _label_buffers(front: Front, zero: Any) -> None:
    """ZeRO keeps the state in flat buffers of its own."""

    found = {category: [getattr(zero, name, None) for name in names] for category, names in _BUFFERS.items()}
    found["optimizer"].append(getattr(getattr(zero, "optimizer", zero), "state", None))
    for category, tensors in found.items():
        for tensor in tensors_in(tensors):
            front.gpu.label(tensor, getattr(_C.Category, category))


def initialise(front: Front, original: Any, engine: Any, /, *args: Any, **kwargs: Any) -> None:
    with _untouched_host_buffers():
        original(engine, *args, **kwargs)
    _label_buffers(front, engine.optimizer)


def backward(front: Front, original: Any, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _untouched_host_buffers() if engine.zero_use_cpu_optimizer() else contextlib.nullcontext():
        result = original(engine, *args, **kwargs)
    _label_buffers(front, engine.optimizer)
    return result


def update(front: Front, original: Any, engine: Any, /, *args: Any, **kwargs: Any) -> None:
    """ZeRO steps the optimizer once for each of its buffers, and gathers the weights afterwards."""
    with front.steps.one_update(engine.basic_optimizer), _untouched_host_buffers():
        original(engine, *args, **kwargs)
        _label_buffers(front, engine.optimizer)


def guard_saving(front: Front, module: Any) -> None:
    for name in ("save_checkpoint", "save_16bit_model"):
        front.savers.guard(module.DeepSpeedEngine, name, lambda *_, **__: True, lambda: True)


def follow_partitioned_parameters(front: Front, module: Any) -> None:

    def partitioned(parameter: Any) -> Packed | None:
        shard = getattr(parameter, "ds_tensor", None)
        return None if shard is None else Packed(parameter.ds_numel, [shard])

    def fetch(original: Any, coordinator: Any, current_submodule: Any, *args: Any, **kwargs: Any) -> None:
        original(coordinator, current_submodule, *args, **kwargs)
        for parameter in tensors_in(current_submodule._parameters):
            front.gpu.label(parameter, _C.Category.parameters)

    front.packing.readers.append(partitioned)
    front.patches.wrap(module.PartitionedParameterCoordinator, "fetch_sub_module", fetch)


def label_buckets(front: Front, original: Any, zero: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Gradients pass through these on their way to the other ranks, within backward."""
    for gradient in tensors_in([parameter.grad for parameter in args[:1]]):
        front.gpu.label(gradient, _C.Category.gradients)
    for buffer in tensors_in([bucket.buffer for bucket in zero.ipg_buckets.values()]):
        front.gpu.label(buffer, _C.Category.workspace)
    return original(zero, *args, **kwargs)
