"""Tensors that are quantized or partitioned: what they stand for, and which other tensors belong to them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Packed(NamedTuple):
    elements: int
    parts: list[torch.Tensor]


class Packing:
    def __init__(self) -> None:
        self.readers: list[Callable[[Any], Packed | None]] = []
        """For the libraries that keep the parts in attributes which torch knows nothing of."""

    def unpacked_elements(self, tensor: torch.Tensor) -> int | None:
        packed = self._read(tensor)
        return packed.elements if packed else None

    def packed_parts(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        packed = self._read(tensor)
        return packed.parts if packed else []

    def _read(self, tensor: Any) -> Packed | None:
        for read in self.readers:
            if packed := read(tensor):
                return packed
        if not hasattr(tensor, "__tensor_flatten__"):
            return None
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return Packed(tensor.numel(), [part for part in inner if isinstance(part, torch.Tensor)])
