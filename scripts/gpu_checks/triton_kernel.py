"""An MLP whose activation, a squared ReLU, is a Triton kernel. It tests the bytes and the time of such launches."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import nn

BLOCK = 1024  # It divides the tensors' sizes, so the kernels need no mask.


@triton.jit
def square_positive(x: tl.tensor, result: tl.tensor, block: tl.constexpr) -> None:
    at = tl.program_id(0) * block + tl.arange(0, block)
    positive = tl.maximum(tl.load(x + at).to(tl.float32), 0.0)
    tl.store(result + at, positive * positive)


@triton.jit
def square_positive_backward(x: tl.tensor, gradient: tl.tensor, result: tl.tensor, block: tl.constexpr) -> None:
    at = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(result + at, 2 * tl.maximum(tl.load(x + at).to(tl.float32), 0.0) * tl.load(gradient + at))


class SquaredRelu(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(x)
        result = torch.empty_like(x)
        square_positive[(x.numel() // BLOCK,)](x, result, BLOCK)
        return result

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
        [x] = context.saved_tensors
        result = torch.empty_like(x)
        square_positive_backward[(x.numel() // BLOCK,)](x, gradient.contiguous(), result, BLOCK)
        return result


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(512, 4096), nn.Linear(4096, 512)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(SquaredRelu.apply(self.up(x)))


# A first launch can leave its arguments in a reference cycle, and the peak would then depend on Python's collector.
small = torch.empty(BLOCK, device="cuda", dtype=torch.bfloat16)
square_positive[(1,)](small, small, BLOCK)
square_positive_backward[(1,)](small, small, small, BLOCK)

model = nn.Sequential(*(Block() for _ in range(4))).to("cuda", torch.bfloat16)
inputs = torch.randn(65_536, 512, device="cuda", dtype=torch.bfloat16)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
for _ in range(100):
    model(inputs).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
