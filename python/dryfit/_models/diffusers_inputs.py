"""A denoiser's inputs. diffusers names an input alike in all its models, so each is made by its name."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from dryfit import _C
from dryfit._errors import UsageError

_TEXT_WIDTHS = (
    "caption_channels",
    "joint_attention_dim",
    "text_embed_dim",
    "text_dim",
    "cap_feat_dim",
    "context_in_dim",
    "encoder_hid_dim",
    "cross_attention_dim",
)
_CLIP_TOKENS = 77
_LONG_PROMPT_TOKENS = 512
# The lengths to which these models' pipelines pad a prompt.
_PROMPT_TOKENS = {"SD3": 77 + 256, "PixArt": 120, "Sana": 300, "AuraFlow": 256, "Mochi": 256, "LTX": 128}
_USUAL_IMAGE = (1024, 1024)
_USUAL_VIDEO = (49, 480, 832)
_SIZE_CONDITIONS = 6  # SDXL's original size, crop and target size.


def _first(config: Mapping[str, Any], *keys: str, default: Any = None) -> Any:
    return next((config[key] for key in keys if config.get(key)), default)


def _shown(shape: list[int]) -> str:
    return "x".join(map(str, shape))


@dataclasses.dataclass
class _Denoiser:
    name: str
    config: Mapping[str, Any]
    parameters: Mapping[str, inspect.Parameter]
    batch: int
    latent: list[int] = dataclasses.field(default_factory=list)  # Channels, any frames, height and width.
    tokens: int = 0

    @property
    def is_unet(self) -> bool:
        return "UNet" in self.name

    @property
    def is_video(self) -> bool:
        return "3D" in self.name or "Motion" in self.name

    @property
    def packing(self) -> int:
        """The pipelines of Flux and its kin make one token of each 2x2 latents."""
        return 2 if {"img_ids", "img_shapes"} & self.parameters.keys() else 1

    @property
    def grid(self) -> list[int]:
        return [side // self.packing for side in self.latent[-2:]]

    def floats(self, *sizes: int) -> torch.Tensor:
        return torch.randn(self.batch, *sizes)

    def integers(self, value: int, *sizes: int) -> torch.Tensor:
        return torch.full((self.batch, *sizes), value)


def _compression(model: _Denoiser, coder: Mapping[str, Any]) -> tuple[int, int]:
    """How many pixels along a side, and how many frames, one latent stands for."""
    if not coder and model.config["in_channels"] in (1, 3):
        return 1, 1
    stages = _first(coder, "block_out_channels", "encoder_block_out_channels", "dim_mult")
    usual = 2 ** (len(stages) - 1) if stages else 8
    usual_frames = math.prod(coder.get("temporal_expansions") or [4])
    frames = _first(coder, "temporal_compression_ratio", "scale_factor_temporal", default=usual_frames)
    if "video_coords" in model.parameters:  # LTX's autoencoder also cuts its input into patches.
        usual, frames = 32, 8
    side = _first(coder, "spatial_compression_ratio", "scale_factor_spatial", default=usual)
    return side, 1 if model.is_unet else frames


def _latent_shape(model: _Denoiser, coder: Mapping[str, Any], options: _C.Options, facts: _C.ModelFacts) -> list[int]:
    config = model.config
    if not config.get("in_channels"):
        raise UsageError(f"dryfit cannot tell what {model.name} denoises. Build its inputs in FILE.py:FUNCTION.")
    channels = config["in_channels"] // model.packing**2
    side, frames = _compression(model, coder)
    pixels = list(_USUAL_VIDEO if model.is_video else _USUAL_IMAGE)
    if own := config.get("sample_size") or [config.get("sample_height"), config.get("sample_width")]:
        sides = [own, own] if isinstance(own, int) else own
        pixels[-2:] = [each * side for each in sides] if all(sides) else pixels[-2:]
    usual = [3 if side > 1 else channels, *pixels]
    facts.input = shape = options.input or usual
    if len(shape) != len(usual) or shape[0] not in (usual[0], channels):
        raise UsageError(
            f"--input {_shown(shape)} does not suit this model. Give one sample's pixels, like {_shown(usual)}, or "
            f"its latents, which have {channels} channels."
        )
    latent = list(shape)
    if side > 1 and (shape[0] != channels or not options.input):
        latent = [channels, *((count - 1) // frames + 1 for count in shape[1:-2]), *(n // side for n in shape[-2:])]
    patch = config.get("patch_size") or 1
    step = model.packing * (patch if isinstance(patch, int) else patch[-1])
    if any(each == 0 or each % step for each in latent[-2:]):
        multiple = step * (side if latent != shape else 1)
        raise UsageError(
            f"--input {_shown(shape)} does not suit this model. Its sides must be multiples of {multiple}."
        )
    as_latents = f", or latents of {_shown(latent)}" if latent != shape else ""
    as_latents += f" if the autoencoder shrinks a side {side} times" if as_latents and not coder else ""
    fix = "" if options.input else " Set your own size with --input."
    facts.assumptions = [*facts.assumptions, f"Samples are {_shown(shape)}{as_latents}.{fix}"]
    return latent


def _prompt_tokens(model: _Denoiser, options: _C.Options, facts: _C.ModelFacts) -> int:
    usual = next((count for family, count in _PROMPT_TOKENS.items() if model.name.startswith(family)), None)
    usual = usual or (_CLIP_TOKENS if model.is_unet else _LONG_PROMPT_TOKENS)
    facts.seq = tokens = options.seq or model.config.get("max_text_seq_length") or usual
    if not options.seq:
        facts.assumptions = [*facts.assumptions, f"Prompts have {tokens} tokens. Set your own length with --seq."]
    return tokens


def _noisy_latents(model: _Denoiser) -> torch.Tensor:
    if model.packing > 1 or "video_coords" in model.parameters:
        return model.floats(math.prod(model.latent[1:]) // model.packing**2, model.config["in_channels"])
    if model.name.startswith("CogVideoX"):
        return model.floats(model.latent[1], model.latent[0], *model.latent[2:])
    return model.floats(*model.latent)


def _prompt(model: _Denoiser) -> torch.Tensor | None:
    width = _first(model.config, *_TEXT_WIDTHS)
    return model.floats(model.tokens, width if isinstance(width, int) else width[0]) if width else None


def _class_labels(model: _Denoiser) -> torch.Tensor | None:
    if model.config.get("class_embed_type") in ("projection", "simple_projection"):
        return model.floats(model.config["projection_class_embeddings_input_dim"])
    is_conditional = _first(model.config, "num_class_embeds", "class_embed_type", "num_embeds_ada_norm")
    return model.integers(0) if is_conditional else None


def _added_conditions(model: _Denoiser) -> dict[str, torch.Tensor] | None:
    config = model.config
    if not model.is_unet:
        return {"resolution": model.floats(2), "aspect_ratio": model.floats(1)}
    if config.get("addition_embed_type") == "text_time":
        width = config["projection_class_embeddings_input_dim"] - _SIZE_CONDITIONS * config["addition_time_embed_dim"]
        return {"text_embeds": model.floats(width), "time_ids": model.floats(_SIZE_CONDITIONS)}
    return {"image_embeds": model.floats(config["encoder_hid_dim"])} if config.get("encoder_hid_dim") else None


def _positions(model: _Denoiser, count: int) -> torch.Tensor:
    return torch.zeros(count, len(model.config["axes_dims_rope"]))


def _if_configured(key: str) -> Callable[[_Denoiser], torch.Tensor | None]:
    return lambda model: model.floats(model.config[key]) if model.config.get(key) else None


# Each returns None if this model does not need the input.
_MAKERS: dict[str, Callable[[_Denoiser], Any]] = {
    "sample": _noisy_latents,
    "hidden_states": _noisy_latents,
    "timestep": lambda model: model.integers(500),
    "encoder_hidden_states": _prompt,
    "encoder_attention_mask": lambda model: None if model.name.startswith("UNet") else model.integers(1, model.tokens),
    "encoder_hidden_states_mask": lambda model: model.integers(1, model.tokens),
    "pooled_projections": _if_configured("pooled_projection_dim"),
    "timestep_cond": _if_configured("time_cond_proj_dim"),
    "guidance": lambda model: model.floats() if model.config.get("guidance_embeds") else None,
    "class_labels": _class_labels,
    "added_cond_kwargs": _added_conditions,
    "img_ids": lambda model: _positions(model, math.prod(model.grid)),
    "txt_ids": lambda model: _positions(model, model.tokens),
    "img_shapes": lambda model: [[(1, *model.grid)]] * model.batch,
    "num_frames": lambda model: model.latent[1],
    "height": lambda model: model.latent[-2],
    "width": lambda model: model.latent[-1],
    "original_size": lambda model: model.floats(2),
    "target_size": lambda model: model.floats(2),
    "crop_coords": lambda model: model.floats(2),
}
# These inputs are required, although the signatures give them defaults.
_NEEDED = ("encoder_hidden_states_t5", "text_encoder_layers", "pose_hidden_states", "control_hidden_states")


def make_inputs(module: Any, coder: Mapping[str, Any], options: _C.Options, facts: _C.ModelFacts) -> dict[str, Any]:
    model = _Denoiser(type(module).__name__, module.config, inspect.signature(module.forward).parameters, options.batch)
    for name, parameter in model.parameters.items():
        is_named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if name not in _MAKERS and is_named and (parameter.default is parameter.empty or name in _NEEDED):
            raise UsageError(f"dryfit cannot make {model.name}'s input `{name}`. Build it in FILE.py:FUNCTION.")
    if "timestep" not in model.parameters:
        raise UsageError(f"{model.name} takes no timestep, so it is not a denoiser. Build it in FILE.py:FUNCTION.")
    model.latent = _latent_shape(model, coder, options, facts)
    if "encoder_hidden_states" in model.parameters and _first(model.config, *_TEXT_WIDTHS):
        model.tokens = _prompt_tokens(model, options, facts)
    inputs = {name: _MAKERS[name](model) for name in model.parameters if name in _MAKERS}
    return {name: value for name, value in inputs.items() if value is not None}
