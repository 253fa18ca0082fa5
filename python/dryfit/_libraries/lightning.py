"""Lightning: its checkpoints, and its loop of training and validation."""

import math
from typing import Any

import torch

from dryfit._hooks.process import Process


def save_without_buffer(process: Process, _original: Any, checkpoint: Any, filepath: Any) -> None:
    """Lightning saves into memory first, where the holes of a checkpoint without contents would be filled in."""
    process.made_up()
    if "://" in (path := str(filepath).removeprefix("file://")):
        process.assume(f"Nothing was written to {filepath}.")
    else:
        torch.save(checkpoint, path)


def look_ahead(process: Process, module: Any) -> None:
    """Validates at the end of a shortened epoch, where Lightning would wait for the loader's full length. And ends
    `fit`, so that the script goes on."""
    loop_type = module._TrainingEpochLoop

    def fit(original: Any, loop: Any, /, *args: Any, **kwargs: Any) -> Any:
        if process.lookout is None:
            return original(loop, *args, **kwargs)
        vars(loop.epoch_loop)["dryfit_first_step"] = len(process.lookout.step_ends)
        with process.lookout.driven():
            return original(loop, *args, **kwargs)

    def advance(original: Any, loop: Any, /, *args: Any, **kwargs: Any) -> None:
        lookout, trainer = process.lookout, loop.trainer
        if lookout is None or not lookout.is_driven:
            original(loop, *args, **kwargs)
            return
        before = len(lookout.step_ends)
        original(loop, *args, **kwargs)
        loop.dryfit_validates = False
        if len(lookout.step_ends) == before:
            return
        if before == loop.dryfit_first_step:
            steps = math.inf if trainer.max_epochs == -1 else trainer.num_training_batches * trainer.max_epochs
            steps /= trainer.accumulate_grad_batches
            steps = min(steps, trainer.max_steps) if trainer.max_steps > 0 else steps
            lookout.note_trainer(steps - trainer.global_step + 1, [trainer.lightning_module, *trainer.callbacks])
        if lookout.has_seen_enough():
            lookout.shorten()
            trainer.should_stop, trainer.fit_loop.min_epochs, loop.min_steps = True, 0, None
        is_due = lookout.is_at_end_of_pass or trainer.should_stop
        loop.dryfit_validates = is_due and (not lookout.has_validated or loop._should_check_val_epoch())

    def should_validate(original: Any, loop: Any, /, *args: Any, **kwargs: Any) -> bool:
        is_asked = vars(loop).pop("dryfit_validates", False) and loop.trainer.enable_validation
        return bool(original(loop, *args, **kwargs) or is_asked)

    process.patches.wrap(module._FitLoop, "run", fit)
    process.patches.wrap(loop_type, "advance", advance)
    process.patches.wrap(loop_type, "_should_check_val_fx", should_validate)
