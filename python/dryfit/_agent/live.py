"""`%load_ext dryfit`: the virtual GPU in a running notebook. A kernel cannot enter a sandbox, so its files are guarded
as by `--files direct`."""

import argparse
import contextlib
import os
import shlex
import sys
import tempfile
from typing import Any, NoReturn

from dryfit import _C, _api, _torch
from dryfit._agent import training
from dryfit._hooks.process import Process

_STEPS = 3


class _CellStopped(BaseException):
    def _render_traceback_(self) -> list[str]:
        return ["dryfit stopped this cell."]


class _Kernel(Process):
    gpu: _C.VirtualGpu

    def note(self, text: str, *, warns: bool) -> None:
        (self.gpu.warn if warns else self.gpu.assume)(text)

    def stop(self, *, fails: bool = False) -> NoReturn:
        raise _CellStopped


class _Extension:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._undo = contextlib.ExitStack()
        self._steps_before_cell = 0

    def open(self, line: str) -> None:
        parser = argparse.ArgumentParser(prog="%dryfit")
        parser.add_argument("--gpu", default=_C.DEFAULT_GPU)
        parser.add_argument("--memory", default="")
        parser.add_argument("--allocator")
        parser.add_argument("--steps", default=_STEPS, type=lambda text: None if text == "all" else int(text))
        options = vars(parser.parse_args(shlex.split(line)))
        self._steps = options.pop("steps")
        _C.find_gpu(options["gpu"])  # A wrong name must not cost the tensors on the open one.
        self.close()
        folder = self._undo.enter_context(tempfile.TemporaryDirectory(prefix="dryfit-"))
        self._gpu = self._undo.enter_context(_api.virtual_gpu(**options))
        front = _torch.current()
        assert front is not None
        self._front, self._steps_before_cell = front, 0
        self._kernel = _Kernel(folder, {"steps": self._steps, "waits_for_every_optimizer": True}, is_sandboxed=False)
        self._kernel.gpu = self._gpu
        self._undo.push(self._kernel.patches)
        self._kernel.adapt_libraries()
        training.install(self._kernel, front)
        self._shell.events.register("post_run_cell", self._after_cell)
        self._undo.callback(self._shell.events.unregister, "post_run_cell", self._after_cell)

    def close(self) -> None:
        self._undo.close()

    def magic(self, line: str) -> _C.Estimate | None:
        """%dryfit gives the report so far. With --gpu, --memory, --allocator or --steps it opens a new virtual GPU."""
        if line.strip():
            self.open(line)
            return None
        self._front.modules.label_state()
        return self._gpu.estimate()

    def _after_cell(self, _result: object) -> None:
        self._front.steps.finish()
        if (done := self._front.steps.done) > self._steps_before_cell:
            self._steps_before_cell = done
            self._kernel.settings["steps"] = self._steps and done + self._steps
            sys.modules["IPython"].display.display(self.magic(""))


_loaded: list[_Extension] = []


def load(shell: Any) -> None:
    if "DRYFIT_RUN_FOLDER" in os.environ:  # `dryfit run` has opened the virtual GPU, and will report.
        shell.register_magic_function(lambda _line: None, "line", "dryfit")
        return
    extension = _Extension(shell)
    extension.open("")
    _loaded.append(extension)
    shell.register_magic_function(extension.magic, "line", "dryfit")
    print(
        f'"cuda" is now a virtual {_C.DEFAULT_GPU}; choose another with %dryfit --gpu NAME. There is no sandbox here: '
        "checkpoints are skipped, but other files are really written, with made-up values."
    )


def unload(shell: Any) -> None:
    shell.magics_manager.magics["line"].pop("dryfit", None)
    while _loaded:
        _loaded.pop().close()
