"""memsave_torch's study: time and memory for each gradient case, and the share of the weight gradients."""

import torch
from torch import nn

from dryfit import MemoryMeasurement, RuntimeMeasurement, estimate_mem_savings, estimate_speedup, parse_case

NO_CONV = ["no_grad_conv_weights", "no_grad_conv_bias"]
NO_NORM = ["no_grad_norm_weights", "no_grad_norm_bias"]
NO_LINEAR = ["no_grad_linear_weights", "no_grad_linear_bias"]
CASES = {
    "all": None,
    "input": ["grad_input", *NO_CONV, *NO_NORM, *NO_LINEAR],
    "conv": [*NO_NORM, *NO_LINEAR],
    "norm": [*NO_CONV, *NO_LINEAR],
}


def model_fn() -> nn.Module:
    blocks = [nn.Sequential(nn.Conv2d(width, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()) for width in (3, 16, 16)]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))


if __name__ == "__main__":
    dev = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    x, y = torch.rand(8, 3, 32, 32), torch.randint(10, (8,))
    loss_fn = nn.CrossEntropyLoss

    for name, case in CASES.items():
        seconds = RuntimeMeasurement(model_fn, loss_fn, x, y, dev).forward_backward(**parse_case(case))
        memory = MemoryMeasurement(model_fn, loss_fn, x, y, dev).after_forward(**parse_case(case))
        print(f"{name:6}{seconds * 1e3:8.2f} ms{memory / 2**20:8.2f} MiB")

    time = estimate_speedup(model_fn, loss_fn, x, y, None, "conv", dev, None, "", return_val=True).time
    memory = estimate_mem_savings(model_fn, loss_fn, x, y, None, "conv", dev, None, "", return_val=True).memory
    print(f"The convolutions' weight gradients take {time.share:.0%} ± {time.uncertainty:.0%} of the time.")
    print(f"With lean backward they account for {memory.share:.0%} of the forward peak.")
