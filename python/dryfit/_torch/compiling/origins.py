"""Ties compiled work to the modules and lines that it came from.

Each node of Dynamo's graph gets a number, which travels in its stack trace to the code that Inductor generates. Only
the number is cached with that code, so a cached graph still names today's lines, and one graph serves every block.
"""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._dynamo.variables import nn_module
from torch._inductor import output_code, scheduler
from torch._inductor.virtualized import V

from dryfit import _C, _errors
from dryfit._hooks.patches import Patches
from dryfit._torch.compiling import flex
from dryfit._torch.modules import ModuleTracker

_NUMBER = re.compile(r"^dryfit node (\d+)$", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+), in (.*)$', re.MULTILINE)


class _Origin(NamedTuple):
    module: int
    source: int
    mask: flex.Mask | None


@dataclasses.dataclass
class Table:
    origins: list[_Origin]
    traced_in: int
    """The module that was running when the graph was traced."""
    place: str


@dataclasses.dataclass
class Call:
    """One run of a compiled function, with its backward pass."""

    table: Table
    module: int
    inputs: tuple[Any, ...]
    """Only during forward."""
    attended_shares: dict[int, float] = dataclasses.field(default_factory=dict)


def _users_lines(node: torch.fx.Node) -> list[tuple[str, int, str]]:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    users = [frame for frame in frames if _errors.is_model_code(frame[0])]
    return [(_errors.short_path(file), int(line), function) for file, line, function in users]


def _main_node(fused: Any) -> torch.fx.Node | None:
    """A library's kernel or a template has one operation of its own. A fused kernel is put down to its last."""
    parts = [part for part in fused.get_nodes() if part.node is not None]
    own = [part.node.get_origin_node() for part in parts if part.is_extern() or part.is_template()]
    nodes = [node for part in parts for node in part.node.get_origins() if _NUMBER.search(node.stack_trace or "")]
    candidates = list(filter(flex.is_attention, nodes)) or [node for node in own if node in nodes] or nodes
    return max(candidates, default=None)


def _write_origin(enter_context: Callable[..., None], owner: Any, fused: Any) -> None:
    enter_context(owner, fused)
    number, operation, recomputes = -1, "", False
    if node := _main_node(fused):
        number = int(_NUMBER.findall(node.stack_trace or "")[0])
        operation = getattr(node.meta.get("original_aten", node.target), "__name__", "").partition(".")[0]
        # Cheap operations are always computed again, so only products tell of checkpointing.
        is_product = fused.is_extern() or fused.is_template()
        recomputes = V.graph.is_backward and is_product and node.meta.get("partitioner_tag") == "is_forward"
    V.graph.wrapper_code.writeline(f"torch._dryfit_at({number}, {operation!r}, {recomputes})")


class Tracker:
    def __init__(self, patches: Patches, modules: ModuleTracker) -> None:
        self._modules = modules
        self._running: Call | None = None
        self._number = -1
        self._calls_by_autograd_node: dict[int, Call] = {}
        patches.create(torch, "_dryfit_at", self._arrive)  # The generated code calls it.
        patches.wrap(scheduler.Scheduler, "enter_context", _write_origin)
        patches.wrap(output_code.CompiledFxGraph, "__call__", self._run_graph)
        patches.wrap(nn_module, "record_nn_module_stack", self._meet_module)
        # Dynamo goes straight to a module's forward if it finds the calling machinery unchanged.
        patches.set(nn_module, "unpatched_nn_module_call_impl", torch.nn.Module._call_impl, exactly=True)

    def number_nodes(self, graph: torch.fx.GraphModule) -> Table:
        table = Table([], _C.current_module(), "a graph")
        masks = flex.masks_in(graph)
        parts = [part for part in graph.modules() if isinstance(part, torch.fx.GraphModule)]
        for node in (node for part in parts for node in part.graph.nodes if node.op.startswith("call")):
            if (lines := _users_lines(node)) and table.place == "a graph":
                table.place = "{2} ({0}:{1})".format(*lines[0])
            keys = [key.partition("@")[0] for key in node.meta.get("nn_module_stack") or ()]
            module = self._modules.innermost([int(key) for key in keys if key.isdigit()], table.traced_in)
            node.meta["stack_trace"] = f"dryfit node {len(table.origins)}\n{node.meta.get('stack_trace') or ''}"
            table.origins.append(_Origin(module, _C.declare_source(*lines[-1]) if lines else -1, masks.get(node)))
        return table

    def tracking(self, compiled: Callable[..., Any], table: Table) -> Callable[..., Any]:
        @functools.wraps(compiled)
        def run(*inputs: Any) -> Any:
            outer, first_node = self._running, torch.autograd._get_sequence_nr()
            call = self._running = Call(table, _C.current_module(), inputs)
            try:
                return compiled(*inputs)
            finally:
                self._running, call.inputs = outer, ()
                for node in range(first_node, torch.autograd._get_sequence_nr()):
                    self._calls_by_autograd_node[node] = call

        return run

    def place_in_backward(self) -> str:
        call = self._call_in_backward()
        return call.table.place if call else "a graph"

    def attended_share(self, shape: flex.Shape) -> float | None:
        """The share of its blocks of scores that the mask of the running FlexAttention keeps."""
        if (call := self._running) is None or not 0 <= self._number < len(call.table.origins):
            return None
        if call.inputs and (mask := call.table.origins[self._number].mask):
            call.attended_shares[self._number] = mask.attended_share(shape, call.inputs)
        return call.attended_shares.get(self._number)

    def _call_in_backward(self) -> Call | None:
        node = torch._C._current_autograd_node()
        return self._calls_by_autograd_node.get(node._sequence_nr()) if node else None

    def _run_graph(self, run: Callable[..., Any], /, *args: Any) -> Any:
        outer = self._running
        self._running = outer or self._call_in_backward()
        try:
            return run(*args)
        finally:
            self._running = outer
            _C.free_site()

    def _arrive(self, number: int, operation: str, recomputes: bool) -> None:
        self._number = number
        if (call := self._running) is None:
            return
        module, source = call.module, -1
        if 0 <= number < len(call.table.origins):
            traced, source, _ = call.table.origins[number]
            module = self._modules.counterpart(traced, call.table.traced_in, call.module)
        _C.fix_site(module, source, operation, recomputes)

    def _meet_module(self, record: Callable[..., Any], key: str, source: Any, tracer: Any, module: Any) -> Any:
        self._modules.meet(module)
        return record(key, source, tracer, module)
