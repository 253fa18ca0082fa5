"""What the tests of `dryfit run` share. Each runs the command as users do, in a folder of its own."""

import dataclasses
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

# Without this privilege root too must make a user namespace, as everyone else does.
UNPRIVILEGED = ["setpriv", "--bounding-set", "-sys_admin"] if os.geteuid() == 0 else []
# In a user namespace of its own, a program has no privilege at all, and is not root.
ORDINARY_USER = ["unshare", "--map-user=1000", "--map-group=1000"] if os.geteuid() == 0 else []
FIRST_STEPS_ONLY = ["--look-ahead", "0"]  # A test of looking ahead gives the option again.
FORMS = ["overlay", "redirect"]
# Refuses some system calls, as a container's seccomp profile does, and then runs a command.
_CONTAINER = """
import ctypes, os, struct, sys
rules = [(0x20, 0, 0, 0)]  # Load the call's number.
for number in sys.argv[1].split():
    rules += [(0x15, 0, 1, int(number)), (0x06, 0, 0, 0x50001)]  # If it is this one, fail with EPERM.
rules += [(0x06, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
prctl, words = ctypes.CDLL(None).prctl, lambda *values: map(ctypes.c_ulong, values)
assert prctl(38, *words(1, 0, 0, 0)) == 0 == prctl(22, *words(2), struct.pack("HP", len(rules), ctypes.addressof(code)))
os.execv(sys.argv[2], sys.argv[2:])
"""
UNSHARE, SECCOMP = {"x86_64": (272, 317), "aarch64": (97, 277)}[os.uname().machine]
LANDLOCK = 444


def container_without(*calls):
    return [sys.executable, "-c", _CONTAINER, " ".join(map(str, calls))]


@dataclasses.dataclass
class Runner:
    folder: Path
    environment: dict

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(textwrap.dedent(text))

    def start(self, *words, before=()):
        command = [*before, sys.executable, "-m", "dryfit", "run", *FIRST_STEPS_ONLY, *map(str, words)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, cwd=self.folder, env=self.environment, **pipes)

    def __call__(self, *words, before=()):
        process = self.start(*words, before=before)
        out, err = process.communicate(timeout=600)
        return subprocess.CompletedProcess(words, process.returncode, out, err)

    def report(self, *words, status=0, before=()):
        """The JSON report, with what the command printed under "output"."""
        done = self("--json", *words, before=before)
        assert done.returncode == status, done.stderr
        return json.loads(done.stdout) | {"output": done.stderr}

    def use(self, form):
        """A machine that allows only one form can name it in DRYFIT_SANDBOX. Otherwise both must work."""
        if os.environ.get("DRYFIT_SANDBOX", form) != form:
            pytest.skip("DRYFIT_SANDBOX names the other form")
        self.environment["DRYFIT_SANDBOX"] = form

    def files(self):
        paths = (path for path in self.folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
        return {str(path.relative_to(self.folder)): path.read_bytes() for path in paths}

    def names(self, paths):
        """Those of a report's paths that are in the folder."""
        return {str(Path(path).relative_to(self.folder)) for path in paths if Path(path).is_relative_to(self.folder)}


@pytest.fixture
def dry(tmp_path, tmp_path_factory):
    (tmp_path / "work").mkdir()
    # One cache for all tests saves compiling the same modules in each.
    own = {"XDG_CACHE_HOME": str(tmp_path_factory.getbasetemp() / "cache"), "HF_HOME": str(tmp_path / "hf")}
    return Runner((tmp_path / "work").resolve(), os.environ | own)


@pytest.fixture(params=FORMS)
def sandbox(request, dry):
    dry.use(request.param)
    return dry
