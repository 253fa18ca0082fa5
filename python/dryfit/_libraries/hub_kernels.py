"""Hugging Face's `kernels`: builds of flash-attn are stood in for, and not downloaded."""

from typing import Any

from dryfit._libraries import flash_attn
from dryfit._torch import Front


def get_kernel(front: Front, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    repository = args[0] if args else kwargs.get("repo_id", "")
    if (kernel := flash_attn.hub_kernel(repository)) is None:
        return original(*args, **kwargs)
    front.gpu.assume(f"The Hub has a build of {repository} for the real machine. dryfit stood in for it.")
    return kernel


def has_kernel(_front: Front, original: Any, /, repo_id: str, *args: Any, **kwargs: Any) -> Any:
    return flash_attn.hub_kernel(repo_id) is not None or original(repo_id, *args, **kwargs)
