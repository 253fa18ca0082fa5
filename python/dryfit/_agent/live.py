"""`%load_ext dryfit`. A running kernel cannot enter a sandbox, so it sends its cells to a copy of itself in one.

This is the kernel's side, and `kernel_copy` the other.
"""

import codecs
import contextlib
import dis
import io
import linecache
import marshal
import os
import signal
import subprocess
import sys
import traceback
from multiprocessing import connection
from types import CodeType
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from dryfit._errors import UsageError

LINK_VARIABLE = "DRYFIT_KERNEL_LINK"
_RUN = (sys.executable, "-P", "-m", "dryfit", "run", "--json")


class _Shown:
    """A value of the copy's, as it was displayed there."""

    def __init__(self, bundle: tuple[dict[str, Any], dict[str, Any]]) -> None:
        self._bundle = bundle

    def _repr_mimebundle_(self, **_filters: object) -> object:
        return self._bundle

    def __repr__(self) -> str:
        return str(self._bundle[0].get("text/plain", ""))


def _failure(name: str, text: str, lines: list[str]) -> Exception:
    kind: type[Exception] = type(name, (Exception,), {"_render_traceback_": lambda _self: lines})
    return kind(text)


def _variables_of(shell: Any) -> tuple[bytes, list[str]]:
    """The user's variables as one pickle, and the names of those that cannot be copied, such as open files."""

    def pickled(values: object) -> bytes:
        file, namespace = io.BytesIO(), dict[str, Any]()

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def persistent_id(self, value: object) -> str | None:
                return "namespace" if value is namespace else None

        pickler = Pickler(file)
        pickler.globals_ref[id(shell.user_ns)] = namespace  # Functions must go on seeing later cells' names.
        pickler.dump(values)
        return file.getvalue()

    def can_be_copied(value: object) -> bool:
        with contextlib.suppress(Exception):
            return bool(pickled(value))
        return False

    hidden = shell.user_ns_hidden
    own = {name: value for name, value in shell.user_ns.items() if hidden.get(name, hidden) is not value}
    own = {name: value for name, value in own.items() if not name.startswith("__")}
    with contextlib.suppress(Exception):
        return pickled(own), []
    copied = {name: value for name, value in own.items() if can_be_copied(value)}
    return pickled(copied), sorted(own.keys() - copied.keys())


class _Extension:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._start("reads")
        shell.run_code = self._run_code
        shell.events.register("post_run_cell", self._end_cell)

    def close(self) -> None:
        del self._shell.run_code
        self._shell.events.unregister("post_run_cell", self._end_cell)
        self._stop()
        print("Cells run in the kernel itself again, with no sandbox.")

    def magic(self, line: str) -> Any:
        return self._run(compile(f"get_ipython().run_line_magic('dryfit', {line!r})", "<magic>", "eval"))

    def _start(self, network: str) -> None:
        self._link, theirs = connection.Pipe()
        self._process = subprocess.Popen(
            [*_RUN, "--network", network, "-m", "dryfit._agent.kernel_copy"],
            env=os.environ | {LINK_VARIABLE: str(theirs.fileno()), "PYTHONUNBUFFERED": "1"},
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,  # An interrupt is meant for the cell, not for the sandbox.
        )
        theirs.close()
        self._copy, self._decode = 0, codecs.getincrementaldecoder("utf-8")("replace").decode
        variables, left_out = _variables_of(self._shell)
        self._copy = self._ask("start", sys.path, variables)
        if left_out:
            print(f"These cannot be copied into the sandbox, so make them again: {', '.join(left_out)}.")

    def _stop(self) -> None:
        self._link.close()
        self._process.communicate()

    def _ask(self, *request: Any) -> Any:
        """Shows what the copy prints and displays until it answers."""
        assert self._process.stderr is not None
        output, then = self._process.stderr.fileno(), None
        with contextlib.suppress(OSError):  # If it has ended, its last words come first.
            self._link.send(request)
        while True:
            try:
                ready = connection.wait([output, self._link])
                if output in ready and (printed := os.read(output, 1 << 16)):
                    sys.stdout.write(self._decode(printed))
                    continue
                kind, *details = self._link.recv()
            except KeyboardInterrupt:
                os.kill(self._copy or self._process.pid, signal.SIGINT)
                continue
            except (EOFError, OSError):
                raise _failure("Error", "", ["dryfit's copy of the kernel has ended. Restart the kernel."]) from None
            if kind == "display":
                getattr(self._shell.display_pub, details[0])(*details[1], **details[2])
            elif kind == "show":
                from dryfit import _C

                sys.displayhook(_Shown(details[0]) if details[1] is None else _C.summarize(_C.deserialize(details[1])))
            elif kind == "then":
                then = details
            elif kind == "failed":
                raise _failure(*details)
            elif then is None:
                return details[0]
            else:
                return self._follow(*then)

    def _follow(self, network: str | None, line: str = "") -> None:
        if network is None:
            self._shell.extension_manager.unload_extension("dryfit")
        else:
            self._stop()
            print("A new sandbox starts from the variables as they were before %load_ext dryfit.")
            self._start(network)
            self.magic(line)

    def _run(self, code: CodeType) -> Any:
        return self._ask("run", marshal.dumps(code), linecache.getlines(code.co_filename))

    async def _run_code(self, code: CodeType, result: Any = None, **_options: object) -> Any:
        """IPython calls this for each statement, so even the rest of the cell that loaded dryfit goes to the copy."""
        try:
            self._run(code)
        except Exception as error:
            if result is not None:
                result.error_in_exec = error
            self._shell.showtraceback()
            return True
        return False

    def _end_cell(self, _result: object) -> None:
        if self._process.poll() is None:
            self._ask("end_cell")


_loaded: list[_Extension] = []


def _has_work_after_loading(shell: Any) -> bool:
    """Whether the running statement goes on, as a block does. The rest of it could not be sent to the copy."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_globals is shell.user_ns)
    rest = (each for frame in frames for each in dis.get_instructions(frame.f_code) if each.offset > frame.f_lasti)
    return any(each.opname.endswith(("_NAME", "_GLOBAL")) and each.argval != "get_ipython" for each in rest)


def load(shell: Any) -> None:
    if "DRYFIT_RUN_FOLDER" in os.environ:  # `dryfit run` has opened the virtual GPU, and will report.
        shell.register_magic_function(lambda _line: None, "line", "dryfit")
        return
    if _has_work_after_loading(shell):
        raise UsageError("The rest of this block would run outside the sandbox. Put %load_ext dryfit last in it.")
    _loaded.append(_Extension(shell))
    shell.register_magic_function(_loaded[-1].magic, "line", "dryfit")


def unload(shell: Any) -> None:
    shell.magics_manager.magics["line"].pop("dryfit", None)
    while _loaded:
        _loaded.pop().close()
