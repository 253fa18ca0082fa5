"""Tells weights from data in a file of tensors. In doubt they are data, which costs only time and memory."""

import os
import re
from collections.abc import Mapping
from typing import Any

_LARGE_BYTES = 64 << 20
# The names under which transformers, diffusers, peft and timm save and look for a model, or a shard of one.
_MODEL_FILE = re.compile(r"((\w+_)?model([.-].*)?\.safetensors|(\w+_)?pytorch_model([.-].*)?\.bin)")


def is_large(path: Any) -> bool:
    return isinstance(path, str | os.PathLike) and os.path.isfile(path) and os.path.getsize(path) >= _LARGE_BYTES


def weights_among(path: Any, sizes: Mapping[str, int]) -> set[str]:
    """Of tensors with these names and sizes: all in a model's file, or else the layers' weights in a state dict."""
    if _MODEL_FILE.fullmatch(os.path.basename(path)):
        return set(sizes)
    weights = {name for name in sizes if name.endswith(".weight")}
    return weights if 2 * sum(sizes[name] for name in weights) > sum(sizes.values()) else set()
