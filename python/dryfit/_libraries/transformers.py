"""transformers: its checkpoints, the Trainer's loop, loading without weights, and kernels from the Hub."""

from __future__ import annotations

import os
import re
import sys
from typing import TYPE_CHECKING, Any

from dryfit._libraries import Library, flash_attn, kernels

if TYPE_CHECKING:
    from dryfit._hooks.process import Process
    from dryfit._torch import Front

library = Library(
    "transformers",
    newest_known="5.27",
    environment={"DISABLE_SAFETENSORS_CONVERSION": "1"},  # It would open a pull request on the model's repository.
    caching_modules=("transformers.integrations.moe", "transformers.utils.import_utils"),
)
_ROWS_COMPARED = 64
_PASSES_INSPECTED = 2
_STEPS_BEFORE_EVALUATION = 3
_IN_EVAL_MODE = (
    "Gradient checkpointing is switched on, but does nothing, because the model is in eval mode, as from_pretrained "
    "leaves it. So these activations are all kept. Call model.train()."
)
_KEEPS_LOGITS = (
    "The Trainer keeps every batch's predictions on the GPU. Reduce them with preprocess_logits_for_metrics, or set "
    "eval_accumulation_steps or batch_eval_metrics."
)


@library.on_gpu("transformers.modeling_utils")
def _guard_models(front: Front, module: Any) -> None:
    front.savers.guard_folder_savers(module.PreTrainedModel, "save_pretrained", "push_to_hub")


@library.on_gpu("transformers.cache_utils")
def _name_the_kv_cache(front: Front, module: Any) -> None:
    import torch

    from dryfit import _C

    def update(original: Any, *args: Any, **kwargs: Any) -> Any:
        keys_and_values = original(*args, **kwargs)
        if not torch.compiler.is_compiling():
            for tensor in keys_and_values:
                if isinstance(tensor, torch.Tensor):
                    front.gpu.label(tensor, _C.Category.temporaries, "KV cache")
        return keys_and_values

    front.patches.wrap(module.Cache, "update", update)


@library.on_gpu("transformers.trainer")
def _guard_trainer(front: Front, module: Any) -> None:
    front.savers.guard_folder_savers(module.Trainer, "_save_checkpoint", "save_model", "save_state", "push_to_hub")


@library.on_gpu("transformers.modeling_utils")
def _leave_out_hub_kernels(front: Front, module: Any) -> None:
    """from_pretrained would download compiled CUDA code, which cannot run here."""

    def keep_torchs_own(_original: Any, _model: Any, use_kernels: bool, *_args: Any, **_kwargs: Any) -> None:
        if use_kernels:
            front.gpu.assume("transformers runs without its kernels from the Hub, which can need less memory and time.")

    front.patches.wrap(module.PreTrainedModel, "set_use_kernels", keep_torchs_own)


