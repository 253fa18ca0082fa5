"""Reads and writes safetensors files without touching the bytes of their large weights."""

from typing import Any

import torch

from dryfit import _C
from dryfit._libraries.safetensors import hollow
from dryfit._torch import checkpoints
from dryfit._torch.weights import without_contents

_PAIRS = torch.float4_e2m1fn_x2  # A file counts the 4-bit numbers, and torch the bytes.
_DTYPES = {
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
    "BOOL": torch.bool,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F4": _PAIRS,
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class _Slice:
    def __init__(self, real: Any, device: Any, is_hollow: bool, is_weight: bool) -> None:
        self._real, self._device, self._is_hollow, self._is_weight = real, device, is_hollow, is_weight

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __getitem__(self, index: Any) -> torch.Tensor:
        shape, dtype = self._real.get_shape(), _DTYPES[self._real.get_dtype()]
        if dtype == _PAIRS:
            shape[-1] //= 2
        if self._is_hollow:
            return without_contents(shape, dtype)[index].to(self._device)
        if self._is_weight and _C.leave_without_contents(empty := torch.empty(shape, dtype=dtype, device="cpu")):
            return empty[index].to(self._device)
        tensor: torch.Tensor = self._real[index]
        return tensor.to(self._device)


class LightFile:
    """An open file whose large weights are not read. Of a hollow one, nothing is."""

    def __init__(self, real: Any, device: Any, is_hollow: bool, weights: set[str]) -> None:
        self._real, self._device, self._is_hollow, self._weights = real, device, is_hollow, weights

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __enter__(self) -> "LightFile":
        return self

    def __exit__(self, *details: Any) -> None:
        self._real.__exit__(*details)

    def get_slice(self, name: str) -> _Slice:
        return _Slice(self._real.get_slice(name), self._device, self._is_hollow, name in self._weights)

    def get_tensor(self, name: str) -> torch.Tensor:
        return self.get_slice(name)[...]

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return {name: self.get_tensor(name) for name in self._real.offset_keys()}


def header_for(tensors: dict[str, torch.Tensor], metadata: dict[str, str] | None) -> dict[str, Any]:
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):  # This keeps them aligned.
        shape = [*tensor.shape[:-1], 2 * tensor.shape[-1]] if tensor.dtype == _PAIRS else tensor.shape
        header[name] = {"dtype": _NAMES[tensor.dtype], "shape": shape, "data_offsets": [end, end + tensor.nbytes]}
        end += tensor.nbytes
    return header


def save(tensors: dict[str, torch.Tensor], filename: Any, metadata: dict[str, str] | None = None) -> None:
    """Like safetensors' `save_file`, with holes for the large tensors without contents."""
    header = header_for(tensors, metadata)
    with open(filename, "wb") as file:
        start = hollow.write_header(file, header)
        for name, tensor in tensors.items():
            on_host = tensor.detach().cpu()
            if not checkpoints.becomes_hole(on_host.untyped_storage()):
                file.seek(start + header[name]["data_offsets"][0])
                file.write(on_host.reshape(-1).view(torch.uint8).numpy().data)
