"""`dryfit run`: a script, run as Python would run it, inside the virtual GPU that is open."""

import dataclasses
import importlib.util
import os
import runpy
import sys
import traceback
from collections.abc import Callable

import torch

from dryfit import _C, _errors, _front, _integrations
from dryfit._front import distributed
from dryfit._imports import ImportHooks
from dryfit._patches import Patches
from dryfit._script import files, weights

_INTERRUPTED = 130
_MOST_STEPS_WAITED = 32


@dataclasses.dataclass
class Process:
    """What an integration is given in a dry run."""

    patches: Patches
    imports: ImportHooks
    warn: Callable[[str], None]
    checkpoints: weights.Checkpoints = dataclasses.field(default_factory=dict)


class _Stop(BaseException):
    """Not an Exception, so that a script's own handlers let it pass."""


def _set_environment() -> None:
    for library in _integrations.libraries():
        os.environ.update(library.environment)
    os.putenv("CUDA_VISIBLE_DEVICES", "")  # For child processes and other CUDA libraries; the script does not see it.


def _check_command(command: list[str]) -> None:
    if command[0] == "-m":
        sys.path.insert(0, os.getcwd())
        if importlib.util.find_spec(command[1].partition(".")[0]) is None:
            raise _errors.UsageError(
                f"There is no module '{command[1]}'. Run from the folder that holds it, or install it."
            )
    elif not os.path.exists(command[0]):
        is_launcher = command[0] in ("python", "python3", "torchrun", "accelerate")
        raise _errors.UsageError(
            f"There is no script {command[0]}. " + ("Leave out the launcher." if is_launcher else "Check the path.")
        )


def _execute(command: list[str]) -> None:
    if command[0] == "-m":
        sys.argv = command[1:]
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = list(command)
        sys.path.insert(0, os.path.dirname(os.path.realpath(command[0])))
        runpy.run_path(os.path.abspath(command[0]), run_name="__main__")


def _print_traceback(error: BaseException) -> None:
    shown = traceback.TracebackException.from_exception(error)
    shown.stack[:] = [
        frame for frame in shown.stack if not _errors.is_ours(frame.filename) and "runpy" not in frame.filename
    ]
    print("".join(shown.format()), end="", file=sys.stderr)


def _outcome(command: list[str], stops: list[_Stop]) -> tuple[_C.ScriptEnd, int]:
    try:
        _execute(command)
    except _Stop:
        return _C.ScriptEnd.stopped, 0
    except KeyboardInterrupt:
        return _C.ScriptEnd.interrupted, _INTERRUPTED
    except SystemExit as request:
        if not isinstance(request.code, int | None):
            print(request.code, file=sys.stderr)
        status = request.code or 0 if isinstance(request.code, int | None) else 1
        return _C.ScriptEnd.failed if status else _C.ScriptEnd.finished, status % 256
    except BaseException as error:
        _print_traceback(error)
        if isinstance(error, torch.OutOfMemoryError):
            stops.clear()  # In a `finally` after the stop, it is still the script's own.
        return _C.ScriptEnd.failed, 1
    return _C.ScriptEnd.finished, 0


def run(words: list[bytes], options: _C.RunOptions) -> tuple[_C.ScriptEnd, int]:
    """The process is the script's from here on: its arguments, path and environment are not put back."""
    command = [os.fsdecode(word) for word in words]
    _check_command(command)
    _set_environment()
    front = _front.current()
    assert front is not None
    if options.as_torchrun or front.gpu.job.world_size > 1:
        os.environ.update(distributed.launcher_environment(front.gpu.job))
    front.moves.restores = False
    stops: list[_Stop] = []

    def stop_at_the_limit(optimizer: torch.optim.Optimizer) -> None:
        step = front.steps.would_begin(optimizer)
        if options.steps is None or step <= options.steps:
            return
        if options.waits_for_every_optimizer and step <= _MOST_STEPS_WAITED and front.steps.behind(turns=2):
            return
        if not stops and (idle := front.steps.behind(turns=1)):
            front.gpu.warn(
                f"An optimizer ({type(idle[0]).__name__}) has not stepped yet, so its state and perhaps its model's "
                "backward pass are left out. Raise --steps."
            )
        stops.append(_Stop())
        raise stops[-1]

    front.steps.before_update = stop_at_the_limit
    # A script may save at exit, or on a thread of its own, so these guards outlast the virtual GPU.
    front.keep_savers_guarded()
    files.CheckpointFiles(Patches(), front.savers)
    with Patches() as patches:
        process = Process(patches, front.imports, front.gpu.warn)
        weights.install(patches, front.savers, process.checkpoints)
        for library in _integrations.libraries():
            library.install_in_dry_run(process)
        patches.set(sys, "stdout", sys.__stdout__)
        end, status = _outcome(command, stops)
        if sys.stdout is not None and not sys.stdout.closed:
            sys.stdout.flush()
    # The stop may come out as another error, through C++ or a handler that wraps it.
    return (_C.ScriptEnd.stopped, 0) if stops and end != _C.ScriptEnd.interrupted else (end, status)
