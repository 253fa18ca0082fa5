"""hf:ID, hf:FOLDER and hf:FILE.json. Only the configuration is read."""

import contextlib
import copy
import functools
import importlib.util
import json
import os
from typing import Any

import torch

from dryfit import _C, _torch
from dryfit._errors import Error, UsageError
from dryfit._models import quantized_configs, torch_model
from dryfit._models.huggingface_inputs import make_inputs
from dryfit._models.libraries import require


def _config_file(name: str) -> str:
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        path = os.path.join(path, "config.json")
    if os.path.isfile(path):
        return path
    if path.endswith(".json") or path.startswith((".", os.sep)) or not name:
        raise UsageError(f"There is no file '{path}'. hf: takes a model's ID, a folder with config.json, or that file.")
    hub = require("huggingface_hub", "hf:ID")
    try:
        return str(hub.hf_hub_download(name, "config.json"))
    except Exception as error:  # Its errors come from several network libraries.
        raise Error(
            f"Cannot get config.json of '{name}' from the Hugging Face Hub ({type(error).__name__}). Check the ID "
            "and the network, log in if the model is gated, or use hf:FILE.json."
        ) from error


def _special_float(fields: dict[str, Any]) -> Any:
    """transformers writes infinity as {"__float__": "Infinity"}."""
    return float(fields["__float__"]) if list(fields) == ["__float__"] else fields


def _read_fields(transformers: Any, path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            # From bytes, it detects the encoding and a byte-order mark.
            fields = json.load(file, object_hook=_special_float)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from None
    fields = fields if isinstance(fields, dict) else {}
    model_type = fields.get("model_type")
    if model_type is None and "pretrained_cfg" in fields:
        raise UsageError(f"{path} describes a timm model. Use timm:{fields.get('architecture', 'NAME')}.")
    if not isinstance(model_type, str):
        raise UsageError(f'{path} has no "model_type". Give a transformers config.json.')
    if model_type not in transformers.CONFIG_MAPPING:
        hint = _C.did_you_mean(model_type, list(transformers.CONFIG_MAPPING))
        raise UsageError(
            f"transformers {transformers.__version__} has no model type '{model_type}'. {hint}"
            "Code from the Hub is never run: build such a model in FILE.py:FUNCTION."
        )
    return dict(fields)


def _make_config(transformers: Any, fields: dict[str, Any]) -> Any:
    config = transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(copy.deepcopy(fields))
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = 0  # Training needs one, and its value changes no cost.
    is_classifier = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
    for part in (config, config.get_text_config()):
        if (config.is_encoder_decoder or is_classifier) and getattr(part, "pad_token_id", None) is None:
            part.pad_token_id = 0  # Likewise.
    return config


def _model_class(transformers: Any, config: Any) -> Any:
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    tasks = ["SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM", "IMAGE_CLASSIFICATION"]
    tasks.append("IMAGE_TEXT_TO_TEXT")
    if getattr(config, "is_decoder", False):
        tasks.insert(0, "CAUSAL_LM")
    for table in [*(f"MODEL_FOR_{task}_MAPPING" for task in tasks), "MODEL_MAPPING"]:
        if found := getattr(transformers, table).get(type(config), None):
            return found[0] if isinstance(found, tuple) else found
    raise UsageError(f'transformers has no model for {type(config).__name__}. Name a class under "architectures".')


def _untie_head(module: Any, facts: _C.ModelFacts) -> None:
    head = module.get_output_embeddings()
    if head is not None:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        note = "The output layer has its own weight, as the configuration says. A checkpoint without one takes less."
        facts.assumptions = [*facts.assumptions, note]


def _keep_every_layer(config: Any, facts: _C.ModelFacts) -> None:
    """LayerDrop skips layers at random. A long run meets steps that skip none, and those must fit."""
    parts = [config, *(getattr(config, name, None) for name in config.sub_configs)]
    rates = [
        (part, name)
        for part in parts
        if part
        for name, rate in vars(part).items()
        if name.endswith(("layerdrop", "layer_drop")) and rate
    ]
    for part, name in rates:
        setattr(part, name, 0.0)
    if rates:
        facts.assumptions = [*facts.assumptions, "LayerDrop skips no layer, as in the costliest steps of a long run."]


def _skip_initialization() -> Any:
    home = "initialization" if importlib.util.find_spec("transformers.initialization") else "modeling_utils"
    return importlib.import_module(f"transformers.{home}").no_init_weights()


def _make(
    model_class: Any, config: Any, has_own_head: bool, quantization: tuple[str, Any] | None, options: _C.Options
) -> torch_model.Program:
    config = copy.deepcopy(config)
    facts = _C.ModelFacts(batch=options.batch)
    if not options.inference:
        _keep_every_layer(config, facts)
    # A real run needs real weights: leftover memory can hold NaNs and denormals, which change its speed.
    with _skip_initialization() if _torch.current() else contextlib.nullcontext():
        module = model_class._from_config(config)
    module.tie_weights()
    if has_own_head:
        _untie_head(module, facts)
    inputs = make_inputs(module, options, facts)
    if quantization:
        facts.assumptions = [*facts.assumptions, quantized_configs.apply(module, *quantization, options)]
    if "input_ids" in inputs:
        cache = (
            getattr(config, "use_cache", False)
            and module.can_generate()
            and not (options.checkpoint or options.checkpoint_blocks or options.compile)
        )
        facts.assumptions = [
            *facts.assumptions,
            f"{type(module).__name__} runs with {module.config._attn_implementation} attention, no padding and no "
            "kernels from the Hub" + (", and fills its KV cache, as its configuration says." if cache else "."),
        ]
    return torch_model.Program(module, kwargs=inputs, facts=facts)


def resolve(name: str) -> _C.Workload:
    from dryfit._libraries.transformers.loading import has_own_head

    path = _config_file(name)
    transformers = require("transformers", "hf:")
    fields = _read_fields(transformers, path)
    settings = fields.pop("quantization_config", None)
    quantization = (quantized_configs.method_of(settings, path), settings) if settings else None
    config = _make_config(transformers, fields)
    config.name_or_path = os.path.expanduser(name)
    make = functools.partial(
        _make, _model_class(transformers, config), config, has_own_head(config, fields), quantization
    )
    return _C.Workload(f"hf:{name}", functools.partial(torch_model.build, make))
