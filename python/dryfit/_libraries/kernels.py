"""Hugging Face's `kernels`: builds of flash-attn are stood in for, and not downloaded."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from dryfit._libraries import Library, flash_attn

if TYPE_CHECKING:
    from dryfit._torch import Front

library = Library("kernels", newest_known="0.19")


def stand_in_for_flash_attn(front: Front, owner: Any) -> None:
    """Patches `get_kernel` of this module."""

    def get_kernel(original: Any, *args: Any, **kwargs: Any) -> Any:
        repository = args[0] if args else kwargs.get("repo_id", "")
        if (kernel := flash_attn.hub_kernel(repository)) is None:
            return original(*args, **kwargs)
        front.gpu.assume(f"The Hub has a build of {repository} for the real machine. dryfit stood in for it.")
        return kernel

    front.patches.wrap(owner, "get_kernel", get_kernel)


@library.on_gpu("kernels")
def _stand_in(front: Front, module: Any) -> None:
    def has_kernel(original: Any, repo_id: str, *args: Any, **kwargs: Any) -> Any:
        return flash_attn.hub_kernel(repo_id) is not None or original(repo_id, *args, **kwargs)

    stand_in_for_flash_attn(front, module)
    front.patches.wrap(module, "has_kernel", has_kernel)
