"""Feeding a language model embeddings in place of its token ids, whatever its `forward` takes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from dryfit._errors import SkippedCase
from dryfit._tensors import modules_in


class FedEmbeddings:
    """Replaces an embedding layer's `forward`, and answers the first lookup of each pass."""

    def __init__(self, layer: nn.Module) -> None:
        self._look_up = layer.forward
        self._layer = layer
        self._offered: torch.Tensor | None = None
        layer.forward = self

    def remove(self) -> None:
        self._layer.forward = self._look_up

    def offer(self, embeddings: torch.Tensor) -> None:
        self._offered = embeddings

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        offered, self._offered = self._offered, None
        # A new tensor, as a lookup gives: the model may add its positions in place.
        return self._look_up(*args, **kwargs) if offered is None else offered.clone()


class _FoundError(Exception):
    """Ends the trial pass early."""


def feed(model: nn.Module, inputs: list[torch.Tensor], run: Callable[[], None]) -> tuple[FedEmbeddings, torch.Tensor]:
    """Finds the layer that looks an input up. Returns its new `forward`, and the embeddings of that input."""
    sizes = {tensor.numel() for tensor in inputs if not tensor.is_floating_point()}
    layers = [part for _, part in modules_in(model) if isinstance(part, (nn.Embedding, nn.EmbeddingBag))]
    if hasattr(type(model), "get_input_embeddings"):
        layers = [model.get_input_embeddings()]  # type: ignore[operator]
    found: list[tuple[nn.Module, torch.Tensor]] = []

    def note(layer: nn.Module, args: tuple[Any, ...], output: torch.Tensor) -> None:
        if len(layers) == 1 or (args and args[0].numel() in sizes):
            found.append((layer, output))
            raise _FoundError

    hooks = [layer.register_forward_hook(note) for layer in layers]
    try:
        run()
    except _FoundError:
        layer, embeddings = found.pop()
        return FedEmbeddings(layer), embeddings.detach()
    finally:
        for hook in hooks:
            hook.remove()
    raise SkippedCase("No input is floating-point or goes into an nn.Embedding, so none has a gradient.")
