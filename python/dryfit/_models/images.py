"""What the image libraries' classifiers share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from dryfit import _C
from dryfit._errors import UsageError
from dryfit._models.torch_model import Program
from dryfit._tensors import tensors_in


def sample_shape(options: _C.Options, usual: Sequence[int]) -> list[int]:
    if options.input and len(options.input) != len(usual):
        given, example = ("x".join(map(str, shape)) for shape in (options.input, usual))
        raise UsageError(f"--input {given} does not suit this model. Give one sample's shape, like {example}.")
    return options.input or list(usual)


def cross_entropy(output: Any, labels: torch.Tensor) -> torch.Tensor:
    """Auxiliary heads add their own terms."""
    losses = [nn.functional.cross_entropy(logits, labels) for logits in tensors_in(output)]
    return sum(losses[1:], losses[0])


def classifier(module: nn.Module, options: _C.Options, shape: list[int], label_shape: Sequence[int] = ()) -> Program:
    images = torch.randn(options.batch, *shape)
    labels = () if options.inference else (torch.zeros(options.batch, *label_shape, dtype=torch.long),)
    facts = _C.ModelFacts(batch=options.batch, input=shape)
    return Program(module, (images,), targets=labels, loss_fn=cross_entropy, facts=facts)
