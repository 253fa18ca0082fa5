"""The two operators behind torch.nn.attention.varlen, whose kernels are torch's copy of FlashAttention."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import current_flash_attention_impl

from dryfit._libraries.flash_attn.host_code import Attention


def _attention(tensors: tuple[Tensor, ...], lengths: tuple[Any, ...], causal: bool, window: Any) -> Attention:
    version = 3 if current_flash_attention_impl() == "FA3" else 2
    query, key, value = tensors
    left, right = window or (-1, -1)
    return Attention(version, query, key, value, causal, left, right, *lengths)


def forward(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    causal, _scale, window, *_ = *args[7:], None, None, None  # Arguments that have their defaults are left out.
    out, log_sums = _attention(args[:3], args[3:7], bool(causal), window).forward()
    return out, log_sums, out.new_empty(2, dtype=torch.uint64)


def backward(*args: Any) -> tuple[Tensor, ...]:
    window = args[13] if len(args) > 13 else None
    gradients = [torch.empty_like(each) for each in args[1:4]]
    deterministic = torch.are_deterministic_algorithms_enabled()
    _attention(args[1:4], args[6:10], args[10], window).backward(args[0], args[4], gradients, deterministic)
    return tuple(gradients)
