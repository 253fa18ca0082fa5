"""A notebook's kernel, copied into a sandbox. It runs the statements that `live` sends it, on a virtual GPU."""

import argparse
import asyncio
import contextlib
import inspect
import io
import linecache
import marshal
import os
import pickle
import shlex
import sys
from multiprocessing import connection
from typing import Any

from dryfit import _C, _api, _torch
from dryfit._agent import live, notebook, supervised, training
from dryfit._agent.supervisor import ask
from dryfit._hooks.process import Stop

_STEPS = 3


class _Kernel:
    def __init__(self, link: connection.Connection) -> None:
        self._link, self._process, self._shell = link, supervised.current(), notebook.make_shell()
        self._card = contextlib.ExitStack()
        self._steps_before_cell = 0
        self._process.stops_for_good = False
        self._shell.register_magic_function(self._magic, "line", "dryfit")
        extensions = self._shell.extension_manager
        extensions.loaded.add("dryfit")
        self._process.patches.wrap(extensions, "unload_extension", self._unload)
        self._process.patches.wrap(extensions, "reload_extension", lambda again, name: name == "dryfit" or again(name))
        for name in ("publish", "clear_output"):
            setattr(self._shell.display_pub, name, lambda *a, _name=name, **k: link.send(("display", _name, a, k)))
        sys.displayhook = self._show

    def start(self, path: list[str], variables: bytes) -> int:
        sys.path[:] = path
        self._open(_C.DEFAULT_GPU, "", None, _STEPS)
        namespace = self._shell.user_ns

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, _name: object) -> object:
                return namespace

        namespace.update(Unpickler(io.BytesIO(variables)).load())
        print(
            f'Cells now run in a sandboxed copy of this kernel, where "cuda" is a virtual {_C.DEFAULT_GPU}. Choose '
            "another with %dryfit --gpu NAME."
        )
        return os.getpid()

    def run(self, marshalled: bytes, lines: list[str]) -> None:
        code = marshal.loads(marshalled)
        linecache.cache[code.co_filename] = (0, None, lines, code.co_filename)
        outcome = eval(code, self._shell.user_ns)
        if code.co_flags & inspect.CO_COROUTINE:
            asyncio.run(outcome)

    def end_cell(self) -> None:
        self._shell.events.trigger("post_execute")  # matplotlib shows its figures then.
        self._front.steps.finish()
        if (done := self._front.steps.done) > self._steps_before_cell:
            self._steps_before_cell = done
            self._process.settings["steps"] = self._steps and done + self._steps
            self._shell.display_pub.publish(*self._shell.display_formatter.format(self._estimate()))

    def serve(self) -> None:
        while True:
            try:
                name, *arguments = self._link.recv()
            except KeyboardInterrupt:  # It came too late for its cell.
                continue
            except EOFError:
                return
            try:
                reply = ("done", getattr(self, name)(*arguments))
            except BaseException as error:
                lines = ["dryfit stopped this cell."]
                if not isinstance(error, Stop):
                    lines = self._shell.InteractiveTB.structured_traceback(*sys.exc_info(), tb_offset=2)
                reply = ("failed", type(error).__name__, str(error), lines)  # type: ignore[assignment]
            self._link.send(reply)

    def _open(self, gpu: str, memory: str, allocator: str | None, steps: int | None) -> None:
        _C.find_gpu(gpu)  # A wrong name must not cost the tensors on the open one.
        self._card.close()
        self._gpu = self._card.enter_context(_api.virtual_gpu(gpu, memory=memory, allocator=allocator))
        front = _torch.current()
        assert front is not None
        self._front, self._steps, self._steps_before_cell = front, steps, 0
        self._process.settings["steps"] = steps
        training.install(self._process, front)

    def _magic(self, line: str) -> _C.Estimate | None:
        """%dryfit gives the report so far. With --gpu, --memory, --allocator or --steps it opens a new virtual GPU."""
        if not line.strip():
            return self._estimate()
        parser = argparse.ArgumentParser(prog="%dryfit")
        parser.add_argument("--gpu", default=_C.DEFAULT_GPU)
        parser.add_argument("--memory", default="")
        parser.add_argument("--allocator")
        parser.add_argument("--steps", default=_STEPS, type=lambda text: None if text == "all" else int(text))
        parser.add_argument("--network", choices=("reads", "open", "none"), default=self._process.settings["network"])
        options = vars(parser.parse_args(shlex.split(line)))
        if (network := options.pop("network")) != self._process.settings["network"]:
            self._link.send(("then", network, line))
        else:
            self._open(**options)
        return None

    def _estimate(self) -> _C.Estimate:
        self._front.modules.label_state()
        return _C.summarize(_C.deserialize(ask("annotate", _C.serialize(self._gpu.recording))["payload"]))

    def _show(self, value: object) -> None:
        if value is not None:
            self._shell.user_ns["_"] = value
            saved = _C.serialize(value.recording) if isinstance(value, _C.Estimate) else None
            self._link.send(("show", self._shell.display_formatter.format(value), saved))

    def _unload(self, unload: Any, name: str) -> Any:
        return self._link.send(("then", None)) if name == "dryfit" else unload(name)


if __name__ == "__main__":
    with contextlib.closing(connection.Connection(int(os.environ.pop(live.LINK_VARIABLE)))) as kernel:
        os.set_inheritable(kernel.fileno(), False)
        _Kernel(kernel).serve()
    os._exit(0)
