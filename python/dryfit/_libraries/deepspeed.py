"""DeepSpeed: its launcher starts one rank, ZeRO's real code runs, and its optimizers' extensions are stood in for."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import re
import sys
import types
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from dryfit._errors import Error
from dryfit._hooks import launchers
from dryfit._hooks.patches import Patches
from dryfit._libraries import Library

if TYPE_CHECKING:
    from dryfit._hooks.process import Process
    from dryfit._torch import Front

library = Library("deepspeed", newest_known="0.20")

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


def _gpus_of_each_node(runner: Any, options: Any) -> list[int]:
    import torch

    nodes = runner.fetch_hostfile(options.hostfile)
    if not nodes:
        # This machine is taken to have whichever GPUs the options name.
        named = [int(number) + 1 for number in re.findall(r"\d+", options.include.partition(":")[2])]
        visible = len(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))
        nodes = {"localhost": max(options.num_gpus, visible, torch.cuda.device_count(), *named)}
    chosen = runner.parse_inclusion_exclusion(nodes, options.include, options.exclude)
    counts = [options.num_gpus if options.num_gpus > 0 else len(gpus) for gpus in chosen.values()]
    return counts if options.num_nodes <= 0 else (counts * options.num_nodes)[: options.num_nodes]


@library.in_command("deepspeed.launcher.runner")
def _start_one_rank(process: Process, module: Any) -> None:
    def main(original: Any, args: Any = None) -> None:
        if not process.is_virtual:
            original(args)
            return
        options = module.parse_args(args)
        python = [] if options.no_python else [sys.executable, "-u", *(["-m"] if options.module else [])]

        def words_for(local_rank: int) -> list[str]:
            rank_option = [] if options.no_local_rank else [f"--local_rank={local_rank}"]
            return [*python, options.user_script, *rank_option, *options.user_args]

        counts = _gpus_of_each_node(module, options)
        os.environ.update(LOCAL_SIZE=str(counts[0]), CROSS_RANK="0", CROSS_SIZE=str(len(counts)))
        launchers.run_one_rank(process, sum(counts), counts[0], words_for)

    process.patches.wrap(module, "main", main)


def _nothing(*_args: Any, **_kwargs: Any) -> None:
    pass


def _fused_optimizers() -> dict[str, Any]:
    from dryfit._rules import record_kernel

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
    from dryfit import _C
    from dryfit._tensors import tensors_in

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


@library.on_gpu("deepspeed.ops.op_builder.builder")
def _compile_nothing(front: Front, module: Any) -> None:
    extensions = _fused_optimizers() | _host_optimizers()

    def load(_original: Any, builder: Any, *_args: Any, **_kwargs: Any) -> Any:
        if builder.name not in extensions:
            raise Error(
                f"DeepSpeed would compile its extension {builder.name}, which the virtual GPU cannot run. It has ZeRO "
                "with the fused and CPU optimizers; leave NVMe, quantized collectives and fused layers out of the "
                "configuration."
            )
        return extensions[builder.name]

    front.patches.wrap(module.OpBuilder, "load", load)
    front.patches.wrap(module, "probe_is_compatible", lambda _probe, builder, *_: builder.name in extensions)


@library.on_gpu("deepspeed")
def _forget_other_devices(front: Front, module: Any) -> None:
    """It remembers the kind of device that it first found, and its process groups."""
    for name in ("accelerator.real_accelerator", "comm.comm", "comm", "utils.groups"):
        front.patches.undo_changes_to(f"deepspeed.{name}")
    if module.get_accelerator().device_name() != "cuda":
        accelerator = importlib.import_module("deepspeed.accelerator.cuda_accelerator").CUDA_Accelerator()
        module.accelerator.set_accelerator(accelerator)


@library.on_gpu("deepspeed.accelerator.cuda_accelerator")
def _keep_from_the_driver(front: Front, module: Any) -> None:
    front.patches.wrap(module.CUDA_Accelerator, "_init_pynvml", _nothing)
    front.patches.set(module, "pynvml", None)


@library.on_gpu("deepspeed.accelerator.cuda_accelerator")
def _keep_back_pressure(front: Front, module: Any) -> None:
    """ZeRO-3 waits for its oldest gather or reduction if a few are unfinished, and that frees their memory. The
    virtual GPU's events always seem finished, so it would never wait."""
    import torch

    from dryfit._torch.streams import Event

    class PendingEvent(Event):
        is_done = False
        computing: Event | None = None

        def record(self, stream: Any = None) -> None:
            super().record(stream)
            self.is_done, self.computing = False, Event()
            self.computing.record(torch.cuda.default_stream())

        def query(self) -> bool:
            return self.is_done or not sys._getframe(1).f_globals["__name__"].startswith("deepspeed.runtime.zero")

        def synchronize(self) -> None:
            super().synchronize()
            if self.computing is not None:
                front.gpu.assume("When DeepSpeed has waited for a transfer, the layers queued before it have run too.")
                self.computing.synchronize()
            self.is_done = True

    front.patches.set(module.CUDA_Accelerator, "Event", property(lambda _accelerator: PendingEvent))


