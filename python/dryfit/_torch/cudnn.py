"""What torch.backends.cudnn asks of its library, so that recurrent layers flatten their weights on any build."""

import types

import torch
import torch.backends.cudnn.rnn

from dryfit import _C
from dryfit._hooks.patches import Patches

_MODES = types.SimpleNamespace(rnn_relu=0, rnn_tanh=1, lstm=2, gru=3)


def _start() -> bool:
    torch.cuda.init()
    return True


def install(patches: Patches) -> None:
    # torch wraps both modules, for their flags.
    backend, recurrent = (getattr(module, "m", module) for module in (torch.backends.cudnn, torch.backends.cudnn.rnn))
    patches.set(torch._C, "_has_cudnn", True)
    patches.update(backend, _init=_start, __cudnn_version=_C.CUDNN_VERSION)
    patches.set(recurrent, "_cudnn", types.SimpleNamespace(RNNMode=_MODES))
