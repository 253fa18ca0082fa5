"""`dryfit profile -- COMMAND`, inside one Python process: it profiles the script's own steps on the real device."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dryfit._agent.supervised import SupervisedProcess
from dryfit._agent.supervisor import ask
from dryfit._hooks.patches import Patches

if TYPE_CHECKING:
    from dryfit import _C


def start(process: SupervisedProcess) -> None:
    def watch(torch: Any) -> None:
        _ScriptProfile(process, torch)  # Its patches keep it alive.

    process.imports.after("torch", watch)


class OpenRanges:
    """A step ends inside the optimizer's range, and perhaps the script's. Kineto must not stop while one is open."""

    def __init__(self, patches: Patches, torch: Any) -> None:
        self._open: list[Any] = []
        patches.wrap(torch.autograd.profiler.record_function, "__enter__", self._enter)
        patches.wrap(torch.autograd.profiler.record_function, "__exit__", self._leave)

    def close_all(self) -> None:
        for named_range in self._open[::-1]:
            named_range.__exit__(None, None, None)

    def _enter(self, enter: Callable[[Any], Any], named_range: Any) -> Any:
        self._open.append(named_range)
        return enter(named_range)

    def _leave(self, leave: Callable[..., Any], named_range: Any, *error: Any) -> None:
        if named_range in self._open:
            self._open.remove(named_range)
            leave(named_range, *error)


class _ScriptProfile:
    """The profiler starts at the first backward pass, so a launcher or a data loader's worker never has one."""

    def __init__(self, process: SupervisedProcess, torch: Any) -> None:
        from dryfit._torch.steps import StepFinder

        self._process = process
        self._profiler: _C.RunningProfiler | None = None
        self._owner = 0  # The id of the process that started the profiler. A forked one has only a copy.
        self._is_ending = False
        self._is_done = False
        self._ranges = OpenRanges(process.patches, torch)
        self._steps = StepFinder(process.patches)
        self._steps.finds_manual_updates = True
        self._steps.on_step_end = self._end_step
        self._steps.before_update = lambda _: self._stop_if_done()
        self._steps.on_backward = self._begin
        process.at_end(self._end)

    def _begin(self) -> None:
        from dryfit import _C
        from dryfit._measuring import timeables

        if self._owner:
            return
        self._owner, settings = os.getpid(), self._process.settings
        self._process.begin_work()
        self._process.made_up()  # A later run must not skip what is being profiled.
        args = _C.ProfilerArgs()
        args.schedule = _C.Schedule(*settings["schedule"])
        self._total_steps = args.schedule.total_steps
        if settings["with_traces"]:
            args.log_dir = os.path.join(self._process.folder, "traces")
        for name, value in settings["switches"].items():
            setattr(args, name, value)
        timeables.mark_modules(args.with_modules)
        name = f"rank {os.environ['RANK']}" if "RANK" in os.environ else f"process {self._owner}"
        self._profiler = _C.start_profiler(name, args)

    def _end_step(self, extends_last: bool) -> None:
        self._begin()
        if extends_last or self._profiler is None or self._owner != os.getpid():
            return
        self._ranges.close_all()
        self._profiler.step()
        if self._profiler.step_num == self._total_steps:
            self._profiler.finish().save(os.path.join(self._process.folder, f"{self._owner}.profile"))
            self._profiler.stop()
            self._profiler, self._is_done = None, True
            self._stop_if_done()

    def _stop_if_done(self) -> None:
        if self._is_done and not self._is_ending:
            self._process.stop()

    def _end(self, how: str) -> None:
        self._is_ending = True
        if self._owner != os.getpid():
            return
        if how == "finished":
            self._steps.finish()
        if self._profiler is not None:
            ask("result", steps=self._profiler.step_num)
            self._profiler.stop()
