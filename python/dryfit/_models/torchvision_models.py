"""torchvision:NAME"""

import functools
import inspect
from typing import Any

import torch

from dryfit import _C
from dryfit._errors import UsageError
from dryfit._models import images, torch_model
from dryfit._models.libraries import require

_BOXES_PER_IMAGE = 8
_KEYPOINTS = 17
_VIDEO_FRAMES = 16


def _targets(module: Any, height: int, width: int) -> dict[str, torch.Tensor]:
    corners = torch.linspace(0, 0.45, _BOXES_PER_IMAGE).unsqueeze(1) * torch.tensor([width, height])
    boxes = torch.cat([corners, corners + torch.tensor([width, height]) / 2], dim=1)
    targets = {"boxes": boxes, "labels": torch.ones(_BOXES_PER_IMAGE, dtype=torch.long)}
    heads = getattr(module, "roi_heads", None)
    if heads is not None and heads.has_mask():
        targets["masks"] = torch.ones(_BOXES_PER_IMAGE, height, width, dtype=torch.uint8)
    if heads is not None and heads.has_keypoint():
        centres = torch.cat([(boxes[:, :2] + boxes[:, 2:]) / 2, torch.ones(_BOXES_PER_IMAGE, 1)], dim=1)
        targets["keypoints"] = centres.unsqueeze(1).repeat(1, _KEYPOINTS, 1)
    return targets


def _detector(module: Any, options: _C.Options) -> torch_model.Program:
    side = max(module.transform.min_size)
    shape = images.sample_shape(options, [3, side, side])
    args: tuple[Any, ...] = ([torch.rand(shape) for _ in range(options.batch)],)
    facts = _C.ModelFacts(batch=options.batch, input=shape)
    if not options.inference:
        args += ([_targets(module, *shape[1:]) for _ in range(options.batch)],)
        facts.assumptions = [f"Each image has {_BOXES_PER_IMAGE} objects. Without weights, the whole backbone trains."]
    return torch_model.Program(module, args, facts=facts)


def _make(models: Any, name: str, options: _C.Options) -> torch_model.Program:
    builder = models.get_model_builder(name)
    task = builder.__module__.split(".")[2]
    settings: dict[str, Any] = {"weights": None}
    if "weights_backbone" in inspect.signature(builder).parameters:
        settings["weights_backbone"] = None
    if task in ("googlenet", "inception"):
        settings["init_weights"] = False
    if task == "vision_transformer" and options.input:
        settings["image_size"] = options.input[-1]
    module = builder(**settings)
    if task == "detection":
        return _detector(module, options)
    if task == "optical_flow":
        shape = images.sample_shape(options, [3, 368, 496])
        frames = tuple(torch.randn(options.batch, *shape) for _ in range(2))
        return torch_model.Program(module, frames, facts=_C.ModelFacts(batch=options.batch, input=shape))
    sizes = getattr(next(iter(models.get_model_weights(name))).value.transforms, "keywords", {})
    side = getattr(module, "image_size", None) or sizes.get("crop_size") or sizes["resize_size"]
    shape = images.sample_shape(options, [3, _VIDEO_FRAMES, *side] if task == "video" else [3, side, side])
    return images.classifier(module, options, shape, shape[1:] if task == "segmentation" else ())


def resolve(name: str) -> _C.Workload:
    models = require("torchvision", "torchvision:NAME").models
    if name.lower() not in models.list_models():
        hint = _C.did_you_mean(name, models.list_models())
        raise UsageError(f"Unknown torchvision model '{name}'. {hint}torchvision.models.list_models() lists them all.")
    return _C.Workload(
        f"torchvision:{name}", functools.partial(torch_model.build, functools.partial(_make, models, name))
    )