@contextlib.contextmanager
def _untouched_host_buffers() -> Iterator[None]:
    """Offloading keeps 16 bytes a parameter on the host. Without contents, they take none of this machine's memory."""
    import torch

    from dryfit import _C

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
    from dryfit import _C
    from dryfit._tensors import tensors_in

    found = {category: [getattr(zero, name, None) for name in names] for category, names in _BUFFERS.items()}
    found["optimizer"].append(getattr(getattr(zero, "optimizer", zero), "state", None))
    for category, tensors in found.items():
        for tensor in tensors_in(tensors):
            front.gpu.label(tensor, getattr(_C.Category, category))


@library.on_gpu("deepspeed.runtime.engine")
def _follow_the_engine(front: Front, module: Any) -> None:
    def initialise(original: Any, engine: Any, *args: Any, **kwargs: Any) -> None:
        with _untouched_host_buffers():
            original(engine, *args, **kwargs)
        _label_buffers(front, engine.optimizer)

    def backward(original: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
        with _untouched_host_buffers() if engine.zero_use_cpu_optimizer() else contextlib.nullcontext():
            result = original(engine, *args, **kwargs)
        _label_buffers(front, engine.optimizer)
        return result

    def update(original: Any, engine: Any, *args: Any, **kwargs: Any) -> None:
        """ZeRO steps the optimizer once for each of its buffers, and gathers the weights afterwards."""
        with front.steps.one_update(engine.basic_optimizer), _untouched_host_buffers():
            original(engine, *args, **kwargs)
            _label_buffers(front, engine.optimizer)

    engine = module.DeepSpeedEngine
    for name, wrapper in (("__init__", initialise), ("backward", backward), ("_take_model_step", update)):
        front.patches.wrap(engine, name, wrapper)
    for name in ("save_checkpoint", "save_16bit_model"):
        front.savers.guard(engine, name, lambda *_, **__: True, lambda: True)


@library.on_gpu("deepspeed.runtime.zero.partitioned_param_coordinator")
def _follow_partitioned_parameters(front: Front, module: Any) -> None:
    from dryfit import _C
    from dryfit._torch.packing import Packed

    def partitioned(parameter: Any) -> Packed | None:
        shard = getattr(parameter, "ds_tensor", None)
        return None if shard is None else Packed(parameter.ds_numel, [shard])

    def fetch(original: Any, coordinator: Any, current_submodule: Any, *args: Any, **kwargs: Any) -> None:
        original(coordinator, current_submodule, *args, **kwargs)
        for parameter in current_submodule.parameters(recurse=False):
            front.gpu.label(parameter, _C.Category.parameters)

    front.packing.readers.append(partitioned)
    front.patches.wrap(module.PartitionedParameterCoordinator, "fetch_sub_module", fetch)


def _label_buckets(front: Front, owner: Any) -> None:
    """Gradients pass through these on their way to the other ranks, within backward."""
    from dryfit import _C
    from dryfit._tensors import tensors_in

    def reduce(original: Any, zero: Any, *args: Any, **kwargs: Any) -> Any:
        for gradient in tensors_in([parameter.grad for parameter in args[:1]]):
            front.gpu.label(gradient, _C.Category.gradients)
        for buffer in tensors_in([bucket.buffer for bucket in zero.ipg_buckets.values()]):
            front.gpu.label(buffer, _C.Category.workspace)
        return original(zero, *args, **kwargs)

    front.patches.wrap(owner, "reduce_independent_p_g_buckets_and_remove_grads", reduce)


library.on_gpu("deepspeed.runtime.zero.stage_1_and_2")(
    lambda front, module: _label_buckets(front, module.DeepSpeedZeroOptimizer)
)
library.on_gpu("deepspeed.runtime.zero.stage3")(
    lambda front, module: _label_buckets(front, module.DeepSpeedZeroOptimizer_Stage3)
)
