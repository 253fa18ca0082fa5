"""Seeded random training programs: mixed layers, views, in-place operations, autocast, checkpointing and optimizers."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class Step(nn.Module):
    """`function(tokens, *layers)`, which keeps the shape [batch, length, width]."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, tokens):
        return self.function(tokens, *self.layers)


def as_image(tokens):
    return tokens.transpose(1, 2).unflatten(2, (8, -1))


def as_tokens(image):
    return image.flatten(2).transpose(1, 2)


def attention(draw, width):
    heads, causal, dropout = draw.choice([1, 2, 4]), draw.random() < 0.5, draw.choice([0, 0, 0.1])

    def attend(tokens, project):
        parts = project(tokens).unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(*parts, None, dropout, causal).transpose(1, 2).flatten(2)

    return Step(attend, nn.Linear(width, 3 * width))


def convolution(draw, width):
    size, layout = draw.choice([1, 3]), draw.choice([torch.contiguous_format, torch.channels_last])
    layers = nn.Sequential(
        nn.Conv2d(width, width, size, padding=size // 2, groups=draw.choice([1, 4, width]), bias=draw.random() < 0.5),
        draw.choice([nn.BatchNorm2d(width), nn.GroupNorm(4, width), nn.Identity()]),
        draw.choice([nn.ReLU(inplace=True), nn.SiLU(), nn.MaxPool2d(3, 1, 1), nn.AvgPool2d(3, 1, 1)]),
    )
    return Step(lambda tokens, run: as_tokens(run(as_image(tokens).contiguous(memory_format=layout))), layers)


def perceptron(draw, width):
    hidden = draw.choice([100, 2 * width, 1000])
    activation = draw.choice([nn.GELU(), nn.ReLU(inplace=True), nn.Tanh(), nn.LeakyReLU(inplace=True), nn.Softmax(-1)])
    layers = nn.Sequential(nn.Linear(width, hidden), activation, nn.Dropout(draw.choice([0, 0.1])))
    return Step(lambda tokens, first, second: tokens + second(first(tokens)), layers, nn.Linear(hidden, width))


def gate(_draw, width):
    return Step(lambda tokens, project: F.glu(project(tokens)).clone().mul_(2), nn.Linear(width, 2 * width, bias=False))


def norm(draw, width):
    return draw.choice([nn.LayerNorm(width), nn.RMSNorm(width), nn.LayerNorm(width, elementwise_affine=False)])


def rearrangement(draw, _width):
    return Step(
        draw.choice(
            [
                lambda tokens: torch.cat(tokens.chunk(2, -1)[::-1], -1),
                lambda tokens: tokens.roll(1, 1),
                lambda tokens: tokens.transpose(0, 1).contiguous().transpose(0, 1),
                lambda tokens: F.pad(tokens[:, 1:], (0, 0, 1, 0)),
                lambda tokens: tokens - tokens.mean(1, keepdim=True),
                lambda tokens: tokens[:, :1].expand_as(tokens) * tokens,
                lambda tokens: tokens.clone().masked_fill_(tokens > 0, 0).add_(tokens),
                lambda tokens: torch.where(tokens > 0, tokens, tokens.exp()).flip(1),
                lambda tokens: torch.einsum("blw,bmw->blm", tokens, tokens).softmax(-1) @ tokens,
                lambda tokens: torch.stack([tokens, tokens.square()]).amax(0).cumsum(1),
            ]
        )
    )


OPTIMIZERS = [
    lambda parameters: torch.optim.SGD(parameters, momentum=0.9),
    lambda parameters: torch.optim.SGD(parameters, fused=True),
    lambda parameters: torch.optim.Adam(parameters, foreach=False),
    lambda parameters: torch.optim.AdamW(parameters, fused=True),
    torch.optim.AdamW,
    torch.optim.RMSprop,
]


def run(seed):
    draw = random.Random(seed)
    batch, length, width = draw.choice([2, 5, 8]), draw.choice([64, 128, 328]), draw.choice([64, 96, 256])
    kinds = [attention, convolution, perceptron, gate, norm, rearrangement, rearrangement]
    with torch.device("cuda"):
        blocks = nn.ModuleList(draw.choice(kinds)(draw, width) for _ in range(draw.randint(2, 5)))
        table, head = nn.Embedding(2000, width), nn.Linear(width, draw.choice([10, 2000]))
        ids = torch.zeros(batch, length, dtype=torch.long)
    model = nn.ModuleList([table, blocks, head])
    autocast = draw.choice([None, torch.float16, torch.bfloat16])
    if autocast is None and draw.random() < 0.4:
        model.bfloat16()
    reentrant = [draw.choice([None, None, False, True]) for _ in blocks]  # None: not checkpointed.
    optimizer, clips, keeps_gradients = (
        draw.choice(OPTIMIZERS)(model.parameters()),
        *(draw.random() < 0.3 for _ in "ab"),
    )
    for _ in range(2):
        optimizer.zero_grad(set_to_none=not keeps_gradients)
        with torch.autocast("cuda", autocast, enabled=autocast is not None):
            tokens = table(ids)
            for block, form in zip(blocks, reentrant, strict=True):
                tokens = block(tokens) if form is None else checkpoint(block, tokens, use_reentrant=form)
            loss = F.cross_entropy(head(tokens).flatten(0, 1), ids.flatten())
        loss.backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
