"""What an installed flash-attn calls in place of its compiled modules. The arguments are in the order of their C++."""

import types
from typing import Any

import torch
from torch import Tensor

from dryfit._libraries.flash_attn.host_code import Attention, attend_to_cache


def _forward_2(attention: Attention, out: Tensor | None, dropout: float, returns_scores: bool) -> list[Tensor]:
    out, log_sums = attention.forward(dropout, out)
    lengths = [-(-length // 128) * 128 for length in (attention.longest_q, attention.longest_k)]
    scores = out.new_empty((attention.batch, attention.heads, *lengths) if returns_scores else (0,))
    return [out, log_sums, scores, out.new_empty(2, dtype=torch.int64)]


def _backward(attention: Attention, tensors: tuple[Any, ...], deterministic: bool) -> tuple[list[Tensor], Tensor]:
    dout, q, k, v, out, _, *given = tensors
    gradients = [torch.empty_like(like) if each is None else each for each, like in zip(given, (q, k, v), strict=True)]
    return gradients, attention.backward(dout, out, gradients, deterministic)


def fwd(*args: Any) -> list[Tensor]:
    q, k, v, out, _alibi, dropout, _scale, causal, left, right, _softcap, returns_scores, *_ = args
    return _forward_2(Attention(2, q, k, v, causal, left, right), out, dropout, returns_scores)


def varlen_fwd(*args: Any) -> list[Tensor]:
    q, k, v, out, offsets_q, offsets_k, _used, _left_padding, _pages, _alibi, longest_q, longest_k = args[:12]
    dropout, _scale, _zeroes, causal, left, right, _softcap, returns_scores, *_ = args[12:]
    attention = Attention(2, q, k, v, causal, left, right, offsets_q, offsets_k, longest_q, longest_k)
    return _forward_2(attention, out, dropout, returns_scores)


def bwd(*args: Any) -> list[Tensor]:
    _alibi, _dropout, _scale, causal, left, right, _softcap, deterministic, *_ = args[9:]
    q, k, v = args[1:4]
    gradients, sums = _backward(Attention(2, q, k, v, causal, left, right), args[:9], deterministic)
    return [*gradients, sums]


def varlen_bwd(*args: Any) -> list[Tensor]:
    offsets_q, offsets_k, _alibi, longest_q, longest_k, _dropout, _scale, _zeroes = args[9:17]
    causal, left, right, _softcap, deterministic, *_ = args[17:]
    q, k, v = args[1:4]
    attention = Attention(2, q, k, v, causal, left, right, offsets_q, offsets_k, longest_q, longest_k)
    gradients, sums = _backward(attention, args[:9], deterministic)
    return [*gradients, sums]


def fwd_kvcache(*args: Any) -> tuple[Tensor, Tensor]:
    q, k_cache, v_cache, k, _v, filled, _cos, _sin, _rows, _left_padding, pages, _alibi, _out, _scale = args[:14]
    causal, left, right, *_ = args[14:]
    return attend_to_cache(2, q, (k_cache, v_cache), k, filled, pages, causal, (left, right))


def _forward_3(*args: Any) -> tuple[Tensor, Tensor, None, None]:
    q, k, v, new, _v, _qv, out, offsets_q, offsets_k, _offsets_new, _used_q, used_k, longest_q, longest_k = args[:14]
    pages, causal, left, right = args[14], *args[25:28]
    if offsets_q is None and (used_k is not None or pages is not None):
        return *attend_to_cache(3, q, (k, v), new, used_k, pages, causal, (left, right)), None, None
    attention = Attention(3, q, k, v, causal, left, right, offsets_q, offsets_k, longest_q, longest_k)
    return *attention.forward(out=out), None, None


def _backward_3(*args: Any) -> list[Tensor]:
    offsets_q, offsets_k, _used_q, _used_k, longest_q, longest_k, _scale, causal, left, right = args[9:19]
    q, k, v = args[1:4]
    attention = Attention(3, q, k, v, causal, left, right, offsets_q, offsets_k, longest_q, longest_k)
    return [_backward(attention, args[:9], deterministic=False)[1]]


VERSION_3 = types.SimpleNamespace(fwd=_forward_3, bwd=_backward_3)
