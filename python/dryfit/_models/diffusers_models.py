"""diffusers:ID and diffusers:FOLDER: a pipeline's denoiser. Only configurations are read."""

import functools
import json
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from dryfit import _C
from dryfit._errors import Error, UsageError
from dryfit._models import torch_model
from dryfit._models.diffusers_inputs import make_inputs
from dryfit._models.libraries import require

_DENOISERS = ("unet", "transformer")


def _find_file(name: str, file: str) -> str | None:
    folder = os.path.expanduser(name)
    if os.path.isdir(folder):
        return path if os.path.isfile(path := os.path.join(folder, file)) else None
    if folder.endswith(".json") or folder.startswith((".", os.sep)) or not name:
        raise UsageError(f"There is no folder '{folder}'. diffusers: takes a pipeline's ID, or its folder.")
    hub = require("huggingface_hub", "diffusers:ID")
    try:
        return str(hub.hf_hub_download(name, file))
    except hub.errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # Its errors come from several network libraries.
        raise Error(
            f"Cannot get {file} of '{name}' from the Hugging Face Hub ({type(error).__name__}). Check the ID and "
            "the network, log in if the model is gated, or use diffusers:FOLDER."
        ) from error


def _read(name: str, file: str) -> dict[str, Any]:
    """Empty if the pipeline has no such file."""
    if (path := _find_file(name, file)) is None:
        return {}
    try:
        with open(path, "rb") as stream:
            fields = json.load(stream)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise UsageError(f"{path} is not a configuration of diffusers, which is a JSON object.")
    return fields


def _configurations(read: Callable[[str], dict[str, Any]], name: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The configurations of the denoiser and of the autoencoder."""
    index = read("model_index.json")
    part = next((part for part in _DENOISERS if part in index and index[part] != [None, None]), None)
    if index and part is None:
        raise UsageError(f"The pipeline '{name}' has no unet or transformer. Give its denoiser's own folder.")
    file = f"{part}/config.json" if part else "config.json"
    config = read(file)
    if "_class_name" not in config:
        hint = "Use hf: for a transformers model." if "model_type" in config else "Give a pipeline or its denoiser."
        raise UsageError(f"'{name}' has no {'' if part else 'model_index.json, and no '}{file} of diffusers. {hint}")
    if config.get("quantization_config"):
        raise UsageError(f"'{name}' is quantized. Remove \"quantization_config\" from {file}, and use --quantize.")
    coder = next((coder for coder in ("vae", "vqvae", "movq") if coder in index), None)
    return config, read(f"{coder}/config.json") if coder else {}


def _noise_loss(output: Any) -> torch.Tensor:
    prediction = output[0].float()
    return nn.functional.mse_loss(prediction, torch.randn_like(prediction))


def _make(model_class: Any, config: dict[str, Any], coder: dict[str, Any], options: _C.Options) -> torch_model.Program:
    facts = _C.ModelFacts(batch=options.batch)
    module = model_class.from_config(config)
    inputs = make_inputs(module, coder, options, facts)
    note = (
        f"Only the denoiser, {type(module).__name__}, is on the GPU, as when latents and text embeddings are "
        "computed beforehand. Autoencoders and text encoders beside it take more: use `run` on your script for those."
    )
    facts.assumptions = [*facts.assumptions, note]
    return torch_model.Program(module, kwargs=inputs, loss_fn=_noise_loss, facts=facts)


def resolve(name: str) -> _C.Workload:
    config, coder = _configurations(functools.partial(_read, name), name)
    diffusers = require("diffusers", "diffusers:")
    model_class = getattr(diffusers, str(config["_class_name"]), None)
    if not (isinstance(model_class, type) and issubclass(model_class, diffusers.ModelMixin)):
        raise UsageError(
            f"diffusers {diffusers.__version__} has no model '{config['_class_name']}'. "
            "Code from the Hub is never run: build such a model in FILE.py:FUNCTION."
        )
    make = functools.partial(_make, model_class, config, coder)
    return _C.Workload(f"diffusers:{name}", functools.partial(torch_model.build, make))
