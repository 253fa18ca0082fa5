"""Runs PyTorch's real CUDA host code without a GPU, as an independent check on the virtual GPU.

A preloaded library stands in for the CUDA runtime, the driver, cuBLAS and cuDNN. The caching allocator, the choice
of kernels and their temporaries are PyTorch's own, so `torch.cuda.memory_stats()` reads as on a real card, except:

- cuDNN asks for no workspace and no reserve space, and cuSPARSE, of which only products are mocked, for no buffer;
- kernels do nothing, so a computed value that is read back is zero or stale;
- work completes at once, so `record_stream` never delays a free;
- cuFFT, cuSOLVER and NCCL are not mocked and fail.

    python mock_cuda.py [--capability 9.0] SCRIPT [ARGS]
"""

import argparse
import ctypes
import fcntl
import importlib.metadata
import multiprocessing
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

SOURCES = Path(__file__).resolve().parent
# The library reports the versions in the headers that it was built with, so each torch has its own.
BUILD = SOURCES.parents[1] / "build" / f"oracle-{importlib.metadata.version('torch')}"
LIBRARY = BUILD / "libcuda.so.1"
COMPILER = "g++"

LOG_CALLS = ["-finstrument-functions", "-finstrument-functions-exclude-file-list=/usr/,.h,mock_calls"]

# NVIDIA's runtime wheel leaves out the crt/ headers that it includes. Triton, which torch requires, has them.
HEADER_FOLDERS = {
    "nvidia-cuda-runtime": "nvidia/cu13/include",
    "nvidia-cudnn-cu13": "nvidia/cudnn/include",
    "triton": "triton/backends/nvidia/include",
}


def available() -> bool:
    """Whether torch is a CUDA 13 build, whose wheels bring the headers, and there is a compiler."""
    try:
        requirements = importlib.metadata.requires("torch") or []
        has_headers = all(folder.is_dir() for folder in _header_folders())
    except importlib.metadata.PackageNotFoundError:
        return False
    uses_cuda = any(requirement.startswith("nvidia-cudnn-cu13") for requirement in requirements)
    return uses_cuda and has_headers and shutil.which(COMPILER) is not None


def build_extension(folder):
    """Compiles extension.cc into the folder, and returns that."""

    import torch

    package = Path(torch.__file__).parent
    headers = [package / "include", sysconfig.get_path("include"), *_header_folders()]
    libraries = [
        package / f"lib/lib{name}.so" for name in ("c10", "c10_cuda", "torch_cpu", "torch_cuda", "torch_python")
    ]
    libraries += [package.parent / f"nvidia/cu13/lib/lib{name}.so.13" for name in ("cudart", "cublas", "cublasLt")]
    options = [
        "-std=c++20",
        "-shared",
        "-fPIC",
        *(f"-isystem{each}" for each in headers),
        "-o",
        folder / "extension.so",
    ]
    subprocess.run(["g++", "-O1", *options, Path(__file__).with_name("extension.cc"), *libraries], check=True)
    return folder


def run(
    python_args: Sequence[str | os.PathLike[str]],
    capability: tuple[int, int] = (8, 0),
    multiprocessors: int = 108,
    memory_bytes: int = 80 << 30,
    env: Mapping[str, str] | None = None,
) -> subprocess.CompletedProcess[str]:
    """Runs Python on the mock card and captures its output as text. `env` adds to the current environment."""
    environment = {
        **os.environ,
        "LD_PRELOAD": str(_built_library()),
        "MOCK_CUDA_MAJOR": str(capability[0]),
        "MOCK_CUDA_MINOR": str(capability[1]),
        "MOCK_CUDA_MULTIPROCESSORS": str(multiprocessors),
        "MOCK_CUDA_MEMORY_BYTES": str(memory_bytes),
        # torch counts devices through NVML, which would see any real cards.
        "CUDA_VISIBLE_DEVICES": "0",
        # Sharing expandable segments between processes needs NVML, which is not mocked.
        "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0",
        # torch would hand some operations, such as outer products in bmm, to Triton.
        "TORCH_DISABLE_NATIVE_JIT": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(SOURCES), os.environ.get("PYTHONPATH")])),
        "PYTORCH_KERNEL_CACHE_PATH": str(BUILD),
        "TRITON_LIBCUDA_PATH": str(BUILD),
        "TRITON_CACHE_DIR": str(BUILD / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(BUILD / "inductor"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        **(env or {}),
    }
    return subprocess.run([sys.executable, *python_args], env=environment, capture_output=True, text=True, check=False)


def calls() -> list[str]:
    """In a program that runs on the mock: the entry points that it has called since it last asked."""
    take = ctypes.CDLL(None).mock_take_calls
    take.restype = ctypes.c_char_p
    return take().decode().split()


def on_each_card(cards: Mapping[str, Sequence[int]], work: Callable[[str], Any]) -> dict[str, Any]:
    """In a program that runs on the mock and has not started CUDA: `work(name)` in a child process for each card.

    A card is its capability's two numbers and its multiprocessors. Forking saves importing torch again.
    """
    results = {}
    for name, figures in cards.items():
        for key, figure in zip(("MAJOR", "MINOR", "MULTIPROCESSORS"), figures, strict=True):
            os.environ[f"MOCK_CUDA_{key}"] = str(figure)
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
            results[name] = child.submit(work, name).result()
    return results


def _header_folders() -> list[Path]:
    return [
        Path(str(importlib.metadata.distribution(wheel).locate_file(folder)))
        for wheel, folder in HEADER_FOLDERS.items()
    ]


def _built_library() -> Path:
    sources = sorted(SOURCES.glob("*.cpp"))
    newest_edit = max(path.stat().st_mtime for path in [*sources, *SOURCES.glob("*.h")])
    BUILD.mkdir(parents=True, exist_ok=True)
    with (BUILD / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not LIBRARY.exists() or LIBRARY.stat().st_mtime < newest_edit:
            flags = [
                "-std=c++20",
                "-O1",
                "-Wall",
                "-Wextra",
                "-shared",
                "-fPIC",
                *LOG_CALLS,
                f"-Wl,-soname,{LIBRARY.name}",
            ]
            includes = [f"-isystem{folder}" for folder in _header_folders()]
            unfinished = BUILD / "unfinished.so"
            subprocess.run([COMPILER, *flags, *includes, *sources, "-ldl", "-o", unfinished], check=True)
            unfinished.replace(LIBRARY)
    return LIBRARY


def main() -> int:
    parser = argparse.ArgumentParser(description="Run a Python script on the mock CUDA device.")
    parser.add_argument("--capability", default="8.0")
    parser.add_argument("--multiprocessors", type=int, default=108)
    parser.add_argument("python_args", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    major, minor = map(int, options.capability.split("."))
    result = run(options.python_args, (major, minor), options.multiprocessors)
    sys.stdout.write(result.stdout)
    sys.stderr.write(result.stderr)
    return result.returncode


if __name__ == "__main__":
    sys.exit(main())
