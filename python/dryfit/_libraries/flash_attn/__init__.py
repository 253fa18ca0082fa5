"""flash-attn 2 and 3, whether installed, missing, or asked for as a kernel from the Hub.

kernels.py repeats its host code. An installed package reaches that through compiled.py. The other modules stand in
for the package.
"""

from __future__ import annotations

import importlib
import re
import sys
import types
from typing import TYPE_CHECKING, Any

from dryfit._libraries import Library

if TYPE_CHECKING:
    from dryfit._torch import Front

library = Library("flash_attn", newest_known="2.8")

_ON_THE_HUB = re.compile(r"[\w.-]+/(?:vllm-)?flash[-_]att(?:n|ention)[-_]?([23]?)(?:-hopper)?")
_OPERATORS = ("dryfit_flash_attn::", "flash_attn::_flash_attn", "flash_attn_3::_flash_attn")


@library.on_gpu("torch")
def _stand_in_when_missing(front: Front, _torch: Any) -> None:
    from dryfit import _C
    from dryfit._libraries.flash_attn.finder import Finder

    finder: Any = Finder(front.gpu.assume)
    sys.meta_path.append(finder)
    front.patches.callback(finder.close)
    for prefix in _OPERATORS:
        _C.run_own_kernels(prefix)


def _replace_compiled_module(front: Front, interface: Any, version: int) -> None:
    from dryfit._libraries.flash_attn import compiled

    names = ("flash_attn_gpu", "flash_attn_cuda", "flash_attn_3_gpu", "flash_attn_3_cuda")  # As its releases named it.
    for name in filter(vars(interface).__contains__, names):
        front.patches.set(interface, name, compiled if version == 2 else compiled.VERSION_3)


library.on_gpu("flash_attn.flash_attn_interface")(lambda front, module: _replace_compiled_module(front, module, 2))
library.on_gpu("flash_attn_interface")(lambda front, module: _replace_compiled_module(front, module, 3))
library.on_gpu("flash_attn_3.flash_attn_interface")(lambda front, module: _replace_compiled_module(front, module, 3))


@library.on_gpu("torch.nn.attention._fa3")
def _serve_torchs_own_attention(front: Front, module: Any) -> None:
    """After activate_flash_attention_impl("FA3"), torch's attention calls the compiled kernels directly."""

    def load_kernels(_original: Any, _module_path: str) -> None:
        from torch.nn.attention import restore_flash_attention_impl

        from dryfit._libraries.flash_attn.compiled import VERSION_3

        require(3)
        front.patches.update(module, _FA3_CUDA_FWD=VERSION_3.fwd, _FA3_CUDA_BWD=VERSION_3.bwd)
        front.patches.callback(restore_flash_attention_impl, _raise_warn=False)

    front.patches.wrap(module, "_fa3_import_module", load_kernels)


@library.on_gpu("torch.nn.attention.varlen")
def _serve_torchs_varying_lengths(front: Front, module: Any) -> None:
    from dryfit import _C

    def stand_in(name: str) -> dict[None, Any]:
        # Many programs import torch's module and never call it.
        return {None: lambda *args: getattr(importlib.import_module(f"{__name__}.varlen"), name)(*args)}

    front.patches.set(module._varlen_attn, "_backend_fns", stand_in("forward"))
    front.patches.set(module._varlen_attn_backward, "_backend_fns", stand_in("backward"))
    _C.run_own_kernels("torch_attn::")


def hub_kernel(repository: str) -> types.ModuleType | None:
    """The stand-in for this repository of the Hub, if it is a build of flash-attn."""
    from dryfit._libraries.flash_attn.finder import fill

    if not (match := _ON_THE_HUB.fullmatch(repository)):
        return None
    kernel: Any = fill(types.ModuleType(repository), f"version{match[1] or 2}")
    kernel.flash_attn_interface = kernel
    return kernel  # type: ignore[no-any-return]


def require(version: int) -> None:
    """Imports the package, or its stand-in, for a library that has been told to use it."""
    from dryfit._libraries.flash_attn.finder import Finder

    finder = next(each for each in sys.meta_path if isinstance(each, Finder))
    was_needed, finder.is_needed = finder.is_needed, True
    try:
        importlib.import_module("flash_attn" if version == 2 else "flash_attn_interface")
    finally:
        finder.is_needed = was_needed
