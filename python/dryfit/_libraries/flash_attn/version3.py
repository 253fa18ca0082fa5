"""Stands in for flash_attn_interface, which is FlashAttention-3. `s_aux` is from the build that transformers uses."""

from typing import Any

from torch import Tensor

from dryfit._libraries.flash_attn import host_code, operators

__version__ = "3.0.0"
_WHOLE = (-1, -1)
_EVEN = (None, None, 0, 0)


def _attend(
    packed: tuple[Tensor | None, ...],
    lengths: tuple[Any, ...],
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = _WHOLE,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    s_aux: Tensor | None = None,
) -> Any:
    left, right = window_size
    out, log_sums, _ = operators.forward(*packed, *lengths, 3, causal, left, right, 0.0, deterministic)
    return (out, log_sums) if return_attn_probs else out


def flash_attn_func(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
    return _attend((q, k, v), _EVEN, *args, **kwargs)


def flash_attn_qkvpacked_func(
    qkv: Tensor, softmax_scale: float | None = None, causal: bool = False, num_heads_q: int | None = None, **kwargs: Any
) -> Any:
    if qkv.dim() == 5 or num_heads_q is None:
        return _attend((qkv, None, None), _EVEN, softmax_scale, causal, **kwargs)
    shared = (qkv.shape[2] - num_heads_q) // 2
    return _attend(qkv.split([num_heads_q, shared, shared], 2), _EVEN, softmax_scale, causal, **kwargs)


# transformers reads the names in the next two signatures, to learn what the installed release can do.
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    *,
    window_size: tuple[int, int] = _WHOLE,
    softcap: float = 0.0,
    deterministic: bool = False,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    lengths = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return _attend((q, k, v), lengths, softmax_scale, causal, window_size=window_size, **kwargs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    cache_seqlens: Tensor | int | None = None,
    page_table: Tensor | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = _WHOLE,
    softcap: float = 0.0,
    return_softmax_lse: bool = False,
    **_settings: Any,
) -> Any:
    results = host_code.attend_to_cache(3, q, (k_cache, v_cache), k, cache_seqlens, page_table, causal, window_size)
    return results if return_softmax_lse else results[0]
