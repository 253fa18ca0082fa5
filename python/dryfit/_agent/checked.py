"""`dryfit check -- COMMAND`, inside one Python process: it measures the script's own steps on the real GPU."""

import os
from typing import Any

from dryfit._agent.supervised import SupervisedProcess


def start(process: SupervisedProcess) -> None:
    process.imports.after("torch", lambda torch: _measure(process, torch))


def _measure(process: SupervisedProcess, torch: Any) -> None:
    from dryfit import _C
    from dryfit._agent.profiled import OpenRanges
    from dryfit._torch.steps import StepFinder

    steps, real = StepFinder(process.patches), _C.RealSteps(process.settings["steps"])
    ranges = OpenRanges(process.patches, torch)

    def end_step(extends_last: bool) -> None:
        if not extends_last:
            ranges.close_all()
            real.end_step()

    def stop_if_done(_optimizer: object) -> None:
        if real.is_done:
            process.stop()

    def leave_results(_end: str) -> None:
        if torch.cuda.is_initialized():  # That is false in a forked process, such as a data loader's worker.
            process.begin_work()
            real.save(os.path.join(process.folder, f"{os.getpid()}.recording"))

    steps.on_backward = process.made_up
    steps.finds_manual_updates = True
    steps.on_step_end, steps.before_update = end_step, stop_if_done
    process.at_end(leave_results)
