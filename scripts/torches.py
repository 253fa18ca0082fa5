"""Says which torch to build for. CMake, the launcher and pip's build all ask here.

    torches.py folders      the folders of the torch packages to build for, as a CMake list
    torches.py installed    this Python's torch, if it is supported: its version, then its folder
    torches.py supported    the supported minor versions, oldest first
    torches.py fetch [VERSION|FOLDER]...    the folders for a wheel, after downloading each VERSION (default: all)

scripts/wheel names several folders in DRYFIT_WHEEL_TORCHES. Otherwise the torch is that of the Python that runs this.
"""

import os
import runpy
import subprocess
import sys
import tempfile
import types
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
binaries = types.SimpleNamespace(**runpy.run_path(str(ROOT / "python/dryfit/_binaries.py")))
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


def fetch(version: str) -> Path:
    """Keeps only the headers and the three libraries that the build links. torch's dependencies are not downloaded."""
    if (Path(version) / "version.py").is_file():
        return Path(version).resolve()
    if version not in SUPPORTED:
        raise SystemExit(f"{version} is neither a torch package's folder nor one of {', '.join(SUPPORTED)}.")
    needed = (
        "torch/include/",
        "torch/version.py",
        *(f"torch/lib/lib{n}.so" for n in ("c10", "torch_cpu", "torch_python")),
    )
    folder = ROOT / "build" / "torches" / f"{version}-{sys.implementation.cache_tag}"
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            download = [sys.executable, "-m", "pip", "download", "--no-deps", "--dest", scratch, f"torch=={version}.*"]
            subprocess.run(download, stdout=sys.stderr, check=True)
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                wheel.extractall(f"{scratch}/kept", [name for name in wheel.namelist() if name.startswith(needed)])
            Path(scratch, "kept").rename(folder)  # So that an interrupted download leaves nothing.
    return folder / "torch"


# These three are scikit-build-core's hooks, which pyproject.toml names.
def get_requires_for_dynamic_metadata(_settings: Mapping[str, Any]) -> list[str]:
    return [] if folders() else [f"torch=={SUPPORTED[-1]}.*"]


def dynamic_metadata(_settings: Mapping[str, Any], _project: Mapping[str, Any]) -> dict[str, Any]:
    return {"dependencies": [requirement()]}


def dynamic_wheel(_settings: Mapping[str, Any]) -> dict[str, bool]:
    return {"dependencies": True}


def main(question: str = "", *versions: str) -> None:
    if question == "folders":
        print(";".join(folders()) or sys.exit("torch was not found. Install it, or set DRYFIT_TORCH_PACKAGE."))
    elif question == "installed":
        folder = binaries.package_folder("torch")
        if folder and binaries.minor(binaries.torch_version(folder)) in SUPPORTED:
            print(binaries.torch_version(folder), folder)
    elif question == "supported":
        print(*SUPPORTED)
    elif question == "fetch":
        print(*dict.fromkeys(map(fetch, versions or SUPPORTED)), sep=os.pathsep)
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main(*sys.argv[1:])
