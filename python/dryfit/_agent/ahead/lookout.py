"""Decides when a script has been followed far enough, and says what could not be reached."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from dryfit import _C, _torch
from dryfit._agent.ahead import source
from dryfit._agent.ahead.batches import Size, Sizes
from dryfit._agent.ahead.loaders import Loaders, Pass
from dryfit._hooks.process import Process
from dryfit._tensors import tensors_in
from dryfit._torch import Front

_FIRST_STEPS = 3
_EPOCHS = 3
# After the last change it goes on while that is cheap: until one of these is reached.
_QUIET_STEPS, _QUIET_EVENTS, _QUIET_SECONDS = 256, 100_000, 3
# The budget grows by this many times the first steps' cost, so that a large model gets as far as a small one must.
_ALLOWANCE_FOR_SIZE = 4
_LONG_RUN_STEPS = 100_000
_MORE = "Raise --look-ahead, or use --steps all."


class _Change(NamedTuple):
    """When something new was last seen."""

    step: int = 0
    epoch: int = 0
    event: int = 0
    time: float = 0


class Lookout:
    def __init__(self, process: Process, front: Front) -> None:
        self.process, self._front, self._gpu = process, front, front.gpu
        self.seconds: float = process.settings["look_ahead_seconds"]
        self.has_other_ranks = front.gpu.job.world_size > 1
        self.step_ends: list[int] = []
        self.real_steps = 0
        self.has_validated = False
        self.is_driven = False
        self._start, self._deadline = 0.0, math.inf
        self._has_shortened = False
        self._change, self._peak_bytes = _Change(), 0
        self._epochs: list[Pass] = []
        self._inputs, self._measured_at = Sizes(), -1
        self._loops_read: set[tuple[source.Line, ...]] = set()
        self._landmarks: dict[source.Landmark, int] = {}  # With how many weights had been trained when it was found.
        self._lines_seen: set[source.Line] = set()
        self._early_lines: set[source.Line] = set()
        self._early_headroom: float | None = None
        self._evaluated_last = False
        self._trained: set[int] = set()
        self._has_frozen = False
        self._grows_until_step = 0
        self._loaders = Loaders(self)
        front.modules.on_model_call.append(self._note_call)
        for owner, name in (
            (torch.no_grad, "__enter__"),
            (torch.inference_mode, "__enter__"),
            (torch.nn.Module, "eval"),
        ):
            process.patches.wrap(owner, name, self._note_lines)

    @property
    def backward_passes(self) -> int:
        return self._front.steps.backward_passes

    def is_own_process(self) -> bool:
        """False in a loader's worker, which has a copy of all this, and once the GPU has closed."""
        return torch.utils.data.get_worker_info() is None and _torch.current() is self._front

    @property
    def is_ending(self) -> bool:
        return self.process.is_stopping or self._gpu.ran_out_of_memory()

    @property
    def keeps_step(self) -> bool:
        """Whether other ranks need this one to make the steps that they make, so that no loader may be shortened."""
        return self.has_other_ranks and _C.keeps_step_with_others()

    def shorten(self) -> None:
        """The script is about to get less than it asked for."""
        self.process.made_up()
        self._has_shortened = True

    @contextlib.contextmanager
    def reading_data(self) -> Iterator[None]:
        """Reading has a budget of its own."""
        start = time.monotonic()
        yield
        self._deadline += time.monotonic() - start

    def note_trainer(self, real_steps: float, owners: list[Any]) -> None:
        """After a trainer's first step. `owners` are its model and callbacks, whose hooks may unfreeze weights."""
        self.real_steps = len(self.step_ends) - 1 + int(real_steps) if 0 < real_steps < math.inf else 0
        self._expect(source.thaws_in_hooks(owners))

    @contextlib.contextmanager
    def driven(self) -> Iterator[None]:
        """A trainer runs in this block, and asks `has_seen_enough`. The script then goes on to what follows it."""
        self.is_driven = True
        self._note_change()
        try:
            yield
        finally:
            self.is_driven = False

    @property
    def is_at_end_of_pass(self) -> bool:
        return bool(self._epochs) and self._epochs[-1].is_about_to_end()

    def note_pass(self, each: Pass) -> None:
        if each.record.trains and each not in self._epochs[-4:]:
            self._epochs.append(each)
        if not each.record.trains and self.step_ends and each.record.batches > 1:
            self._note_validation()

    def after_step(self, extends_last: bool) -> None:
        if extends_last and self.step_ends:
            self.step_ends.pop()
        self.step_ends.append(_C.event_position())
        steps, now = len(self.step_ends), time.monotonic()
        if steps > self.real_steps:  # The loops were misread, or others have begun.
            self.real_steps = 0
        if steps == _FIRST_STEPS:
            self._deadline = now + self.seconds + _ALLOWANCE_FOR_SIZE * (now - (self._start or now))
        if self._early_headroom is not None and self._gpu.allocated_bytes < self._early_headroom:
            self._lines_seen |= self._early_lines  # It would fit beside the optimizer's state too.
        if self._note_weights() or self._gpu.peak_allocated_bytes > 1.01 * self._peak_bytes:
            self._note_change()
        if not extends_last and not self.is_driven and (lines := source.running_lines()) not in self._loops_read:
            self._loops_read.add(lines)
            self._read_loops()

    def _read_loops(self) -> None:
        steps = len(self.step_ends)
        lengths = [each.record.real_batches for each in self._loaders.passes if each.is_open and each.may_end]
        try:
            rounds, landmarks = source.read_ahead(max(self.backward_passes // steps, 1), max(lengths, default=0))
        except Exception as error:  # The script's objects may raise anything, and the script must not fail for that.
            self._gpu.assume(f"The loops here could not be read ({type(error).__name__}), so their length is unknown.")
            return
        self.real_steps = max(self.real_steps, steps - 1 + rounds) if rounds else 0
        self._expect(landmarks)

    def should_stop(self) -> bool:
        """Asked before each update, from the fourth on."""
        return time.monotonic() > self._deadline + self.seconds if self.is_driven else self.has_seen_enough()

    def has_seen_enough(self) -> bool:
        if self.keeps_step and self.process.ranks is not None:
            return self.process.ranks.all_have_seen_enough(self._has_seen_enough_here())
        return self._has_seen_enough_here()

    def _has_seen_enough_here(self) -> bool:
        steps, now, change = len(self.step_ends), time.monotonic(), self._change
        if now > self._deadline:
            return True
        if steps < max(change.step + _FIRST_STEPS, self._grows_until_step) or self._doubts():
            return False
        epoch = self._epochs[-1] if self._epochs and not self.keeps_step else None
        if epoch and epoch.is_open and epoch.may_end and len(self._epochs) < max(_EPOCHS, change.epoch + 1):
            return False
        events = _C.event_position() - change.event
        if steps - change.step < _QUIET_STEPS and events < _QUIET_EVENTS and now - change.time < _QUIET_SECONDS:
            return False
        # A run that is nearly over may as well end, which leaves nothing to assume.
        rest = (self.real_steps - steps) / (steps - change.step)
        if rest > 0 and rest * events < 3 * _QUIET_EVENTS and rest * (now - change.time) < _QUIET_SECONDS:
            return False
        per_step = _C.find_growth(self.step_ends)[0]
        if self.growth_matters(per_step, per_step * (self.real_steps - steps) if self.real_steps else None):
            self._grows_until_step = steps + 1 + steps // 4
        return steps >= self._grows_until_step

    def growth_matters(self, bytes_per_round: int, bytes_to_come: int | None) -> bool:
        """Whether it could fill the card, so that it is worth following to see if it stops."""
        to_come = bytes_per_round * _LONG_RUN_STEPS if bytes_to_come is None else bytes_to_come
        return to_come > (self._gpu.total_bytes - self._gpu.gpu.context_bytes - self._gpu.allocated_bytes) / 4

    def waits_within_a_pass(self) -> bool:
        """Whether something is due at a certain step, which short passes might never add up to."""
        return any(each.is_scheduled and each.depth == 0 for each in self._unreached())

    def excuses(self, error: BaseException) -> bool:
        """An error may come from a shortened loader, so it ends the look but leaves a verdict on what ran."""
        if not self._has_shortened or not isinstance(error, Exception) or isinstance(error, torch.OutOfMemoryError):
            return False
        self.process.warn(
            f"The script raised {type(error).__name__} after dryfit had shortened its loops, perhaps because of that. "
            "What follows was not looked at. --steps all shortens nothing."
        )
        return len(self.step_ends) >= 2

    def finish(self, end: str) -> None:
        passes = self._loaders.passes
        for each in passes:
            each.close()
        if end == "stopped" or (end == "finished" and self._has_shortened):
            for doubt in self._doubts(end):
                self._gpu.warn(doubt)
        is_whole = end == "finished" and not self._has_shortened
        real_steps = len(self.step_ends) if is_whole else self.real_steps
        records = [each.record for each in passes if each.computes]
        validated = self.has_validated or any(
            each.kind == source.VALIDATION and each.is_among(self._lines_seen) for each in self._landmarks
        )
        _C.set_look_ahead(records, real_steps, validated, end == "finished")

    def _doubts(self, end: str = "") -> list[str]:
        """Before the `end`, only those that more steps could settle."""
        has_ended = end == "finished"
        reach = f"was not reached in {len(self.step_ends):,} steps. {_MORE}"
        unreached = [each for each in self._unreached() if not has_ended or (each.is_scheduled and each.depth < 2)]
        doubts = list({each.kind: f"{each.kind} at {each} {reach}" for each in reversed(unreached)}.values())
        if not has_ended and not doubts and not self.has_validated and not self.is_driven:
            doubts += [
                f"The use of the DataLoader from {line or 'a library'} {reach}" for line in self._loaders.unread()[:1]
            ]
        passes = [each for each in self._loaders.passes if each.computes]
        explained = any(each.record.trains and each.is_covered and each.survey.sizes.vary for each in passes)
        if unsure := [each for each in passes if each.was_surveyed and not each.is_covered and end]:
            read, total = unsure[0].survey.sizes.count, unsure[0].record.real_batches
            doubts.append(
                f"The batches vary in size, and only {read:,}{f' of {total:,}' if total else ''} "
                f"could be read in {self.seconds:g} s, so a larger one may come. Raise --look-ahead."
            )
        elif not (explained or has_ended or self._inputs.have_a_limit or any(map(self._gave_up_on, passes))):
            doubts.append(
                f"The model's inputs vary in size, and only {self._inputs.count:,} were run, so a larger one may come. "
                "dryfit finds the largest only in a DataLoader. Put the largest first, or use --steps all."
            )
        if end and not has_ended and self._epochs and not any(map(self._was_gone_through, self._epochs)):
            if self.keeps_step:
                self._gpu.assume_throughout("The ranks must keep step, so only the loader's first batches were seen.")
            doubts += [] if doubts or self.keeps_step else [f"The end of the first epoch {reach}"]
        return doubts

    @staticmethod
    def _gave_up_on(each: Pass) -> bool:
        return each.record.trains and each.was_surveyed and not each.is_covered

    def _was_gone_through(self, each: Pass) -> bool:
        return each.was_surveyed or each.is_covered or len(self._epochs) > 1

    def _unreached(self) -> list[source.Landmark]:
        def is_awaited(each: source.Landmark, trained: int) -> bool:
            if each.is_among(self._lines_seen):
                return False
            if each.kind == source.THAW:
                has_passed = not each.is_scheduled and each.depth == 1 and len(self._epochs) > 1
                return self._has_frozen and len(self._trained) == trained and not has_passed
            return each.is_scheduled or not (self.has_validated or (each.depth == 1 and len(self._epochs) > 1))

        return [each for each, trained in self._landmarks.items() if is_awaited(each, trained)]

    def _expect(self, landmarks: list[source.Landmark]) -> None:
        for each in landmarks:
            self._landmarks.setdefault(each, len(self._trained))

    def _note_weights(self) -> bool:
        """Whether more weights are being trained than before."""
        before, weights = len(self._trained), self._front.modules.weights()
        self._trained.update(id(each) for each in weights if each.requires_grad)
        self._has_frozen = any(id(each) not in self._trained for each in weights)
        return len(self._trained) > before

    def _note_change(self) -> None:
        self._peak_bytes = max(self._peak_bytes, self._gpu.peak_allocated_bytes)
        self._change = _Change(len(self.step_ends), len(self._epochs), _C.event_position(), time.monotonic())

    def _note_validation(self) -> None:
        if not self.has_validated:
            self.has_validated = True
            self._note_change()

    def _note_call(self, model: torch.nn.Module, inputs: Any) -> None:
        self._start = self._start or time.monotonic()
        evaluates = not torch.is_grad_enabled()
        if not evaluates and self._measured_at != self.backward_passes:
            self._measured_at = self.backward_passes
            self._inputs.add(Size.of(list(tensors_in(inputs))))
        if self._landmarks:
            self._lines_seen.update(source.running_lines())
        if (
            evaluates
            and self.step_ends
            and not model.training
            and any(id(each) in self._trained for each in model.parameters())
        ):
            self._note_validation()
        if not self.step_ends and self._evaluated_last and not evaluates:
            needed = self._gpu.peak_allocated_bytes - self._gpu.allocated_bytes + self._gpu.gpu.context_bytes
            self._early_headroom = 0.9 * self._gpu.total_bytes - needed
        self._evaluated_last = evaluates
        if time.monotonic() > self._deadline + 2 * self.seconds:
            self._gpu.warn(
                f"The time for looking ahead ran out at {source.current_line() or 'a call of the model'}. {_MORE}"
            )
            self.process.stop()

    def _note_lines(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            (self._lines_seen if self.step_ends else self._early_lines).update(source.running_lines())
        return original(*args, **kwargs)
