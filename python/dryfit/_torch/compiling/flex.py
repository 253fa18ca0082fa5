"""FlexAttention's work: the blocks of scores that its mask leaves."""

import math
from typing import Any, NamedTuple

import torch

from dryfit import _C

_MOST_SAMPLED_POINTS = 1 << 20
_MOST_SAMPLED_SEQUENCES = 4


class Shape(NamedTuple):
    batch: int
    heads: int
    queries: int
    keys: int
    query_block: int
    key_block: int


def is_attention(node: torch.fx.Node) -> bool:
    return getattr(node.target, "__name__", "") in ("flex_attention", "flex_attention_backward")


def listed_share(shape: Shape, partial: torch.Tensor, full: torch.Tensor) -> float | None:
    """The share of blocks that a BlockMask lists, or None if its counts of blocks in each row are not known."""
    counts = [_C.known_values(count) for count in (partial, full) if count.numel()]
    means = [count.double().mean().item() for count in counts if count is not None]
    return min(sum(means) / math.ceil(shape.keys / shape.key_block), 1) if len(means) == len(counts) else None


def _corners(length: int, block: int, most: int) -> torch.Tensor:
    """The first and last positions of blocks, for at most so many of them, evenly spread."""
    count = math.ceil(length / block)
    firsts = ((torch.arange(min(count, most), device="cpu") + 0.5) * (count / min(count, most))).long() * block
    return torch.stack([firsts, (firsts + block).clamp(max=length) - 1], 1).flatten()


class Mask:
    """A mask function. A long sequence's BlockMask is too large to be computed, so the function is sampled."""

    def __init__(self, function: torch.fx.GraphModule, captured: list[int | Any]) -> None:
        self._function = function
        self._captured = captured
        """For each value that it captures: its place among the compiled function's inputs, or else an example."""
        self._last: tuple[Any, float] | None = None

    def attended_share(self, shape: Shape, inputs: tuple[Any, ...]) -> float:
        captured = [inputs[each] if isinstance(each, int) else each for each in self._captured]
        given = [inputs[each] for each in self._captured if isinstance(each, int)]
        key = shape, [(each.data_ptr(), _C.write_count(each)) if torch.is_tensor(each) else each for each in given]
        if self._last is None or self._last[0] != key:
            self._last = key, self._sample(shape, [_on_host(each) for each in captured])
        return self._last[1]

    def _sample(self, shape: Shape, captured: list[Any]) -> float:
        sequences = torch.arange(min(shape.batch, _MOST_SAMPLED_SEQUENCES), device="cpu")
        keys = _corners(shape.keys, shape.key_block, shape.keys)
        rows = max(_MOST_SAMPLED_POINTS // (2 * len(sequences) * len(keys)), 1)
        queries = _corners(shape.queries, shape.query_block, rows)

        def keeps(sequence: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> Any:
            return self._function(sequence, torch.zeros_like(sequence), query, key, *captured)

        everywhere = torch.vmap(torch.vmap(torch.vmap(keeps, (None, None, 0)), (None, 0, None)), (0, None, None))
        try:
            (kept,) = torch.utils._pytree.tree_leaves(everywhere(sequences, queries, keys))
        except RuntimeError:
            _assume("FlexAttention's mask could not be evaluated, so its time is that of attending everywhere.")
            return 1
        return float(kept.reshape(len(sequences), -1, 2, len(keys) // 2, 2).any(4).any(2).double().mean())


def _assume(text: str) -> None:
    if gpu := _C.current_gpu():
        gpu.assume(text)


def _on_host(value: Any) -> Any:
    if not torch.is_tensor(value):
        return _size(value)
    if type(value) in (torch.Tensor, torch.nn.Parameter) and (known := _C.known_values(value)) is not None:
        return known
    _assume("FlexAttention's mask reads values that need real data. They are taken as zeros, as for one long document.")
    return torch.zeros((), dtype=value.dtype, device="cpu").expand([_size(size) for size in value.shape])


def _size(value: Any) -> Any:
    """Asking a symbolic size itself would tie the graph to that size."""
    return value.node.hint if isinstance(value, torch.SymInt) else value


def masks_in(graph: torch.fx.GraphModule, places: list[int | None] | None = None) -> dict[torch.fx.Node, Mask]:
    """By the node that attends. `places` says where a subgraph's own inputs are among those of the whole."""
    inputs = graph.graph.find_nodes(op="placeholder")
    place_of = dict(zip(inputs, range(len(inputs)) if places is None else places, strict=False))
    masks: dict[torch.fx.Node, Mask] = {}
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.higher_order.flex_attention):
        function: Any = graph.get_submodule(node.args[4][-1].target)
        captured = [
            each.meta["example_value"] if place_of.get(each) is None else place_of[each] for each in node.args[-1]
        ]
        masks[node] = Mask(function, captured)
    for node in graph.graph.nodes:
        body: Any = node.args[0] if node.op == "call_function" and node.args else None
        if getattr(body, "op", None) == "get_attr" and isinstance(
            inner := getattr(graph, body.target, None), torch.fx.GraphModule
        ):
            operands = [each for each in node.args[1:] if isinstance(each, torch.fx.Node)]
            masks |= masks_in(inner, [place_of.get(each) for each in operands])
    return masks
