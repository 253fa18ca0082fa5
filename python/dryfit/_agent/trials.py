"""`dryfit fit -- COMMAND`: imports a script's libraries once, and forks for each size. src/launch/trials.cpp asks."""

import contextlib
import json
import os
import signal
import sys
import time
from typing import Any

from dryfit._agent import dry_run, forking
from dryfit._agent.supervised import SupervisedProcess


def _undo(files: list[str], list_of_folders: str) -> None:
    for file in files:
        with contextlib.suppress(OSError):
            os.remove(file)
    with open(list_of_folders, "a+") as folders:
        folders.seek(0)
        for folder in sorted(map(json.loads, folders), reverse=True):
            with contextlib.suppress(OSError):
                os.rmdir(folder)
        folders.truncate(0)


def _list_new_folders(process: SupervisedProcess, list_of_folders: str) -> None:
    def make(original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        original(path, *args, **kwargs)
        if kwargs.get("dir_fd") is None:
            with open(list_of_folders, "a") as folders:
                print(json.dumps(os.fsdecode(os.path.abspath(path))), file=folders)

    process.patches.wrap(os, "mkdir", make)


def _serve(process: SupervisedProcess) -> dict[str, Any]:
    """Returns only in a child, with what it is to run."""
    request, folders = (os.path.join(process.folder, name) for name in ("trial", "folders"))
    _list_new_folders(process, folders)
    open(os.path.join(process.folder, "ready"), "w").close()
    while True:
        while not os.path.exists(request):
            time.sleep(0.002)
        with open(request, encoding="utf-8") as file:
            trial: dict[str, Any] = json.load(file)
        os.remove(request)
        _undo(trial["left_over"], folders)
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        if (child := os.fork()) == 0:
            os.setsid()
            return trial
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)  # Such as a loader's workers.
        with open(request + ".status", "w") as file:
            json.dump(status if status >= 0 else 128 - status, file)
        os.rename(file.name, os.path.join(process.folder, "status"))


def _run(process: SupervisedProcess, trial: dict[str, Any]) -> None:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    output = os.open(os.path.join(process.folder, "output"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    for number in (1, 2):
        os.dup2(output, number)
    os.environ[dry_run.SETTINGS_VARIABLE] = json.dumps(trial["settings"])
    if (target := forking.target_of(trial["program"])) is None:
        os.execv(trial["program"][0], trial["program"])
    process.settings.update(trial["settings"])
    dry_run.look_ahead(process)
    forking.run(process, target)


def main(program: list[str]) -> None:
    process = dry_run.running[0]
    if target := forking.target_of(program):
        forking.prepare(target)
    _run(process, _serve(process))


if __name__ == "__main__":
    main(sys.argv[1:])
