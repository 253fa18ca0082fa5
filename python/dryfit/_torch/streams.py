"""torch.cuda's Stream and Event, on torch's device-neutral ones, which reach the virtual GPU on any build."""

from typing import Any

import torch

from dryfit import _C

_DEVICE = torch.device("cuda")


def _device_of(device: Any) -> torch.device:
    if isinstance(device, int):
        return torch.device("cuda", device) if device >= 0 else _DEVICE
    return _DEVICE if device is None else torch.device(device)


class Stream(torch.Stream):
    priority = 0

    def __new__(cls, device: Any = None, priority: int = 0, **identity: Any) -> "Stream":
        if "stream_id" in identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, _device_of(device), priority=priority)

    def __init__(self, *_args: Any, **_kwargs: Any) -> None:
        pass

    @property
    def cuda_stream(self) -> int:
        return self.stream_id

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3


class Event(torch.Event):
    def __new__(cls, enable_timing: bool = False, *_args: Any, **_kwargs: Any) -> "Event":
        return super().__new__(cls, _DEVICE, enable_timing=enable_timing)

    def __init__(self, *_args: Any, **_kwargs: Any) -> None:
        pass

    def record(self, stream: Any = None) -> None:
        super().record(stream or torch.accelerator.current_stream())

    def wait(self, stream: Any = None) -> None:
        super().wait(stream or torch.accelerator.current_stream())

    def elapsed_time(self, end_event: Any) -> float:
        return _C.elapsed_milliseconds(self, end_event)  # torch's own method refuses a subclass.
