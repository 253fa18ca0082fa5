"""Transformer Engine runs as it is, on the virtual driver. Only cuDNN's graphs do not show their FLOPs."""

import inspect
from typing import Any

from dryfit import _C, _rules
from dryfit._torch import Front


def count_attention(_front: Front, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    call.apply_defaults()
    given, is_backward = call.arguments, original.__name__.endswith("bwd")
    width, queries, keys = given["q"].size(-1), given["max_seqlen_q"], given["max_seqlen_kv"]
    rows = given["q"].size().numel() // width  # Of all heads and sequences.
    window = given["window_size"][0]
    keys = keys if window < 0 else min(keys, window)
    work = _C.Work(
        kind="attention",
        dtype=given["fake_dtype"],
        matrix=(max(rows // queries, 1), queries, keys, width),
        flops=(2 if is_backward else 1) * 2 * rows * keys * (width + given["v"].size(-1)),
    )
    work.causal = "causal" in given["attn_mask_type"] and window < 0
    work.backward, work.by_cudnn, work.checked = is_backward, True, True
    with _rules.stated_work(work):
        return original(*args, **kwargs)
