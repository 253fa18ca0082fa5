"""Linear operators. Combine them with +, -, @, a factor, .T and .H; apply them with .mv and .inv."""

from collections.abc import Callable
from typing import Any

import torch

from dryfit._C import (
    LinearOperator,
    Structure,
    block_diagonal,
    dense,
    diagonal,
    function,
    low_rank,
    positive_definite,
    sparse,
    tridiagonal,
    with_parameters,
)
from dryfit._default_device import default_device

__all__ = [
    "LinearOperator",
    "Structure",
    "block_diagonal",
    "dense",
    "diagonal",
    "function",
    "low_rank",
    "positive_definite",
    "sparse",
    "tridiagonal",
    "with_parameters",
]


def _on_device(device: torch.device, call: Callable[..., Any], *arguments: Any) -> Any:
    with default_device(device):
        return call(*arguments)
