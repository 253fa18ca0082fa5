"""transformers: its checkpoints, tied weights and kernels from the Hub."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from dryfit._integrations import Library

if TYPE_CHECKING:
    from dryfit._front import Front
    from dryfit._script import Process

library = Library(
    "transformers",
    newest_known="5.27",
    caching_modules=("transformers.integrations.moe", "transformers.utils.import_utils"),
)
_ROWS_COMPARED = 64


@library.on_gpu("transformers.modeling_utils")
def _guard_models(front: Front, module: Any) -> None:
    front.savers.guard_folder_savers(module.PreTrainedModel, "save_pretrained", "push_to_hub")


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


@library.in_dry_run("transformers.modeling_utils")
def _tie_only_equal_weights(process: Process, module: Any) -> None:
    """transformers keeps two weights apart if a checkpoint has different values for them. Weights without contents
    cannot show that, so the checkpoint itself is asked."""

    def differ(model: Any, pair: tuple[str, str]) -> bool:
        if not all(name in process.checkpoints and model.get_parameter(name).dim() > 0 for name in pair):
            return False
        rows = min(_ROWS_COMPARED, *(len(model.get_parameter(name)) for name in pair))
        first, second = (process.checkpoints[name](name)[:rows].float() for name in pair)
        return not first.equal(second)

    def tie_weights(original: Any, model: Any, missing_keys: set[str] | None = None, *args: Any, **kwargs: Any) -> Any:
        if missing_keys is not None:  # Only `from_pretrained` passes them.
            for pair in list(model.all_tied_weights_keys.items()):
                if missing_keys.isdisjoint(pair) and differ(model, pair):
                    del model.all_tied_weights_keys[pair[0]]
        return original(model, missing_keys, *args, **kwargs)

    process.patches.wrap(module.PreTrainedModel, "tie_weights", tie_weights)
