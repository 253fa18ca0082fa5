"""Runs Inductor for the virtual GPU, and falls back on eager code where it fails."""

import contextlib
import functools
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._dynamo
from torch._dynamo import device_interface, exc
from torch._inductor import async_compile, compile_fx, config
from torch.utils import _pytree as pytree

from dryfit import _C, _errors
from dryfit._hooks.patches import Patches
from dryfit._torch.compiling import caches, choices, fused, origins
from dryfit._torch.modules import ModuleTracker

_QUIET_SECONDS = 2
_ASSUMED = (
    "torch.compile's caches are warm: a first real run tunes its kernels, which briefly takes more memory. "
    "Layer outputs are not counted inside compiled code."
)
# Each of these would compile or time real kernels, or change only how the same kernels are launched.
_SETTINGS = {
    "compile_threads": 1,
    "cpp_wrapper": False,
    "benchmark_fusion": False,
    "benchmark_combo_kernel": False,
    "bundle_triton_into_fx_graph_cache": False,
    "fx_graph_remote_cache": False,
    "triton.autotune_at_compile_time": False,
    "triton.multi_kernel": 0,
}
# Dynamo acts on these itself, and a real run would meet them too.
_DYNAMOS_OWN = (exc.RestartAnalysis, exc.SkipFrame, exc.Unsupported, *exc.exceptions_allowed_to_be_fallback)


@contextlib.contextmanager
def _progress(what: str, note_time: Callable[[float], None]) -> Iterator[None]:
    """Says nothing of a graph that comes quickly, as from the cache."""
    start = time.monotonic()
    timer = threading.Timer(_QUIET_SECONDS, lambda: print(f"dryfit: compiling {what}...", file=sys.stderr, flush=True))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        note_time(seconds := time.monotonic() - start)
        if seconds > _QUIET_SECONDS:
            print(f"dryfit: compiled {what} in {seconds:.0f} s", file=sys.stderr, flush=True)


def _uses_the_gpu(graph: torch.fx.GraphModule, inputs: Any) -> bool:
    values = [node.meta.get("example_value", node.meta.get("val")) for node in graph.graph.nodes]
    return any(getattr(value, "is_cuda", False) for value in pytree.tree_leaves((values, inputs)))


class _Backend:
    def __init__(
        self,
        gpu: _C.VirtualGpu,
        tracker: origins.Tracker,
        warn: Callable[[str], None],
        note_time: Callable[[float], None],
    ) -> None:
        self._gpu, self._tracker, self._warn, self._note_time = gpu, tracker, warn, note_time
        self._is_compiling = False

    def compile(self, original: Callable[..., Any], graph: Any, inputs: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_compiling:  # Inductor calls itself.
            return original(graph, inputs, *args, **kwargs)
        if not _uses_the_gpu(graph, inputs):
            return graph.forward
        table = self._tracker.number_nodes(graph)
        kwargs["config_patches"] = {**(kwargs.get("config_patches") or {}), **_SETTINGS}
        try:
            compiled = self._run_compiler(table.place, lambda: original(graph, inputs, *args, **kwargs))
        except _DYNAMOS_OWN:
            raise
        except Exception as error:
            self._fail(table.place, error)
            return graph.forward
        self._gpu.assume_throughout(_ASSUMED)
        return self._tracker.tracking(compiled, table)

    def compile_backward(self, original: Callable[..., Any], graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Inductor is given a backward graph only when that first runs."""
        if self._is_compiling:
            return original(graph, *args, **kwargs)
        what = f"the backward pass of {self._tracker.place_in_backward()}"
        try:
            return self._run_compiler(what, lambda: original(graph, *args, **kwargs))
        except Exception as error:
            self._fail(what, error)
            return _boxed(graph)

    def _run_compiler(self, what: str, compile_graph: Callable[[], Any]) -> Any:
        """Its own tensors take no memory, so that a graph costs the same whether or not it comes from the cache."""
        results = []
        with Patches() as patches, _progress(what, self._note_time):
            patches.set(self, "_is_compiling", True)
            _C.rehearse(lambda: results.append(compile_graph()))
        return results[0]

    def _fail(self, what: str, error: Exception) -> None:
        cause = getattr(error, "inner_exception", error)
        self._warn(f"{what} could not be compiled ({_errors.describe(cause, None).decode().rstrip('.')})")


def _boxed(graph: torch.fx.GraphModule) -> Callable[[list[Any]], Any]:
    """A function that empties its list of inputs, so that each is freed after its last use."""
    run = functools.partial(torch.fx.Interpreter(graph).boxed_run)
    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _empty_strided(sizes: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(sizes, strides, dtype=dtype, device="cuda")


def _empty_pinned(sizes: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(sizes, strides, dtype=dtype, device="cpu", pin_memory=True)


def _stay_on_the_virtual_gpu(patches: Patches) -> None:
    """These go past the dispatcher, or were copied from torch.cuda before the virtual GPU opened."""
    patches.update(torch._C._dynamo.guards, _empty_strided_cuda=_empty_strided, _empty_strided_cpu_pinned=_empty_pinned)
    patches.update(
        device_interface.CudaInterface,
        get_raw_stream=staticmethod(torch._C._cuda_getCurrentRawStream),
        exchange_device=staticmethod(torch.cuda._exchange_device),
        maybe_exchange_device=staticmethod(torch.cuda._maybe_exchange_device),
    )
    patches.set(device_interface, "caching_worker_device_properties", {})


def install(
    patches: Patches,
    gpu: _C.VirtualGpu,
    modules: ModuleTracker,
    warn: Callable[[str], None],
    note_time: Callable[[float], None],
) -> None:
    caches.install(patches, gpu)
    warnings.filterwarnings("ignore", "TRITON_DEFAULT_FP_FUSION")  # It is about building kernels, and none is built.
    patches.enter_context(config.patch(_SETTINGS))
    _stay_on_the_virtual_gpu(patches)
    choices.install(patches, gpu)
    tracker = origins.Tracker(patches, modules)
    backend = _Backend(gpu, tracker, warn, note_time)
    patches.wrap(compile_fx, "compile_fx", backend.compile)
    patches.wrap(compile_fx, "_compile_fx_inner", backend.compile_backward)
    patches.set(
        async_compile.AsyncCompile, "triton", lambda _, name, text, **__: fused.FusedKernel(name, text, tracker)
    )
