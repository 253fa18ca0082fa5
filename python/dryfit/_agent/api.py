"""`dryfit.run`"""

import os
import shlex
import sys
from collections.abc import Sequence
from typing import Any

from dryfit import _C, _api


def run(
    command: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    steps: int | str | None = None,
    network: str = "reads",
    no_compile: bool = False,
    look_ahead: float | None = None,
    **options: Any,
) -> _C.Estimate:
    """Runs a launch line on a virtual GPU, in other processes. The options are those of `dryfit run`.

    `command` is a list of words, or one string that is split as a shell would. If the command fails, the result is cut
    short and does not fit.
    """
    device = _api.make_options(options, _C.CommandName.run, also=("steps", "network", "no_compile", "look_ahead"))
    if isinstance(command, str | os.PathLike):
        command = [command] if os.path.isfile(command) else shlex.split(os.fspath(command))
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    words: list[Any] = [os.fsencode(word) for word in command]
    steps_text = None if steps is None else str(steps)
    return _C.run(words, device, steps_text, network, options.get("world_size") is not None, not no_compile, look_ahead)
