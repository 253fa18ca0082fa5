"""The `quantization_config` of a transformers configuration."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from dryfit import _C, _rules, _torch
from dryfit._errors import UsageError
from dryfit._models import quantized, techniques
from dryfit._torch.packing import Packed

_PACKED_INTEGERS = ("gptq", "awq")
_TRAINED_UNPACKED = ("fp8", "mxfp4")  # Their kernels have no backward.


class _PackedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, layer: "_PackedLinear") -> torch.Tensor:
        ctx.layer = layer
        return nn.functional.linear(x, layer.unpacked(x.dtype), layer.bias)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient @ ctx.layer.unpacked(gradient.dtype), None


class _PackedLinear(nn.Linear):
    """The tensors of a GPTQ or AWQ checkpoint. As in their training kernels, each product unpacks the weight first."""

    def __init__(self, old: Any, bits: int, group_size: int, has_group_indices: bool) -> None:
        outputs, inputs = old.weight.shape if isinstance(old, nn.Linear) else old.weight.shape[::-1]
        super().__init__(inputs, outputs, bias=False, device="meta")
        groups = -(-inputs // group_size) if group_size > 0 else 1
        self.weight = nn.Parameter(torch.empty(-(-inputs * bits // 32), outputs, dtype=torch.int32), False)
        self.scales = torch.empty(groups, outputs, dtype=torch.float16)
        self.zeros = torch.empty(groups, -(-outputs * bits // 32), dtype=torch.int32)
        self.group_indices = torch.empty(inputs * has_group_indices, dtype=torch.int32)
        self.register_parameter("bias", None if old.bias is None else old.bias.requires_grad_(False))
        vars(self.weight)["dryfit_packed"] = Packed(inputs * outputs, [self.scales, self.zeros, self.group_indices])

    def unpacked(self, dtype: torch.dtype) -> torch.Tensor:
        weight = self.weight.new_empty(self.out_features, self.in_features, dtype=dtype)
        _rules.record_kernel("unpack_weight", [self.weight, self.scales, self.zeros], [weight], kind="elementwise")
        return weight

    def forward(self, x: torch.Tensor) -> Any:
        return _PackedProduct.apply(x, self)


def _pack_integers(module: Any, method: str, settings: Mapping[str, Any], front: _torch.Front) -> str:
    bits, group_size = settings.get("bits", settings.get("w_bit", 4)), settings.get("group_size", 128)
    if bits not in (2, 3, 4, 8) or not isinstance(group_size, int):
        raise UsageError(f"{method} cannot have {bits!r} bits in groups of {group_size!r}. Give 2, 3, 4 or 8 bits.")
    if any("experts" in name and weight.dim() == 3 for name, weight in module.named_parameters()):
        raise UsageError(f"A mixture of experts in {method} is not modelled. Use 'dryfit run' on your own script.")
    kept = quantized.kept_layers(module, None) + quantized.kept_layers(
        module, settings.get("modules_to_not_convert") or []
    )
    names = [name for name, part in module.named_modules() if quantized.is_plain_linear(part) and name not in kept]
    for name in names:
        module.set_submodule(name, _PackedLinear(module.get_submodule(name), bits, group_size, method == "gptq"))
    front.packing.readers.append(lambda weight: getattr(weight, "dryfit_packed", None))
    return (
        f"{len(names)} frozen Linear layers are held as {method} stores them, in {bits} bits. Each product unpacks "
        "one weight first; the kernels that the real run picks may do without that copy."
    )


def method_of(settings: Any, path: str) -> str:
    """Refuses what `apply` could not carry out."""
    if not isinstance(settings, Mapping):
        raise UsageError(f'"quantization_config" in {path} must be an object.')
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    method = "bitsandbytes" if is_bitsandbytes else str(settings.get("quant_method")).lower()
    if not is_bitsandbytes and method not in (*_PACKED_INTEGERS, *_TRAINED_UNPACKED):
        raise UsageError(
            f"{path} describes a model quantized with '{method}'. dryfit knows bitsandbytes in 4 or 8 bits, gptq, awq, "
            'fp8 and mxfp4. Remove "quantization_config", and add --quantize if you like.'
        )
    return method


def apply(module: Any, method: str, settings: Mapping[str, Any], options: _C.Options) -> str:
    """Quantizes the model as `from_pretrained` would. Returns the assumption that says so."""
    if method in _TRAINED_UNPACKED and not options.inference:
        return f"transformers cannot train {method} weights, so they are unpacked, as its dequantize=True loads them."
    front = _torch.current()
    if method in _TRAINED_UNPACKED or front is None:
        raise UsageError(f'dryfit cannot run {method} weights here. Remove "quantization_config" to run them unpacked.')
    if options.quantize or options.case or options.parallel.lower() in ("fsdp", "tp"):
        raise UsageError("This model is quantized already, so --quantize, --case and sharding do not apply. Drop them.")
    if method in _PACKED_INTEGERS:
        return _pack_integers(module, method, settings, front)
    code, assumption = quantized.bitsandbytes_source(module, {"bnb_4bit_compute_dtype": "float32", **settings})
    techniques.execute(code, module)
    return assumption