@library.on_gpu("transformers.generation.stopping_criteria")
def _never_end_early(front: Front, module: Any) -> None:
    """A guessed token can happen to be the end token."""
    from dryfit import _C

    def has_ended(original: Any, criterion: Any, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
        ended = original(criterion, input_ids, *args, **kwargs)
        return ended.zero_() if _C.is_virtual(input_ids) and _C.known_values(input_ids) is None else ended

    front.patches.wrap(module.EosTokenCriteria, "__call__", has_ended)


@library.on_gpu("transformers.generation.utils")
def _generate_ordinary_tokens(front: Front, module: Any) -> None:
    """GRPO and its kin cut each completion at its end token, and train on the rest. So the tokens need values."""
    import torch

    from dryfit import _C

    def generate(original: Any, model: Any, inputs: Any = None, *args: Any, **kwargs: Any) -> Any:
        result = original(model, inputs, *args, **kwargs)
        sequences = getattr(result, "sequences", result)
        vocabulary = getattr(model.config.get_text_config(decoder=True), "vocab_size", None)
        if torch.is_tensor(sequences) and _C.is_virtual(sequences) and sequences.dim() == 2 and vocabulary:
            prompts = kwargs.get("input_ids", inputs)
            front.gpu.assume("Each generated sequence runs to its greatest length, and repeats one ordinary token.")
            front.on_made_up_value()
            with torch.inference_mode(sequences.is_inference()):
                prompts = None if prompts is None or model.config.is_encoder_decoder else prompts.clone()
                sequences.fill_(vocabulary // 2)
                if prompts is not None:
                    sequences.unflatten(0, (len(prompts), -1))[..., : prompts.shape[1]] = prompts[:, None]
        return result

    front.patches.wrap(module.GenerationMixin, "generate", generate)


@library.on_gpu("transformers.integrations.hub_kernels")
def _stand_in_for_flash_attn_from_the_hub(front: Front, module: Any) -> None:
    kernels.stand_in_for_flash_attn(front, module)


@library.on_gpu("transformers.modeling_utils")
def _provide_flash_attn_when_asked(front: Front, module: Any) -> None:
    utilities = sys.modules["transformers.modeling_flash_attention_utils"]

    def yes(*_args: Any, **_kwargs: Any) -> bool:
        return True

    def choose(original: Any, model: Any, attn_implementation: str | None, *args: Any, **kwargs: Any) -> Any:
        if asked := re.search(r"flash_attention_([23])$", attn_implementation or ""):
            version, table = int(asked[1]), utilities.FLASH_ATTENTION_COMPATIBILITY_MATRIX
            flash_attn.require(version)
            front.patches.set(utilities, f"is_flash_attn_{version}_available", yes)
            front.patches.callback(table.update, {version: table[version]})
            table[version] = table[version] | {"general_availability_check": yes}
        return original(model, attn_implementation, *args, **kwargs)

    front.patches.wrap(module.PreTrainedModel, "_check_and_adjust_attn_implementation", choose)
    # Some models import their flash attention only if this holds.
    front.patches.set(utilities, "is_flash_attn_available", yes)
    front.patches.set(utilities, "_loaded_implementation", None)  # It remembers the functions that it has found.


@library.on_gpu("transformers.modeling_utils")
def _notice_inactive_checkpointing(front: Front, _module: Any) -> None:
    """Its layers checkpoint only in training mode, and from_pretrained returns a model in eval mode."""
    import torch

    from dryfit import _C

    def inspect_model(model: Any, _inputs: Any) -> None:
        if front.steps.backward_passes > _PASSES_INSPECTED or not torch.is_grad_enabled():
            return
        for layer in model.modules():
            if not layer.training and vars(layer).get("gradient_checkpointing") is True:
                _C.observe("checkpointing-inactive", _IN_EVAL_MODE, front.modules.index_of(layer))

    front.modules.on_model_call.append(inspect_model)


@library.in_command("transformers.trainer")
def _look_ahead(process: Process, module: Any) -> None:
    """Asks the Trainer for an evaluation that is far off, and ends its loop so that the script goes on."""

    def train(original: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if process.lookout is None:
            return original(trainer, *args, **kwargs)
        vars(trainer.callback_handler)["dryfit_steps"] = 0
        with process.lookout.driven():
            return original(trainer, *args, **kwargs)

    def end_step(original: Any, handler: Any, arguments: Any, state: Any, /, *args: Any, **kwargs: Any) -> Any:
        control, lookout = original(handler, arguments, state, *args, **kwargs), process.lookout
        if lookout is None or "dryfit_steps" not in vars(handler):
            return control
        handler.dryfit_steps += 1
        if handler.dryfit_steps == 1:
            lookout.note_trainer(state.max_steps - state.global_step + 1, [handler.model, *handler.callbacks])
        if not control.should_training_stop and lookout.has_seen_enough():
            lookout.shorten()
            control.should_training_stop = True
        is_due = handler.dryfit_steps == _STEPS_BEFORE_EVALUATION and arguments.eval_strategy == "steps"
        is_last_chance = (
            control.should_training_stop and not lookout.has_validated and state.global_step < state.max_steps
        )
        control.should_evaluate |= is_due or (is_last_chance and arguments.eval_strategy != "no")
        return control

    def evaluate(original: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if process.lookout is not None:
            from dryfit import _C

            _C.observe("growth", _KEEPS_LOGITS)
        return original(trainer, *args, **kwargs)

    process.patches.wrap(module.Trainer, "train", train)
    process.patches.wrap(module.Trainer, "evaluation_loop", evaluate)
    process.patches.wrap(module.CallbackHandler, "on_step_end", end_step)


@library.in_command("transformers.modeling_utils")
def _tie_only_equal_weights(process: Process, module: Any) -> None:
    """transformers keeps two weights apart if a checkpoint has different values for them. Weights without contents
    cannot show that, so the checkpoint itself is asked."""

    def differ(model: Any, pair: tuple[str, str]) -> bool:
        if not all(name in process.checkpoints and model.get_parameter(name).dim() > 0 for name in pair):
            return False
        first_reader, second_reader = (process.checkpoints[name] for name in pair)
        if first_reader is None or second_reader is None:
            # With no values to ask, the configuration decides. The T5 family's says so in a way of its own.
            return pair[0].startswith("lm_head") and getattr(model.config, "scale_decoder_outputs", None) is False
        rows = min(_ROWS_COMPARED, *(len(model.get_parameter(name)) for name in pair))
        return not first_reader(pair[0])[:rows].float().equal(second_reader(pair[1])[:rows].float())

    def tie_weights(original: Any, model: Any, missing_keys: set[str] | None = None, *args: Any, **kwargs: Any) -> Any:
        if missing_keys is not None:  # Only `from_pretrained` passes them.
            for pair in list(model.all_tied_weights_keys.items()):
                if missing_keys.isdisjoint(pair) and differ(model, pair):
                    del model.all_tied_weights_keys[pair[0]]
        return original(model, missing_keys, *args, **kwargs)

    process.patches.wrap(module.PreTrainedModel, "tie_weights", tie_weights)


@library.in_command("transformers.modeling_utils")
def _load_from_configuration_alone(process: Process, module: Any) -> None:
    """Where there are no safetensors headers to read, the model's own shapes stand in for a checkpoint."""
    from dryfit._libraries.safetensors import hollow

    no_checkpoint = os.path.join(process.folder, f"no-weights-{os.getpid()}.safetensors")
    quantizers: list[Any] = []

    def choose_quantizer(original: Any, *args: Any, **kwargs: Any) -> Any:
        chosen = original(*args, **kwargs)
        quantizers[:] = chosen[:1]
        return chosen

    def find_files(original: Any, **arguments: Any) -> Any:
        source = arguments["pretrained_model_name_or_path"]
        if not process.fetches_no_weights or source is None or arguments["gguf_file"] is not None:
            return original(**arguments)
        try:
            # Any other format would have to be downloaded whole.
            files, metadata = original(**arguments | ({} if os.path.exists(source) else {"use_safetensors": True}))
            if all(map(hollow.could_hold_weights, files)):
                return files, metadata
        except OSError:
            pass
        process.assume(hollow.CONFIGURATION_ALONE.format(source))
        if quantizers and type(quantizers[0]).__name__.startswith("Bnb"):
            quantizers[0].pre_quantized = False  # The model's shapes are those of weights that are yet to be packed.
        # If the configuration names no dtype, transformers takes that of the checkpoint's first tensor.
        hollow.write(no_checkpoint, {"any": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}})
        return [no_checkpoint], None

    load = module.PreTrainedModel._load_pretrained_model

    def load_shapes(model: Any, state_dict: Any, checkpoint_files: Any, *args: Any, **kwargs: Any) -> Any:
        if checkpoint_files == [no_checkpoint]:
            from dryfit._libraries.safetensors.light import without_contents

            tied = model.all_tied_weights_keys
            if getattr(model.config, "scale_decoder_outputs", None) is False:
                tied.pop("lm_head.weight", None)
            state_dict = {
                name: without_contents(getattr(value, "ds_shape", value.shape), value.dtype)  # ZeRO-3 leaves it empty.
                for name, value in model.state_dict(keep_vars=True).items()
                if name not in tied
            }
        return load(model, state_dict, checkpoint_files, *args, **kwargs)

    process.patches.wrap(module, "_get_resolved_checkpoint_files", find_files)
    process.patches.set(module.PreTrainedModel, "_load_pretrained_model", staticmethod(load_shapes))
    process.patches.wrap(module, "get_hf_quantizer", choose_quantizer)
