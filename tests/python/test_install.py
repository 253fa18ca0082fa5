import os
import re
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch
from conftest import ROOT
from packaging.specifiers import SpecifierSet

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


def fake_torch(folder, version):
    """A torch that has nothing but its version, and fails if it is imported."""
    (folder / "torch").mkdir(parents=True, exist_ok=True)
    (folder / "torch" / "__init__.py").write_text("raise RuntimeError('torch was imported')")
    (folder / "torch" / "version.py").write_text(f"__all__ = ['__version__']\n__version__ = '{version}'\n")
    return folder / "torch"


def with_torch(version, folder, *words):
    environment = {**os.environ, "PYTHONPATH": str(fake_torch(folder, version).parent)}
    return subprocess.run([sys.executable, *words], env=environment, cwd=folder, capture_output=True, text=True)


def test_a_mismatched_torch_is_explained(tmp_path):
    other = next(version for version in _binaries.SUPPORTED if not torch.__version__.startswith(version))
    error = with_torch(f"{other}.1+cpu", tmp_path, "-c", "import dryfit").stderr.splitlines()[-1]
    assert re.match(rf"ImportError: dryfit was built for torch 2\.\d+, but torch {other}\.1 is .*pip install", error)


def test_an_unsupported_torch_is_explained(tmp_path):
    error = with_torch("2.1.0", tmp_path, "-c", "import dryfit").stderr.splitlines()[-1]
    assert "torch 2.1.0 is installed" in error and f"to {_binaries.SUPPORTED[-1]}" in error


OLDEST, SECOND, THIRD, *_, NEWEST = _binaries.SUPPORTED


@pytest.fixture
def target(tmp_path):
    """An empty environment's Python, and its site-packages."""
    venv.create(tmp_path / "target", symlinks=True)
    return tmp_path / "target/bin/python", next(tmp_path.glob("target/lib/*/site-packages"))


def ask_the_build(python, folder, **variables):
    """What the build needs, then what the wheel needs. The target's packages are hidden, as pip hides them."""
    (folder / "sitecustomize.py").write_text("import sys\nsys.path[:] = [p for p in sys.path if '-packages' not in p]")
    program = "import torches; print(torches.get_requires_for_dynamic_metadata({}) or torches.dynamic_metadata({}, {}))"
    environment = {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT / 'scripts'}", **variables}
    done = subprocess.run([python, "-c", program], env=environment, capture_output=True, text=True)
    return done.stdout + done.stderr


def test_pips_build_takes_the_users_torch_or_else_the_newest(target, tmp_path):
    python, packages = target
    assert ask_the_build(python, tmp_path) == f"['torch=={NEWEST}.*']\n"
    fake_torch(packages, f"{OLDEST}.1+cu128")
    assert ask_the_build(python, tmp_path) == f"{{'dependencies': ['torch=={OLDEST}.1']}}\n"
    fake_torch(packages, "2.1.0")
    assert "is 2.1.0, and installing would replace it" in ask_the_build(python, tmp_path)


def test_a_wheel_requires_one_of_the_torches_that_it_was_built_for(target, tmp_path):
    folders = [str(fake_torch(tmp_path / version, f"{version}.0")) for version in (OLDEST, THIRD)]
    answer = ask_the_build(target[0], tmp_path, DRYFIT_WHEEL_TORCHES=os.pathsep.join(folders))
    accepted = SpecifierSet(re.search(r"'torch(.*?)'", answer)[1])
    assert [version for version in _binaries.SUPPORTED if f"{version}.1" in accepted] == [OLDEST, THIRD]


LAUNCHER = """
set -euo pipefail
source "$0"
make_environment() { "$base" -m venv --without-pip "$venv"; }
build_product() { echo "built for $(torch_of "$python" | cut -d' ' -f1)"; }
set_up
"""


def test_the_launcher_follows_the_users_torch(target, tmp_path):
    python, packages = target
    environment = {**os.environ, "DRYFIT_PYTHON": python, "DRYFIT_VENV": tmp_path / "venv", "DRYFIT_OFFLINE": "1"}

    def launch(wanted=""):
        """What it builds for, and which torch it would have pip install or keep."""
        words = ["bash", "-c", LAUNCHER, ROOT / "scripts/setup.sh"]
        done = subprocess.run(words, env={**environment, "DRYFIT_TORCH": wanted}, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return re.findall("built for (.*)", done.stderr), (tmp_path / "venv/.torch").read_text().strip()

    assert launch()[1] == f"torch=={NEWEST}.*"
    fake_torch(packages, f"{OLDEST}.0")
    assert launch() == ([f"{OLDEST}.0"], f"torch=={OLDEST}.0")
    assert launch() == ([], f"torch=={OLDEST}.0")
    fake_torch(packages, f"{SECOND}.1")
    assert launch() == ([f"{SECOND}.1"], f"torch=={SECOND}.1")
    assert launch(THIRD)[1] == f"torch=={THIRD}.*"
    fake_torch(packages, "2.1.0")
    assert launch()[1] == f"torch=={NEWEST}.*"
