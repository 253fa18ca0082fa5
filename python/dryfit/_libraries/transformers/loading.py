"""from_pretrained with weights that have no contents, or with no checkpoint at all."""

import os
import threading
from collections.abc import Mapping
from typing import Any

import torch

from dryfit._hooks.process import Process
from dryfit._libraries.safetensors import hollow, light

_ROWS_COMPARED = 64


class _Loading(threading.local):
    empty_checkpoint = ""
    """Our file, if the model that this thread is loading has no checkpoint of its own."""


_loading = _Loading()


def has_own_head(config: Any, fields: Mapping[str, Any]) -> bool:
    """The T5 family's classes always tie the output layer, and `from_pretrained` unties it again. Their fields tell."""
    says_untied = fields.get("tie_word_embeddings") is False or fields.get("scale_decoder_outputs") is False
    return says_untied and config.is_encoder_decoder and getattr(config, "tie_word_embeddings", False)


def _is_own_head(model: Any, name: str) -> bool:
    return name.startswith("lm_head") and has_own_head(model.config, vars(model.config))


def _write_checkpoint(tensors: dict[str, torch.Tensor]) -> None:
    hollow.write(_loading.empty_checkpoint, light.header_for(tensors, {"format": "pt"}))


def find_files(process: Process, original: Any, /, **arguments: Any) -> Any:
    """Where there are no safetensors headers to read, it names a file that `load_own_shapes` fills in."""
    _loading.empty_checkpoint = ""
    source = arguments["pretrained_model_name_or_path"]
    if not process.is_virtual or source is None or arguments["gguf_file"] is not None:
        return original(**arguments)
    try:
        # Any other format would have to be downloaded whole.
        files, metadata = original(**arguments | ({} if os.path.exists(source) else {"use_safetensors": True}))
        if all(map(hollow.could_hold_weights, files)):
            return files, metadata
    except OSError:
        pass
    process.assume(hollow.CONFIGURATION_ALONE.format(source))
    _loading.empty_checkpoint = os.path.join(process.folder, f"no-weights-{os.urandom(8).hex()}.safetensors")
    # If the configuration names no dtype, transformers takes that of the checkpoint's first tensor.
    _write_checkpoint({"any": torch.empty(1, dtype=torch.float32, device="meta")})
    return [_loading.empty_checkpoint], None


def pack_afresh(_process: Process, original: Any, quantizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A model's own shapes are those of weights that bitsandbytes has yet to pack."""
    if _loading.empty_checkpoint and type(quantizer).__name__.startswith("Bnb"):
        quantizer.pre_quantized = False
    return original(quantizer, *args, **kwargs)


def load_own_shapes(_process: Process, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _loading.empty_checkpoint:
        model = next(each for each in args if isinstance(each, torch.nn.Module))  # Some releases pass its class first.
        state = model.state_dict(keep_vars=True)
        # Release 5 ties weights after loading, and release 4 has tied them already.
        first_names = {id(value): name for name, value in reversed(state.items())}.values()
        tied = {*getattr(model, "all_tied_weights_keys", ()), *state.keys() - first_names}
        _write_checkpoint(
            {
                # ZeRO-3 leaves each weight empty.
                name: torch.empty(getattr(value, "ds_shape", value.shape), dtype=value.dtype, device="meta")
                for name, value in state.items()
                if name not in tied or _is_own_head(model, name)
            }
        )
        _loading.empty_checkpoint = ""
    return original(*args, **kwargs)


def _differ(process: Process, model: Any, pair: tuple[str, str]) -> bool:
    if not all(name in process.checkpoints and model.get_parameter(name).dim() > 0 for name in pair):
        return False
    first_reader, second_reader = (process.checkpoints[name] for name in pair)
    if first_reader is None or second_reader is None:  # With no values to ask, the configuration decides.
        return _is_own_head(model, pair[0])
    rows = min(_ROWS_COMPARED, *(len(model.get_parameter(name)) for name in pair))
    return not first_reader(pair[0])[:rows].float().equal(second_reader(pair[1])[:rows].float())


def tie_only_equal_weights(process: Process, original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Release 5 keeps two weights apart if a checkpoint has different values for them. Weights without contents
    cannot show that, so the checkpoint itself is asked."""
    if (missing_keys := args[0] if args else kwargs.get("missing_keys")) is not None:  # Only from_pretrained has them.
        for pair in list(model.all_tied_weights_keys.items()):
            if missing_keys.isdisjoint(pair) and _differ(process, model, pair):
                del model.all_tied_weights_keys[pair[0]]
    return original(model, *args, **kwargs)
