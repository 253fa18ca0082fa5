"""Safetensors files whose large tensors are never read."""

from typing import Any

import torch

from dryfit import _C

_FLOAT_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class _Slice:
    def __init__(self, real: Any, device: Any) -> None:
        self._real = real
        self._device = device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __getitem__(self, index: Any) -> torch.Tensor:
        dtype = _FLOAT_DTYPES.get(self._real.get_dtype())
        empty = torch.empty(self._real.get_shape(), dtype=dtype, device="cpu") if dtype else None
        tensor: torch.Tensor = (empty if empty is not None and _C.leave_without_contents(empty) else self._real)[index]
        return tensor.to(self._device)


class LightFile:
    """A large safetensors file, of which only the header and the small tensors are read."""

    def __init__(self, real: Any, device: Any) -> None:
        self._real = real
        self._device = device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __enter__(self) -> "LightFile":
        return self

    def __exit__(self, *details: Any) -> None:
        self._real.__exit__(*details)

    def get_slice(self, name: str) -> _Slice:
        return _Slice(self._real.get_slice(name), self._device)

    def get_tensor(self, name: str) -> torch.Tensor:
        return self.get_slice(name)[...]

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return {name: self.get_tensor(name) for name in self._real.offset_keys()}
