"""Importing the optional model libraries."""

import importlib
from typing import Any

from dryfit._errors import Error


def require(library: str, purpose: str) -> Any:
    try:
        return importlib.import_module(library)
    except ModuleNotFoundError as error:
        raise Error(f"{purpose} needs {error.name}, which is not installed. Run: pip install {library}") from error
