"""Stands in for flash_attn.bert_padding, which takes the padding out of a batch and puts it back."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


class _TakeRows(torch.autograd.Function):
    """Indexing would do, but its backward sorts the indices, with scratch memory that the real one does not take."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, indices: Tensor) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.rows = len(tensor)
        return tensor.index_select(0, indices)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return index_put_first_axis(gradient, ctx.saved_tensors[0], ctx.rows), None


def index_first_axis(tensor: Tensor, indices: Tensor) -> Any:
    return _TakeRows.apply(tensor, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, rows: int) -> Any:
    return _PutRows.apply(values, indices, rows)


class _PutRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, indices: Tensor, rows: int) -> Tensor:
        ctx.save_for_backward(indices)
        return values.new_zeros(rows, *values.shape[1:]).index_copy_(0, indices, values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, ctx.saved_tensors[0]), None, None


def unpad_input(hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None) -> tuple[Any, ...]:
    kept = attention_mask if unused_mask is None else attention_mask + unused_mask
    lengths = kept.sum(-1, dtype=torch.int32)
    indices = kept.flatten().nonzero().flatten()
    offsets = functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    used = attention_mask.sum(-1, dtype=torch.int32)
    return index_first_axis(hidden_states.flatten(0, 1), indices), indices, offsets, lengths.max().item(), used


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Any:
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))
