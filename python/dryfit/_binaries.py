"""Finds torch and the compiled libraries, without importing either. The build reads this file too.

dryfit uses more of torch than its stable ABI, so it has one binary for each minor version.
"""

import importlib.util
import os
import sys

SUPPORTED = ("2.11", "2.12", "2.13", "2.14", "2.15", "2.16")


def package_folder(name: str) -> str:
    """Empty if the package is not installed."""
    spec = importlib.util.find_spec(name)
    return os.path.dirname(spec.origin) if spec and spec.origin else ""


def torch_version(folder: str) -> str:
    """Such as "2.13.0", without the build's suffix."""
    with open(os.path.join(folder, "version.py"), encoding="utf-8") as file:
        line = next(line for line in file if line.startswith("__version__"))
    return line.partition("=")[2].strip(" '\"\n").partition("+")[0]


def minor(version: str) -> str:
    return ".".join(version.split(".")[:2])


def plotly_js() -> str:
    folder = package_folder("plotly")
    return folder and os.path.join(folder, "package_data", "plotly.min.js")


def _library_folder() -> str:
    """In a wheel it is in this package. In a checkout it is in the build folder, which is on the path too."""
    for place in (os.path.dirname(os.path.dirname(__file__)), *sys.path):
        if os.path.isdir(folder := os.path.join(place, "dryfit", "lib")):
            return folder
    raise ImportError("dryfit is not built. Run ./dryfit in its checkout and use .venv/bin/python, or pip install it.")


def choose() -> tuple[str, str]:
    """The installed torch's version, and the folder of the binaries that were built for it."""
    supported = f"torch {SUPPORTED[0]} to {SUPPORTED[-1]}"
    if not (torch := package_folder("torch")):
        raise ImportError(f"dryfit needs {supported}, and none is installed.")
    version, libraries = torch_version(torch), _library_folder()
    if os.path.isdir(folder := os.path.join(libraries, f"torch{minor(version)}")):
        return version, folder
    built = ", ".join(sorted(name[len("torch") :] for name in os.listdir(libraries) if name.startswith("torch")))
    fix = (
        f"Rebuild it from its source folder: {sys.executable} -m pip install --no-deps --no-cache-dir "
        "--force-reinstall ."
        if minor(version) in SUPPORTED
        else f"This dryfit supports {supported}. Install one of those, or a newer dryfit."
    )
    raise ImportError(f"dryfit was built for torch {built}, but torch {version} is installed. {fix}")
