"""One rank's ties to the others of its job. They are started only once something needs them.

The ranks share a folder. src/device/mailbox.cpp passes their messages through it, and `rank_starter` watches it.
"""

import contextlib
import glob
import json
import os
import subprocess
import sys
import time

from dryfit import _C
from dryfit._agent import dry_run
from dryfit._agent.rank_starter import FOLDER_VARIABLE, note_end
from dryfit._agent.supervised import SupervisedProcess
from dryfit._errors import Error
from dryfit._hooks import launchers
from dryfit._torch import Front

_MOST_RANKS_ALL_RUN = 8


class OtherRanks:
    def __init__(self, process: SupervisedProcess, front: Front) -> None:
        self._process, self._job = process, front.gpu.job
        self.folder = os.environ.pop(FOLDER_VARIABLE, "")
        self._is_first = not self.folder
        self._environment = dict(os.environ)
        self._linked_in = 0
        self._starter: subprocess.Popen[bytes] | None = None
        self.was_left_alone = False
        front.on_join = self._join
        process.at_end(self._end)
        if not self._is_first:
            self._link()

    @property
    def is_linked(self) -> bool:
        """False in a loader's worker too, which has a copy of all this."""
        return self._linked_in == os.getpid()

    def follow(self, folder: str, rank: int) -> None:
        """Makes this fork of the starter one of the job's ranks."""
        self.folder, self._is_first = folder, False
        _C.become_rank(rank)
        self._link()

    def look_for_more(self) -> None:
        """For --rank all. A pipeline's stages are known by now. Failing those, the ends of the job often differ."""
        if self._process.settings["every_rank"] and self._is_first and self._starter is None:
            self._join()
            _C.want_ranks([1, self._job.world_size - 1])

    def all_have_seen_enough(self, this_one_has: bool) -> bool:
        """Ranks that keep step stop together, so each one looks ahead for as long as any wants to."""
        own = os.path.join(self.folder, f"{self._job.rank}.looking")
        if not this_one_has:
            open(own, "w").close()
            return False
        with contextlib.suppress(FileNotFoundError):
            os.remove(own)
        looking = glob.glob(os.path.join(glob.escape(self.folder), "*.looking"))
        return all(os.path.exists(file.removesuffix("looking") + "ended") for file in looking)

    def wait(self, end: str) -> None:
        """The first rank stands for the job, so it does not exit before the others."""
        if self._starter is not None and self.is_linked and end != "interrupted" and self._starter.wait():
            self._process.warn("The job's other ranks could not all be run.")

    def _link(self) -> None:
        self._linked_in = os.getpid()
        _C.link_peers(self.folder, self._start, self._pause, self._leave_with)

    def _join(self) -> None:
        if not self._is_first or self._linked_in:
            return
        self.folder = os.path.join(self._process.folder, f"ranks-{os.getpid()}-{time.time_ns()}")
        os.mkdir(self.folder)
        self._link()
        if self._process.settings["every_rank"] and self._job.world_size <= _MOST_RANKS_ALL_RUN:
            _C.want_ranks(list(range(self._job.world_size)))

    def _start(self) -> None:
        if not self._is_first or self._starter is not None:
            return
        process = self._process
        process.begin_work()
        with open(os.path.join(self.folder, "job.json"), "w") as file:
            programs = launchers.programs_of_local_ranks(process, process.program)
            modules = [name for name in sys.modules.copy() if name.startswith("torch.")]
            json.dump({"programs": programs, "modules": modules, "first": os.getpid()}, file)
        settings = {dry_run.SETTINGS_VARIABLE: json.dumps(process.settings)}
        self._starter = subprocess.Popen(
            [sys.executable, "-m", "dryfit._agent.rank_starter", self.folder],
            cwd=process.first_directory,
            env=self._environment | settings,
            stdin=subprocess.DEVNULL,
        )

    def _pause(self, seconds: float) -> None:
        time.sleep(seconds)
        if self._starter is not None and self._starter.poll() is not None:
            raise Error(f"The process that starts the job's other ranks ended with status {self._starter.returncode}.")

    def _leave_with(self, rank: int) -> None:
        """This rank waits for one that has ended. If that one finished by itself, the script is at fault."""
        with open(os.path.join(self.folder, f"{rank}.ended")) as file:
            end = file.read()
        if end != "finished":
            self.was_left_alone = True
            open(os.path.join(self.folder, f"{self._job.rank}.left-alone"), "w").close()
            self._process.stop(fails=end != "stopped")

    def _end(self, end: str) -> None:
        if end == "finished" and self._process.result_path:
            self.look_for_more()
        if self.is_linked:
            note_end(self.folder, self._job.rank, end)
