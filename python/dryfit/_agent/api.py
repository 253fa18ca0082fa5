"""`dryfit.run`"""

import os
import shlex
import sys
from collections.abc import Sequence
from typing import Any

from dryfit import _C, _api


def run(command: str | os.PathLike[str] | Sequence[str | os.PathLike[str]], **options: Any) -> _C.Estimate:
    """Runs a launch line on a virtual GPU, in other processes. The options are those of `dryfit run`.

    `command` is a list of words, or one string that is split as a shell would. If the command fails, the result is cut
    short and does not fit.
    """
    request = _api.make_request(options, _C.CommandName.run)
    if isinstance(command, str | os.PathLike):
        command = [command] if os.path.isfile(command) else shlex.split(os.fspath(command))
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    words: list[Any] = [os.fsencode(word) for word in command]
    return _C.run(words, request)
