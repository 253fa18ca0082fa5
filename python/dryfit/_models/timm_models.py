"""timm:NAME"""

import functools
from typing import Any

from dryfit import _C
from dryfit._errors import UsageError
from dryfit._models import images, torch_model
from dryfit._models.libraries import require


def _make(timm: Any, name: str, options: _C.Options) -> torch_model.Program:
    config = timm.get_pretrained_cfg(name)
    usual = list(config.input_size) if config else [3, 224, 224]
    shape = images.sample_shape(options, usual)
    settings: dict[str, Any] = {}
    if shape[0] != usual[0]:
        settings["in_chans"] = shape[0]
    if shape[1:] != usual[1:] and config and config.fixed_input_size:
        settings["img_size"] = tuple(shape[1:])
    return images.classifier(timm.create_model(name, pretrained=False, **settings), options, shape)


def resolve(name: str) -> _C.Workload:
    timm = require("timm", "timm:NAME")
    if not timm.is_model(name):
        hint = _C.did_you_mean(name, timm.list_models())
        raise UsageError(f"Unknown timm model '{name}'. {hint}timm.list_models() lists them all.")
    return _C.Workload(f"timm:{name}", functools.partial(torch_model.build, functools.partial(_make, timm, name)))
