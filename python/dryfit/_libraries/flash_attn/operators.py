"""The two operators under the stand-in packages. They have fake kernels, so that torch.compile can trace them.

Packed arguments stay packed, as their gradient is one tensor: without `v`, `k` holds both; without `k`, `q` all three.
"""

from typing import Any

import torch
from torch import Tensor

from dryfit._libraries.flash_attn.host_code import Attention, log_sums_for, output_for

_SETTINGS = (
    "Tensor? offsets_q, Tensor? offsets_k, SymInt longest_q, SymInt longest_k, int version, bool causal, SymInt left, "
    "SymInt right, float dropout, bool deterministic"
)


def _unpacked(q: Tensor, k: Tensor | None = None, v: Tensor | None = None) -> list[Tensor]:
    if k is None:
        return list(q.unbind(-3))
    return [q, *k.unbind(-3)] if v is None else [q, k, v]


def _dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _attention(packed: tuple[Any, ...], settings: tuple[Any, ...]) -> Attention:
    offsets_q, offsets_k, longest_q, longest_k, version, causal, left, right, *_ = settings
    q, k, v = map(_dense_rows, _unpacked(*packed))
    return Attention(version, q, k, v, causal, left, right, offsets_q, offsets_k, longest_q, longest_k)


def _random_state(q: Tensor, version: int) -> Tensor:
    return q.new_empty(2 if version == 2 else 0, dtype=torch.int64)


def _gradients_like(packed: tuple[Any, ...]) -> list[Tensor]:
    return [torch.empty_like(tensor) for tensor in packed if tensor is not None]


@torch.library.custom_op(
    "dryfit_flash_attn::forward",
    mutates_args=(),
    schema=f"(Tensor q, Tensor? k, Tensor? v, {_SETTINGS}) -> (Tensor, Tensor, Tensor)",
)
def forward(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    attention = _attention(args[:3], args[3:])
    return *attention.forward(dropout=args[-2]), _random_state(args[0], attention.version)


@forward.register_fake
def _(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    q, _, v = map(_dense_rows, _unpacked(*args[:3]))
    return output_for(args[7], q, v), log_sums_for(q), _random_state(q, args[7])


@torch.library.custom_op(
    "dryfit_flash_attn::backward",
    mutates_args=(),
    schema=f"(Tensor dout, Tensor out, Tensor log_sums, Tensor q, Tensor? k, Tensor? v, {_SETTINGS}) -> Tensor[]",
)
def _backward(*args: Any) -> list[Tensor]:
    gradients = _gradients_like(args[3:6])
    dout = _dense_rows(args[0])
    _attention(args[3:6], args[6:]).backward(dout, args[1], _unpacked(*gradients), deterministic=args[-1])
    return gradients


_backward.register_fake(lambda *args: _gradients_like(args[3:6]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(output[2], *output[:2], *inputs[:5])
    ctx.settings = inputs[5:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dout: Tensor, *_unused: Any) -> tuple[Tensor | None, ...]:
    gradients = _backward(dout, *ctx.saved_tensors[1:], *ctx.settings)
    return *gradients, *[None] * (5 + len(ctx.settings) - len(gradients))


forward.register_autograd(_differentiate, setup_context=_save)
