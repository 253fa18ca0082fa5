"""Says which torch to build for. CMake, the launcher and pip's build all ask here.

    torches.py folders      the folders of the torch packages to build for, as a CMake list
    torches.py installed    this Python's torch, if it is supported: its version, then its folder
    torches.py supported    the supported minor versions, oldest first

scripts/wheel names several folders in DRYFIT_WHEEL_TORCHES. Otherwise the torch is that of the Python that runs this.
"""

import os
import runpy
import subprocess
import sys
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

binaries = types.SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "python/dryfit/_binaries.py")))
SUPPORTED: tuple[str, ...] = binaries.SUPPORTED


def _users_torch() -> str:
    if folder := binaries.package_folder("torch"):
        return str(folder)
    # pip runs a build on the target's own interpreter, and hides that one's packages with environment variables.
    program = f"import runpy; print(runpy.run_path({binaries.__file__!r})['package_folder']('torch'))"
    return subprocess.check_output([sys.executable, "-E", "-P", "-c", program], text=True).splitlines()[-1]


def folders() -> list[str]:
    if named := os.environ.get("DRYFIT_WHEEL_TORCHES"):
        return named.split(os.pathsep)
    if not (folder := _users_torch()):
        return []
    if binaries.minor(version := binaries.torch_version(folder)) not in SUPPORTED:
        raise SystemExit(
            f"dryfit supports torch {SUPPORTED[0]} to {SUPPORTED[-1]}, but {folder} is {version}, and installing "
            "would replace it. Upgrade torch first, or use another environment."
        )
    return [folder]


def requirement() -> str:
    versions = [binaries.torch_version(folder) for folder in folders()]
    if versions and "DRYFIT_WHEEL_TORCHES" not in os.environ:
        return f"torch=={versions[0]}"  # Exactly, or the newest torchvision would bring its own torch.
    built = [int(version.split(".")[1]) for version in versions]
    gaps = "".join(f",!=2.{number}.*" for number in range(min(built), max(built)) if number not in built)
    return f"torch>=2.{min(built)},<2.{max(built) + 1}{gaps}"


# These three are scikit-build-core's hooks, which pyproject.toml names.
def get_requires_for_dynamic_metadata(_settings: Mapping[str, Any]) -> list[str]:
    return [] if folders() else [f"torch=={SUPPORTED[-1]}.*"]


def dynamic_metadata(_settings: Mapping[str, Any], _project: Mapping[str, Any]) -> dict[str, Any]:
    return {"dependencies": [requirement()]}


def dynamic_wheel(_settings: Mapping[str, Any]) -> dict[str, bool]:
    return {"dependencies": True}


def main(question: str) -> None:
    if question == "folders":
        print(";".join(folders()) or sys.exit("torch was not found. Install it, or set DRYFIT_TORCH_PACKAGE."))
    elif question == "installed":
        folder = binaries.package_folder("torch")
        if folder and binaries.minor(binaries.torch_version(folder)) in SUPPORTED:
            print(binaries.torch_version(folder), folder)
    elif question == "supported":
        print(*SUPPORTED)
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main(" ".join(sys.argv[1:]))
