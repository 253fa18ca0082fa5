"""CUDA tensors that go to another process. Their memory stays their maker's until the receiver lets go."""

import contextlib
import os
import weakref
from typing import Any

import torch

from dryfit import _C
from dryfit._hooks.patches import Patches


def _let_go(marker: bytes, receiver: int) -> None:
    if os.getpid() == receiver:
        with contextlib.suppress(FileNotFoundError):
            os.remove(marker)


def install(patches: Patches, gpu: _C.VirtualGpu, folder: str) -> None:
    sent: dict[bytes, torch.UntypedStorage] = {}  # By a file that exists while the receiver may use it.

    def collect() -> None:
        for marker in [each for each in sent if not os.path.exists(each)]:
            del sent[marker]

    def share(storage: torch.UntypedStorage) -> tuple[Any, ...]:
        collect()
        marker = os.fsencode(os.path.join(folder, f"shared-{os.urandom(8).hex()}"))
        os.close(os.open(marker, os.O_CREAT))
        sent[marker] = storage
        return storage.device.index, marker, storage.nbytes(), 0, marker, 0, b"", False

    def receive(device: int, marker: bytes, size: int, *_details: Any) -> torch.UntypedStorage:
        torch.cuda.init()
        made: list[torch.Tensor] = []
        gpu.off_the_record(lambda: made.append(torch.empty(size, dtype=torch.uint8, device=f"cuda:{device}")))
        _C.forget_values(made[0])
        storage = made.pop().untyped_storage()
        weakref.finalize(storage, _let_go, marker, os.getpid())
        return storage

    patches.update(torch.UntypedStorage, _share_cuda_=share, _new_shared_cuda=staticmethod(receive))
    patches.set(torch._C, "_cuda_ipc_collect", collect)
