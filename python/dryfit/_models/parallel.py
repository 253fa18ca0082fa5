"""--parallel: torch.distributed's own code, applied to a model as its manuals apply it."""

import fnmatch
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from dryfit._errors import UsageError
from dryfit._models.techniques import execute, find_blocks
from dryfit._tensors import modules_in, parameters_in


class Parallel(NamedTuple):
    call: Callable[..., Any]  # What a step calls in place of the model.
    assumption: str
    code: str = ""


def _ddp(module: nn.Module, _mesh: Any, _dtype: torch.dtype | None) -> Parallel:
    if not any(parameter.requires_grad for parameter in parameters_in(module).values()) or not module.training:
        return Parallel(module, "Without training, each GPU runs a copy of the model on its own.")
    wrapped = nn.parallel.DistributedDataParallel(module)
    return Parallel(wrapped.forward, "DDP has its default buckets, and reduces the gradients after every micro-batch.")


def _fsdp(module: nn.Module, _mesh: Any, dtype: torch.dtype | None) -> Parallel:
    blocks = find_blocks(module)
    chosen = {id(block) for block in blocks}
    names = [name for name, part in modules_in(module) if id(part) in chosen]
    parents = list(dict.fromkeys(name.rpartition(".")[0] for name in names))
    is_all_members = [id(child) for parent in parents for child in module.get_submodule(parent).children()] == list(
        map(id, blocks)
    )
    members = f"(b for name in {parents!r} for b in model.get_submodule(name).children())"
    setting = f", mp_policy=fsdp.MixedPrecisionPolicy({dtype}, torch.float32)" if dtype else ""
    code = (
        "from torch.distributed import fsdp\n"
        f"for part in (*{members if is_all_members else f'map(model.get_submodule, {names!r})'}, model):\n"
        f"    fsdp.fully_shard(part{setting})\n"
    )
    execute(code, module)
    computes = f", computes in {str(dtype).removeprefix('torch.')} and reduces in float32" if dtype else ""
    return Parallel(module, f"FSDP2 shards {len(blocks)} blocks and the rest as one more{computes}.", code)


def _tensor_parallel(module: Any, mesh: Any, _dtype: torch.dtype | None) -> Parallel:
    from torch.distributed.tensor import parallel

    config = getattr(module, "config", None)
    plan = getattr(config, "base_model_tp_plan", None) or {}
    styles = {"colwise": parallel.ColwiseParallel, "rowwise": parallel.RowwiseParallel}
    if not set(plan.values()) >= set(styles) or any("experts" in pattern for pattern in plan):
        raise UsageError(
            "--parallel tp needs a dense transformers model whose configuration has a plan of column and row splits. "
            "Apply parallelize_module in your own script, and use 'dryfit run --world-size'."
        )
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads  # type: ignore[union-attr]
    if heads % mesh.size():
        raise UsageError(f"The model's {heads} key-value heads cannot be split over {mesh.size()} GPUs. Use a divisor.")
    for name, part in list(module.base_model.named_modules()):
        for pattern, style in plan.items():
            if style in styles and isinstance(part, nn.Linear) and fnmatch.fnmatchcase(name, pattern):
                parallel.parallelize_module(part, mesh, styles[style](), src_data_rank=None)
    return Parallel(
        module, "Tensor parallelism splits the blocks' Linear layers. Embeddings, norms and the head stay whole."
    )


def parallelize(module: nn.Module, kind: str, mixed_dtype: torch.dtype | None) -> Parallel:
    from torch.distributed.device_mesh import init_device_mesh

    if dist.is_initialized():
        raise UsageError("--parallel needs a process group of its own. Call it before init_process_group.")
    dist.init_process_group()
    mesh = init_device_mesh("cuda", (dist.get_world_size(),))
    return {"ddp": _ddp, "fsdp": _fsdp, "tp": _tensor_parallel}[kind](module, mesh, mixed_dtype)
