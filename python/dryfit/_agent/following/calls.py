"""Skips the calls of models and optimizers that repeat an earlier one. src/device/following decides which."""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.autograd import profiler

from dryfit import _C
from dryfit._agent.following import objects
from dryfit._hooks.patches import Patches
from dryfit._hooks.process import Process
from dryfit._torch import Front

_Call = Callable[[], Any]


class _SkippedUpdate(BaseException):
    """Leaves an optimizer's `step` once its closure has run."""

    def __init__(self, loss: Any) -> None:
        self.loss = loss


def _skip_idle_ranges(patches: Patches) -> None:
    """A profiler's range costs a tenth of a skipped step, though no profiler is running."""
    kind = profiler.record_function
    enter, leave = kind.__enter__, kind.__exit__
    patches.set(kind, "__enter__", lambda self: enter(self) if profiler._is_profiler_enabled else self, exactly=True)
    patches.set(
        kind, "__exit__", lambda self, *error: None if self.record is None else leave(self, *error), exactly=True
    )


class Calls:
    def __init__(self, process: Process, front: Front, skipper: _C.Skipper) -> None:
        self.skips = True
        self.has_skipped = False
        self._process, self._front, self._skipper = process, front, skipper
        self._thread = threading.get_ident()
        self._is_within_call = False
        self._has_run_a_model = False
        self._updates: set[Any] = set()
        patches = process.patches
        front.modules.call_model = self._call_model
        front.steps.around_backward = self._run_backward
        front.repeat = self._call_for_library
        patches.wrap(torch.optim.Optimizer, "_patch_step_function", self._hook_update)
        patches.wrap(torch.optim.Optimizer, "zero_grad", self._zero_optimizer)
        patches.wrap(nn.Module, "zero_grad", self._zero_model)
        patches.wrap(torch, "clear_autocast_cache", self._clear_casts)
        _skip_idle_ranges(patches)
        for name in ("_cuda_memoryStats", "_cuda_emptyCache"):
            front.patches.wrap(torch._C, name, self._look_at_memory)
        for owner in (nn.utils, nn.utils.clip_grad):
            patches.wrap(owner, "clip_grad_norm_", self._clip)
        for name in ("get_total_norm", "clip_grads_with_norm_"):
            patches.wrap(nn.utils, name, self._clip)
        patches.wrap(nn.Module, "train", self._keep_mode)

    def _is_free(self) -> bool:
        if torch.compiler.is_dynamo_compiling() or self._is_within_call or not self.skips:
            return False
        return threading.get_ident() == self._thread and not self._process.is_experiment

    def _repeat(self, owner: Any, state: Any, arguments: Any, call: _Call, place: int, *, trains: bool = False) -> Any:
        outcome = self._skipper.begin_call(owner, state, arguments, place, trains)
        if type(outcome) is tuple:
            self.has_skipped = True
            tensors, form = outcome
            return tensors[0] if form is None else form.filled_with(tensors)
        if outcome == _C.Action.descend:
            return call()
        self._is_within_call, self._front.modules.call_model = True, None
        try:
            result = call()
        except BaseException:
            self._skipper.reject_call()
            raise
        finally:
            self._is_within_call, self._front.modules.call_model = False, self._call_model
        if outcome == _C.Action.learn:
            self._learn(state, arguments, result)
        return result

    def _learn(self, state: Any, arguments: Any, result: Any) -> None:
        try:
            tensors, form = objects.take_apart(result)
        except Exception:  # Whatever a user's class raises. The call will simply run each time.
            self._skipper.reject_call()
        else:
            self._skipper.end_call(state, arguments, tensors, form, hash(form and form.pickled))

    def _call_model(self, model: nn.Module, args: Any, kwargs: Any, call: _Call, place: int) -> Any:
        def run() -> Any:
            self._has_run_a_model = True
            return call()

        if not self._is_free():
            return run()
        state = (model, nn.modules.module._global_forward_hooks)
        return self._repeat(model, state, (args, kwargs), run, place or _C.running_place(), trains=model.training)

    def _call_for_library(self, model: nn.Module, arguments: Any, call: _Call) -> Any:
        if not self._is_free():
            return call()
        with torch.no_grad():
            place = _C.running_place()
            if self._front.modules.on_outermost_call is not None:
                self._front.modules.on_outermost_call(place, False)
            return self._repeat(model, model, arguments, call, place)

    def _run_backward(self, run: _Call, roots: Any, is_plain: bool) -> Any:
        if threading.get_ident() != self._thread:
            return run()
        self._skipper.begin_backward([each for each in roots if isinstance(each, torch.Tensor)], is_plain)
        # The gradients of calls that were skipped come with their labels.
        self._front.steps.labels_gradients = self._has_run_a_model or not self.has_skipped
        try:
            return run()
        except BaseException:
            is_plain = False
            raise
        finally:
            self._skipper.end_backward(is_plain)

    def end_step(self) -> None:
        self._has_run_a_model = False
        self._skipper.end_step()

    def _hook_update(self, hook: Any, optimizer: torch.optim.Optimizer) -> None:
        """Only torch's own optimizers are skipped: another may count its steps, and do more at some of them."""
        hook(optimizer)
        kind = type(optimizer)
        update = getattr(kind.step, "__wrapped__", None)
        if update is None or update in self._updates:
            return
        if str(inspect.unwrap(update).__module__).startswith("torch.optim."):
            self._updates.add(
                ours := functools.wraps(update)(lambda *args, **kwargs: self._update(update, *args, **kwargs))
            )
            hooked = kind.profile_hook_step(ours)
            vars(hooked)["hooked"] = True
            self._process.patches.create(kind, "step", hooked)

    def _update(self, update: Any, optimizer: torch.optim.Optimizer, closure: Any = None) -> Any:
        if not self._is_free():
            return update(optimizer, closure)
        skipper, arguments = self._skipper, (optimizer.param_groups, len(optimizer.state))
        action: Any = None

        def begin(loss: Any = None) -> Any:
            nonlocal action
            action = skipper.begin_call(optimizer, None, arguments, _C.running_place(), False)
            self._front.steps.labels_state = type(action) is not tuple
            if type(action) is tuple:
                raise _SkippedUpdate(loss)
            return loss

        # An update begins after its closure. One that calls it again, as L-BFGS does, is never skipped.
        def run_closure() -> Any:
            if action is not None:
                skipper.reject_call()
                return closure()
            return begin(closure())

        try:
            if closure is None:
                begin()
            result = update(optimizer, closure and run_closure)
        except _SkippedUpdate as skipped:
            self.has_skipped = True
            return skipped.loss
        except BaseException:
            skipper.reject_call()
            raise
        if action == _C.Action.learn:
            skipper.end_call(None, (optimizer.param_groups, len(optimizer.state)), [], None, 0)
        return result

    def _zero_optimizer(self, zero: Any, optimizer: torch.optim.Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_free():
            return zero(optimizer, *args, **kwargs)
        arguments = ([group["params"] for group in optimizer.param_groups], args, kwargs)
        return self._repeat(zero, None, arguments, lambda: zero(optimizer, *args, **kwargs), _C.running_place())

    def _zero_model(self, zero: Any, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_free():
            return zero(model, *args, **kwargs)
        return self._repeat(zero, model, (args, kwargs), lambda: zero(model, *args, **kwargs), _C.running_place())

    def _keep_mode(self, train: Any, model: nn.Module, mode: bool = True) -> Any:
        """Trainers set the mode in every step, which takes longer than a large model's skipped call."""
        if not self._is_free() or model.training is not mode or not model._modules or self._front.steps.done < 3:
            return train(model, mode)

        def run() -> None:
            train(model, mode)

        self._repeat(model, model, mode, run, _C.running_place())
        return model

    def _clip(self, clip: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_free() or not args:
            return clip(*args, **kwargs)
        args = ([args[0]] if isinstance(args[0], torch.Tensor) else list(args[0]), *args[1:])
        return self._repeat(clip, None, (args, kwargs), lambda: clip(*args, **kwargs), _C.running_place())

    def _look_at_memory(self, look: Any, /, *args: Any) -> Any:
        self._skipper.wake()
        return look(*args)

    def _clear_casts(self, clear: Callable[[], None]) -> None:
        clear()
        if not torch.compiler.is_dynamo_compiling() and threading.get_ident() == self._thread:
            self._skipper.clear_casts()
