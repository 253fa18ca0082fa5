"""The choices that Inductor makes by timing real kernels. Here the time model makes them."""

from collections.abc import Callable
from typing import Any

from torch._inductor import select_algorithm
from torch._inductor.fx_passes import pad_mm

from dryfit import _C
from dryfit._hooks.patches import Patches


def _milliseconds(work: Callable[[], Any]) -> float:
    return 1000 * _C.rehearse(work)


def install(patches: Patches, gpu: _C.VirtualGpu) -> None:
    def select(original: Callable[..., Any], cache: Any, name: str, choices: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(choices := [choice for choice in choices if choice is not None]) > 1:
            gpu.assume_throughout(
                "Where Inductor would tune a kernel, it takes cuBLAS, cuDNN or its first template: the time model "
                "cannot tell them apart."
            )
        library = [choice for choice in choices if isinstance(choice, select_algorithm.ExternKernelCaller)]
        return original(cache, name, (library or choices)[:1], *args, **kwargs)

    patches.wrap(select_algorithm.AlgorithmSelectorCache, "__call__", select)
    patches.wrap(pad_mm, "get_do_bench", lambda *_, **__: _milliseconds)
