"""Reads and writes safetensors files without touching the bytes of their large tensors."""

from typing import Any

import torch

from dryfit import _C
from dryfit._libraries.safetensors import hollow
from dryfit._torch import checkpoints


def _dtypes() -> dict[str, torch.dtype]:
    import safetensors.torch

    return {name: dtype for name, dtype in safetensors.torch._TYPES.items() if dtype is not None}


def without_contents(shape: Any, dtype: torch.dtype) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if not _C.leave_without_contents(tensor):
        # Small tensors do get read. One is safe to divide by, and zero is a valid index.
        _C.leave_without_contents(tensor.fill_(int(dtype.is_floating_point)), True)
    return tensor


class _Slice:
    def __init__(self, real: Any, device: Any, is_hollow: bool) -> None:
        self._real = real
        self._device = device
        self._is_hollow = is_hollow

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __getitem__(self, index: Any) -> torch.Tensor:
        shape, dtype = self._real.get_shape(), _dtypes()[self._real.get_dtype()]
        if self._is_hollow:
            return without_contents(shape, dtype)[index].to(self._device)
        empty = torch.empty(shape, dtype=dtype, device="cpu")
        tensor: torch.Tensor = (empty if _C.leave_without_contents(empty) else self._real)[index]
        return tensor.to(self._device)


class LightFile:
    """An open file of which only the small tensors are read, and of a hollow one none."""

    def __init__(self, real: Any, device: Any, is_hollow: bool) -> None:
        self._real = real
        self._device = device
        self._is_hollow = is_hollow

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __enter__(self) -> "LightFile":
        return self

    def __exit__(self, *details: Any) -> None:
        self._real.__exit__(*details)

    def get_slice(self, name: str) -> _Slice:
        return _Slice(self._real.get_slice(name), self._device, self._is_hollow)

    def get_tensor(self, name: str) -> torch.Tensor:
        return self.get_slice(name)[...]

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return {name: self.get_tensor(name) for name in self._real.offset_keys()}


def save(tensors: dict[str, torch.Tensor], filename: Any, metadata: dict[str, str] | None = None) -> None:
    """Like safetensors' `save_file`, with holes for the large tensors without contents."""
    names = {dtype: name for name, dtype in _dtypes().items()}
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):  # This keeps them aligned.
        header[name] = {"dtype": names[tensor.dtype], "shape": tensor.shape, "data_offsets": [end, end + tensor.nbytes]}
        end += tensor.nbytes
    with open(filename, "wb") as file:
        start = hollow.write_header(file, header)
        for name, tensor in tensors.items():
            on_host = tensor.detach().cpu()
            if not checkpoints.becomes_hole(on_host.untyped_storage()):
                file.seek(start + header[name]["data_offsets"][0])
                file.write(on_host.reshape(-1).view(torch.uint8).numpy().data)
