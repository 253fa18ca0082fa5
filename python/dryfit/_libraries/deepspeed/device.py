"""DeepSpeed's view of the virtual GPU."""

import importlib
import sys
from typing import Any

import torch

from dryfit._torch import Front
from dryfit._torch.streams import Event


def forget_other_devices(front: Front, module: Any) -> None:
    """It remembers the kind of device that it first found, and its process groups."""
    for name in ("accelerator.real_accelerator", "comm.comm", "comm", "utils.groups"):
        front.patches.undo_changes_to(f"deepspeed.{name}")
    if module.get_accelerator().device_name() != "cuda":
        accelerator = importlib.import_module("deepspeed.accelerator.cuda_accelerator").CUDA_Accelerator()
        module.accelerator.set_accelerator(accelerator)


def delay_events(front: Front, module: Any) -> None:
    """ZeRO-3 waits for its oldest gather or reduction if a few are unfinished, and that frees their memory. The
    virtual GPU's events always seem finished, so it would never wait."""

    class PendingEvent(Event):
        is_done = False
        computing: Event | None = None

        def record(self, stream: Any = None) -> None:
            super().record(stream)
            self.is_done, self.computing = False, Event()
            self.computing.record(torch.cuda.default_stream())

        def query(self) -> bool:
            return self.is_done or not sys._getframe(1).f_globals["__name__"].startswith("deepspeed.runtime.zero")

        def synchronize(self) -> None:
            super().synchronize()
            if self.computing is not None:
                front.gpu.assume("When DeepSpeed has waited for a transfer, the layers queued before it have run too.")
                self.computing.synchronize()
            self.is_done = True

    front.patches.set(module.CUDA_Accelerator, "Event", property(lambda _accelerator: PendingEvent))
