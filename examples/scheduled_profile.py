"""A timeable as neural-interactive-proofs writes it, with torch.profiler's keywords and tables."""

from typing import Any

import torch
from torch import nn

from dryfit import Profiler, TrainingTimeable, register_timeable


@register_timeable(name="classifier")
class Classifier(TrainingTimeable):
    def __init__(self, *, param_scale: float = 1.0) -> None:
        super().__init__(param_scale=param_scale, wait=2, warmup=1, active=3, repeat=2)
        self.model = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 10))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)

    def _get_profiler_args(self, *args: Any, **kwargs: Any) -> Any:
        keywords = super()._get_profiler_args(*args, **kwargs)
        keywords.update(with_flops=True)
        return keywords

    def run(self, profiler: Profiler) -> None:
        batch = self.scaled(64)
        for _ in range(self.num_steps):
            self.optimizer.zero_grad()
            nn.functional.cross_entropy(self.model(torch.randn(batch, 128)), torch.randint(10, (batch,))).backward()
            self.optimizer.step()
            profiler.step()


if __name__ == "__main__":
    profile = Classifier(param_scale=2).time()
    print(profile.key_averages().table(sort_by="self_cpu_time_total", row_limit=5))
    print(profile)
