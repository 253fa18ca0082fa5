"""The source that puts bitsandbytes' layers in place of a model's Linear ones."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from dryfit._errors import UsageError
from dryfit._models.libraries import require
from dryfit._tensors import modules_in, parameters_in

_CODE = """\
import bitsandbytes as bnb
for name, old in list(model.named_modules()):
    if {chosen}:
        weight = {weight}
        new = bnb.nn.{layer}
        new.weight = bnb.nn.{parameter}.to("cuda")
        new.bias = old.bias if old.bias is None else old.bias.requires_grad_(False)
        model.set_submodule(name, new)
        del old, weight
model.is_loaded_in_{bits}bit = True  # From this, peft knows which adapters to use.
"""


def is_plain_linear(module: nn.Module) -> bool:
    """transformers quantizes no subclass either: its owner may read the weight and never call it."""
    utilities = sys.modules.get("transformers.pytorch_utils")
    return type(module) is nn.Linear or (utilities is not None and type(module) is utilities.Conv1D)


def kept_layers(module: Any, skipped: list[str] | None) -> list[str]:
    layers = {name: part for name, part in modules_in(module) if is_plain_linear(part)}
    if skipped is not None:
        return [name for name in layers if any(f".{pattern}." in f".{name}." for pattern in skipped)]
    if not hasattr(module, "get_output_embeddings"):
        return []
    skipped = require("transformers.quantizers.base", "--quantize").get_keys_to_not_convert(module)
    return kept_layers(module, [*skipped, *(getattr(module, "_keep_in_fp32_modules", None) or ())])


def _compute_dtype(weight: torch.Tensor) -> torch.dtype:
    if weight.dtype in (torch.float16, torch.bfloat16):
        return weight.dtype
    return torch.bfloat16 if torch.cuda.get_device_capability()[0] >= 8 else torch.float16


def bitsandbytes_source(module: nn.Module, settings: Mapping[str, Any]) -> tuple[str, str]:
    """The code that quantizes `model`, and an assumption that describes it. `settings` are BitsAndBytesConfig's."""
    require("bitsandbytes", "A quantized model")
    kept = kept_layers(module, settings.get("llm_int8_skip_modules"))
    layers: list[Any] = [
        part for name, part in modules_in(module) if name and is_plain_linear(part) and name not in kept
    ]
    if not layers:
        raise UsageError("--quantize packs the Linear layers inside a model, and this one has none left to pack.")
    is_transposed = any(not isinstance(layer, nn.Linear) for layer in layers)
    chosen = 'type(old).__name__ in ("Linear", "Conv1D")' if is_transposed else "type(old) is torch.nn.Linear"
    weight = "old.weight.data" + (" if isinstance(old, torch.nn.Linear) else old.weight.data.T" * is_transposed)
    if settings.get("load_in_8bit"):
        bits, threshold = 8, settings.get("llm_int8_threshold", 6.0)
        layer = f'Linear8bitLt(*weight.shape[::-1], has_fp16_weights=False, threshold={threshold!r}, device="meta")'
        parameter, form = "Int8Params(weight.cpu(), requires_grad=False)", "int8"
    else:
        bits, kind = 4, settings.get("bnb_4bit_quant_type", "fp4")
        named = settings.get("bnb_4bit_compute_dtype")
        dtype = getattr(torch, str(named), None) if named else _compute_dtype(layers[0].weight)
        if kind not in ("nf4", "fp4") or not isinstance(dtype, torch.dtype):
            raise UsageError(f"bitsandbytes has no 4-bit type '{kind}' that computes in {named}. Use nf4 or fp4.")
        is_nested = bool(settings.get("bnb_4bit_use_double_quant"))
        layer = f'Linear4bit(*weight.shape[::-1], compute_dtype={dtype}, quant_type="{kind}", device="meta")'
        parameter = f'Params4bit(weight, quant_type="{kind}", compress_statistics={is_nested}, module=new)'
        form = f"{kind}{' with double quantization' * is_nested}, computing in {str(dtype).removeprefix('torch.')}"
    chosen += f" and name not in {kept!r}" if kept else ""
    packed = sum(layer.weight.numel() for layer in layers)
    rest = sum(parameter.numel() for parameter in parameters_in(module).values()) - packed
    assumption = (
        f"bitsandbytes holds {len(layers)} frozen Linear layers as {form}. The other {rest:,} parameters keep their "
        "dtype; peft's prepare_model_for_kbit_training would widen them, and the activations, to fp32."
    )
    return _CODE.format(chosen=chosen, weight=weight, layer=layer, parameter=parameter, bits=bits), assumption


def settings_for(name: str) -> dict[str, Any]:
    """What --quantize means: the settings of the QLoRA paper, or of LLM.int8()."""
    if name.strip().lower() == "int8":
        return {"load_in_8bit": True}
    return {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
