"""Seeded random calls of scaled_dot_product_attention, and which kernels torch allows and picks for each."""

import contextlib
import random

import torch
import torch.nn.functional as F
from torch.backends import cuda


def draw_request(seed):
    draw = random.Random(seed)

    def usually(value, *others):
        return value if draw.random() < 0.8 else draw.choice(others)

    width = draw.choice([64, 128, 64, 128, 192, 256, draw.choice([20, 36, 96, 160, 200, 224, 232, 320])])
    heads = draw.choice([4, 8])
    queries = usually(256, 1, 100)
    return {
        "dtype": usually(draw.choice(["float16", "bfloat16"]), "float32", "float32", "float64"),
        "heads": (heads, *[usually(heads, 1, 2)] * 2),
        "lengths": (queries, *[usually(queries, 1, 512)] * 2),
        "widths": (width, width, usually(width, 64, 128)),
        "offset": usually(0, 0, 0, 2),
        "mask": usually(None, "square", "batched", "heads", "trained"),
        "dropout": usually(0.0, 0.1, 0.25),
        "causal": usually(False, True),
        "grouped": usually(True, False),
        "trains": draw.random() < 0.5,
        "deterministic": usually(False, False, True),
    }


def arguments_of(request):
    dtype = getattr(torch, request["dtype"])

    def tensor(*sizes):
        flat = torch.empty(request["offset"] + torch.Size(sizes).numel(), dtype=dtype, device="cuda")
        return flat[request["offset"] :].view(sizes)

    shapes = zip(request["heads"], request["lengths"], request["widths"], strict=True)
    tensors = [tensor(2, *shape).requires_grad_(request["trains"]) for shape in shapes]
    leading = {"square": (), "batched": (2, 1), "heads": request["heads"][:1], "trained": (1, 1)}.get(request["mask"])
    mask = None if leading is None else torch.empty(*leading, *request["lengths"][:2], dtype=dtype, device="cuda")
    if request["mask"] == "trained":
        mask.requires_grad_()
    return (*tensors, mask, request["dropout"], request["causal"] and mask is None)


@contextlib.contextmanager
def deterministic(wanted):
    torch._C._set_deterministic_algorithms(wanted)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)


def answer(request):
    """The kernel that is picked, and whether flash, efficient and cuDNN attention are allowed."""
    arguments = arguments_of(request)
    parameters = cuda.SDPAParams(*arguments, request["grouped"])
    questions = (cuda.can_use_flash_attention, cuda.can_use_efficient_attention, cuda.can_use_cudnn_attention)
    with deterministic(request["deterministic"]):
        picked = torch._fused_sdp_choice(*arguments, enable_gqa=request["grouped"])
        return [picked, *(question(parameters) for question in questions)]


def run(seed):
    request = draw_request(seed) | {"grouped": True, "offset": 0}
    with deterministic(request["deterministic"]):
        output = F.scaled_dot_product_attention(*arguments_of(request), enable_gqa=True)
        if output.requires_grad:
            output.backward(torch.empty_like(output))


def answers(count):
    return [answer(draw_request(seed)) for seed in range(count)]
