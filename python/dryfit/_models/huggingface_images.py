"""An image for a vision-language model. Its own processor cuts the image up, and its own encoder counts the tokens."""

import inspect
import os
from collections.abc import Mapping
from typing import Any

import torch

from dryfit import _C, _torch
from dryfit._errors import UsageError
from dryfit._models import images
from dryfit._tensors import tensors_in

_USUAL_SIDE = 448
_LONGEST_SIDE = 4096  # A processor's larger "sizes" are areas.
# A processor's settings that a model's configuration repeats, under these names.
_SHARED_SETTINGS = {
    "patch_size": "patch_size",
    "temporal_patch_size": "temporal_patch_size",
    "merge_size": "spatial_merge_size",
    "image_grid_pinpoints": "image_grid_pinpoints",
    "max_image_tiles": "max_num_tiles",
}


def takes_images(module: Any) -> bool:
    accepted = inspect.signature(module.forward).parameters
    is_decoder = module.can_generate() and not module.config.is_encoder_decoder
    return is_decoder and module.main_input_name == "input_ids" and "pixel_values" in accepted


def _encoder_side(config: Any) -> int | None:
    side = getattr(getattr(config, "vision_config", None), "image_size", None)
    return side[0] if isinstance(side, (list, tuple)) else side


def _settings_from(config: Any, usual: Any) -> dict[str, Any]:
    """A processor's defaults suit one size of its family, so they are brought in line with this model."""
    settings = {}
    for setting, name in _SHARED_SETTINGS.items():
        value = getattr(getattr(config, "vision_config", None), name, None) or getattr(config, name, None)
        if value and isinstance(default := getattr(usual, setting, None), (int, list)):
            settings[setting] = value[0] if isinstance(default, int) and not isinstance(value, int) else value
    given = {name: getattr(usual, name, None) for name in ("max_image_size", "crop_size", "size")}
    sizes = {name: dict(size) for name, size in given.items() if size and not isinstance(size, int)}
    tile = max((side for side in next(iter(sizes.values()), {}).values() if side), default=0)
    if (side := _encoder_side(config)) and 0 < tile <= _LONGEST_SIDE:
        for name, size in sizes.items():
            settings[name] = {key: each * side // tile for key, each in size.items() if each}
    return settings


def _saved_settings(source: str) -> dict[str, Any]:
    """The settings of the processor in the model's folder or repository, if it has one."""
    from transformers import ImageProcessingMixin

    if os.path.isfile(source):
        return {}
    try:
        return dict(ImageProcessingMixin.get_image_processor_dict(source)[0])
    except OSError:
        return {}


def _processor(config: Any, saved: Mapping[str, Any]) -> Any:
    from transformers.models.auto import image_processing_auto as auto

    found: Any = auto.IMAGE_PROCESSOR_MAPPING[type(config)]
    kind = found.get("torchvision") or found["pil"]
    if named := saved.get("image_processor_type"):
        kind = auto.get_image_processor_class_from_name(named.removesuffix("Fast")) or kind
    return kind.from_dict(dict(saved)) if saved else kind(**_settings_from(config, kind()))


def _for_batch(value: Any, batch: int, dtype: torch.dtype) -> Any:
    """Processors join their images along the first dimension."""
    if not isinstance(value, torch.Tensor):
        return value * batch
    # The values stay known: some models look at them to drop the tiles that are only padding.
    moved = value.to(torch.get_default_device(), dtype if value.is_floating_point() else None)
    return moved.repeat(batch, *[1] * (moved.dim() - 1))


def _image_tokens(module: Any, inputs: Mapping[str, Any]) -> int:
    if "aspect_ratio_ids" in inputs:
        return 1  # The text reads the image through cross-attention.
    encode = getattr(module, "get_image_features", None) or module.base_model.get_image_features
    accepted = inspect.signature(encode).parameters
    features = encode(**{name: value for name, value in inputs.items() if name in accepted}).pooler_output
    return sum(each.numel() for each in tensors_in(features)) // int(module.get_input_embeddings().embedding_dim)


def _with_image(
    module: Any, saved: Mapping[str, Any], shape: list[int], tokens: torch.Tensor
) -> tuple[dict[str, Any], int]:
    accepted = inspect.signature(module.forward).parameters
    with torch.device("cpu"):
        image = torch.full(shape, 200, dtype=torch.uint8)
        made = _processor(module.config, saved)([[image]], return_tensors="pt", input_data_format="channels_first")
    made = {name: value for name, value in made.items() if name in accepted}
    count = _image_tokens(module, {name: _for_batch(value, 1, module.dtype) for name, value in made.items()})
    if count >= tokens.size(1):
        return {}, count
    inputs = {name: _for_batch(value, len(tokens), module.dtype) for name, value in made.items()}
    is_image = (torch.arange(tokens.size(1)) < count).expand_as(tokens)
    inputs["input_ids"] = tokens.masked_fill(is_image, module.config.image_token_id)
    inputs |= {name: is_image.long() for name in accepted if name.endswith("token_type_ids")}
    if "cross_attention_mask" in accepted:
        inputs["cross_attention_mask"] = tokens.new_ones(*tokens.shape, *inputs["aspect_ratio_mask"].shape[1:])
    if _torch.current():  # Where it is cheap, make sure that the model takes all this.
        module(**inputs, use_cache=False)
    return inputs, count


def add_image(module: Any, tokens: torch.Tensor, options: _C.Options, facts: _C.ModelFacts) -> dict[str, Any]:
    """The inputs with one image at the start of each sample, or none where that cannot be done. It says which."""
    saved = _saved_settings(module.config.name_or_path)
    side = _encoder_side(module.config) or _USUAL_SIDE
    shape = images.sample_shape(options, [3, side, side])
    shown = "x".join(map(str, shape))
    with torch.no_grad(), _torch.untracked():
        try:
            inputs, count = _with_image(module, saved, shape, tokens)
            problem = f"An image of {shown} takes {count:,} tokens, so --seq must be more than that"
        except Exception as error:  # A model's own code may raise anything if the inputs do not suit it.
            reason = " ".join(str(error).split())[:120]
            inputs = {}
            problem = f"dryfit cannot give {type(module).__name__} an image ({type(error).__name__}: {reason})"
    if not inputs and options.input:
        raise UsageError(f"{problem}. Drop --input for text alone, or build the inputs in FILE.py:FUNCTION.")
    if inputs:
        facts.input = shape
        note = f"Each sample starts with one image of {shown}, which takes {count:,} of its tokens"
        note += "." if saved else ", by the default settings of the model's processor."
        note += "" if options.input else " Set your own size with --input."
    else:
        note = f"{problem}. Samples are text alone, and the image encoder costs only its weights."
    facts.assumptions = [*facts.assumptions, note]
    return inputs
