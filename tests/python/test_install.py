import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from dryfit import _binaries

PROJECT = """
cmake_minimum_required(VERSION 3.25)
project(outside CXX)
find_package(dryfit 0.1 REQUIRED)
add_executable(outside main.cpp)
target_link_libraries(outside PRIVATE dryfit::dryfit)
"""
PROGRAM = """
#include <dryfit/estimate.h>
#include <cstdio>
int main() { std::printf("%ld", dryfit::estimate("builtin:small-cnn").model.activation_elements); }
"""


@pytest.mark.skipif("DRYFIT_BUILD" not in os.environ, reason="scripts/test names the build folder")
def test_an_outside_cmake_project_finds_it(tmp_path):
    def run(*command):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        done = subprocess.run(command, cwd=tmp_path, env={**os.environ, "PATH": path}, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    (tmp_path / "main.cpp").write_text(PROGRAM)
    run("cmake", "--install", os.environ["DRYFIT_BUILD"], "--prefix", "prefix")
    run("cmake", "-S", ".", "-B", "build", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={tmp_path / 'prefix'}")
    run("cmake", "--build", "build")
    assert run("build/outside") == "74240"


def with_torch(version, folder, *words):
    """Runs Python beside a torch that has nothing but its version, and fails if it is imported."""
    (folder / "torch").mkdir()
    (folder / "torch" / "__init__.py").write_text("raise RuntimeError('torch was imported')")
    (folder / "torch" / "version.py").write_text(f"__all__ = ['__version__']\n__version__ = '{version}'\n")
    environment = {**os.environ, "PYTHONPATH": str(folder)}
    return subprocess.run([sys.executable, *words], env=environment, cwd=folder, capture_output=True, text=True)


def test_a_mismatched_torch_is_explained(tmp_path):
    other = next(version for version in _binaries.SUPPORTED if not torch.__version__.startswith(version))
    error = with_torch(f"{other}.1+cpu", tmp_path, "-c", "import dryfit").stderr.splitlines()[-1]
    assert re.match(rf"ImportError: dryfit was built for torch 2\.\d+, but torch {other}\.1 is .*pip install", error)


def test_an_unsupported_torch_is_explained(tmp_path):
    error = with_torch("2.1.0", tmp_path, "-c", "import dryfit").stderr.splitlines()[-1]
    assert "torch 2.1.0 is installed" in error and f"to {_binaries.SUPPORTED[-1]}" in error
