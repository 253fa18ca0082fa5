"""flash-attn 2 and 3, whether installed, missing, or asked for as a kernel from the Hub.

host_code.py repeats its host code. Without a virtual driver, an installed package reaches that through compiled.py.
The other modules stand in for the package.
"""

import importlib
import re
import sys
import types
from typing import Any

from dryfit import _C, _errors, _rules
from dryfit._libraries.flash_attn.finder import Finder, fill
from dryfit._torch import Front

_ON_THE_HUB = re.compile(r"[\w.-]+/(?:vllm-)?flash[-_]att(?:n|ention)[-_]?([23]?)(?:-hopper)?")
_OPERATORS = ("dryfit_flash_attn::", "flash_attn::_flash_attn", "flash_attn_3::_flash_attn")


def stand_in_when_missing(front: Front, _torch: Any) -> None:

    finder: Any = Finder(front.gpu.assume)
    sys.meta_path.append(finder)
    front.patches.callback(finder.close)
    for prefix in _OPERATORS:
        _C.run_own_kernels(prefix)


def replace_compiled_module(front: Front, interface: Any) -> None:
    from dryfit._libraries.flash_attn import compiled

    names = ("flash_attn_gpu", "flash_attn_cuda", "flash_attn_3_gpu", "flash_attn_3_cuda")  # As its releases named it.
    found = [name for name in names if name in vars(interface)]
    if not found and not _errors.is_ours(interface.__file__):
        raise AttributeError(names[0])
    for name in found:
        ours: Any = compiled if interface.__package__ == "flash_attn" else compiled.VERSION_3
        real = getattr(interface, name)
        is_compiled = real is not None and not _errors.is_ours(getattr(real, "__file__", None) or "<frozen>")
        front.patches.set(
            interface, name, _Installed(front, real, ours) if is_compiled and _C.has_virtual_driver() else ours
        )


class _Installed:
    """The real host code runs on the virtual driver. Ours only tells its FLOPs."""

    def __init__(self, front: Front, real: Any, ours: Any) -> None:
        self._gpu, self._real, self._ours = front.gpu, real, ours

    def __getattr__(self, name: str) -> Any:
        from dryfit._libraries.flash_attn.host_code import last_work

        def call(*args: Any) -> Any:
            self._gpu.off_the_record(lambda: getattr(self._ours, name)(*args))
            with _rules.stated_work(last_work[0]):
                return real(*args)

        real = getattr(self._real, name)
        return call if hasattr(self._ours, name) else real


def serve_torch(front: Front, module: Any) -> None:
    """After activate_flash_attention_impl("FA3"), torch's attention calls the compiled kernels directly."""

    def load_kernels(_original: Any, _module_path: str) -> None:
        from torch.nn.attention import restore_flash_attention_impl

        from dryfit._libraries.flash_attn.compiled import VERSION_3

        require(3)
        front.patches.update(module, _FA3_CUDA_FWD=VERSION_3.fwd, _FA3_CUDA_BWD=VERSION_3.bwd)
        front.patches.callback(restore_flash_attention_impl, _raise_warn=False)

    front.patches.wrap(module, "_fa3_import_module", load_kernels)


def serve_varying_lengths(front: Front, module: Any) -> None:

    def stand_in(name: str) -> dict[None, Any]:
        # Many programs import torch's module and never call it.
        return {None: lambda *args: getattr(importlib.import_module(f"{__name__}.varlen"), name)(*args)}

    front.patches.set(module._varlen_attn, "_backend_fns", stand_in("forward"))
    front.patches.set(module._varlen_attn_backward, "_backend_fns", stand_in("backward"))
    _C.run_own_kernels("torch_attn::")


def hub_kernel(repository: str) -> types.ModuleType | None:
    """The stand-in for this repository of the Hub, if it is a build of flash-attn."""

    if not (match := _ON_THE_HUB.fullmatch(repository)):
        return None
    kernel: Any = fill(types.ModuleType(repository), f"flash_attn.version{match[1] or 2}")
    kernel.flash_attn_interface = kernel
    return kernel  # type: ignore[no-any-return]


def require(version: int) -> None:
    """Imports the package, or its stand-in, for a library that has been told to use it."""

    finder = next(each for each in sys.meta_path if isinstance(each, Finder))
    was_needed, finder.is_needed = finder.is_needed, True
    try:
        importlib.import_module("flash_attn" if version == 2 else "flash_attn_interface")
    finally:
        finder.is_needed = was_needed
