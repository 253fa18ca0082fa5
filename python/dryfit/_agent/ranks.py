"""One rank's requests to src/command/rank_hub.cpp, which starts the job's other ranks once something needs them."""

import os
import subprocess
import sys
from typing import TYPE_CHECKING, Any

from dryfit._agent.supervised import SupervisedProcess
from dryfit._agent.supervisor import ask
from dryfit._hooks import launchers

if TYPE_CHECKING:
    from dryfit._torch import Front

JOB_VARIABLE = "DRYFIT_JOB_NUMBER"
MODULES_VARIABLE = "DRYFIT_MODULES"
_MOST_RANKS_ALL_RUN = 8


class OtherRanks:
    def __init__(self, process: SupervisedProcess, front: "Front") -> None:
        self._process, self._job = process, front.gpu.job
        self._number = int(os.environ.pop(JOB_VARIABLE, 0))
        self._is_first = not self._number
        self._environment = dict(os.environ)
        self._linked_in = 0
        self._server: subprocess.Popen[bytes] | None = None
        front.on_join = self._join
        process.at_end(self._end)
        if not self._is_first:
            self._link()

    @property
    def number(self) -> int:
        """The job's number. 0 before it has one, and in a loader's worker, which has a copy of all this."""
        return self._number if self._linked_in == os.getpid() else 0

    def follow(self, number: int, rank: int) -> None:
        """Makes this fork of the server one of the job's ranks."""
        self._number, self._is_first = number, False
        sys.modules["dryfit._C"].become_rank(rank)
        sys.modules["torch"].default_generator.seed()  # Or all forks would draw the same numbers.
        self._link()

    def look_for_more(self) -> None:
        """For --rank all. A pipeline's stages are known by now. Failing those, the ends of the job often differ."""
        if self._process.settings["every_rank"] and self._is_first and self._server is None:
            self._join()
            self.want([1, self._job.world_size - 1])

    def all_have_seen_enough(self, this_one_has: bool) -> bool:
        return bool(self._ask("enough", has=this_one_has)["all"])

    def wait(self, end: str) -> None:
        """The first rank stands for the job, so it does not exit before the others."""
        if self._server is not None and self.number and end != "interrupted" and self._server.wait():
            self._process.warn("The job's other ranks could not all be run.")

    def running(self) -> set[int]:
        return set(self._ask("running")["ranks"])

    def want(self, ranks: list[int]) -> bool:
        reply = self._ask("want", ranks=ranks)
        if reply["starts_server"]:
            self._process.begin_work()
            modules = " ".join(name for name in sys.modules.copy() if name.partition(".")[0] == "torch")
            self._server = subprocess.Popen(
                [sys.executable, "-m", "dryfit._agent.fork_server", str(self._number), *self._process.program],
                cwd=self._process.first_directory,
                env=self._environment | {MODULES_VARIABLE: modules[:120_000]},  # The kernel's limit is 128 KiB.
                stdin=subprocess.DEVNULL,
            )
            ask("served_by", job=self._number, process=self._server.pid)
        return bool(reply["allowed"])

    def post(self, key: str, message: bytes) -> None:
        # What a collective gives may stand in for ranks that do not run. A broadcast of this rank's objects is true.
        if not key.startswith("objects"):
            self._process.made_up()
        self._ask("post", message, key=key)

    def fetch(self, peer: int, key: str, can_do_without: bool) -> tuple[bytes | None, bool]:
        reply = self._ask("fetch", peer=peer, key=key, can_do_without=can_do_without)
        return reply["payload"] if reply["found"] else None, reply["has_ended"]

    def leave_with(self, peer: int) -> None:
        """This rank waits for one that has ended. If that one finished by itself, the script is at fault."""
        if (end := self._ask("leave_with", peer=peer)["end"]) != "finished":
            self._process.stop(fails=end != "stopped")

    def _ask(self, request: str, payload: bytes = b"", **fields: Any) -> dict[str, Any]:
        return ask(request, payload, job=self._number, rank=self._job.rank, **fields)

    def _link(self) -> None:
        self._linked_in = os.getpid()
        sys.modules["dryfit._C"].link_peers(self)

    def _join(self) -> None:
        if not self._is_first or self._linked_in:
            return
        every_rank = self._process.settings["every_rank"]
        programs = launchers.programs_of_local_ranks(self._process, self._process.program)
        self._number = self._ask("join", programs=programs, shows_output=every_rank)["job"]
        self._link()
        if every_rank and self._job.world_size <= _MOST_RANKS_ALL_RUN:
            self.want(list(range(self._job.world_size)))

    def _end(self, end: str) -> None:
        if end == "finished" and self._process.is_working:
            self.look_for_more()
        if self.number:
            self._ask("rank_ended", end=end)
