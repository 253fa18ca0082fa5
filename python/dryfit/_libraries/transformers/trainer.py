"""The Trainer's loop, while dryfit looks ahead."""

from typing import Any

from dryfit._hooks.process import Process

_STEPS_BEFORE_EVALUATION = 3
_KEEPS_LOGITS = (
    "The Trainer keeps every batch's predictions on the GPU. Reduce them with preprocess_logits_for_metrics, or set "
    "eval_accumulation_steps or batch_eval_metrics."
)


def look_ahead(process: Process, module: Any) -> None:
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
