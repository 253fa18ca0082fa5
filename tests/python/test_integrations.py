"""What dryfit knows about other libraries must match the libraries that are installed."""

import importlib
import importlib.util
import sys

import pytest

import dryfit
from dryfit import _libraries, _torch
from dryfit._hooks.process import Process


def case_of(library):
    marks = [pytest.mark.libraries] * (library.package in ("deepspeed", "kernels"))
    return pytest.param(library, id=library.package, marks=marks)


@pytest.mark.parametrize("library", list(map(case_of, _libraries.libraries())))
def test_every_patch_finds_its_target(library, tmp_path):
    if importlib.util.find_spec(library.package) is None:
        pytest.skip(f"{library.package} is not installed")
    for name in (*dict(library.gpu_hooks), *dict(library.command_hooks), *library.caching_modules):
        importlib.import_module(name)
    process = Process(str(tmp_path), {}, is_sandboxed=True)
    with dryfit.virtual_gpu(), process.patches:
        for name, hook in library.gpu_hooks:
            hook(_torch.current(), sys.modules[name])
        for name, hook in library.command_hooks:
            hook(process, sys.modules[name])


@pytest.mark.parametrize(("version", "missing"), [("1.9.4", []), ("1.10.0", ["drifted.moved", "save in drifted"])])
def test_a_missing_target_is_a_warning_if_the_library_is_newer(version, missing, tmp_path, monkeypatch):
    (tmp_path / "drifted.py").write_text(f"__version__ = '{version}'")
    monkeypatch.syspath_prepend(tmp_path)
    library = _libraries.Library("drifted", newest_known="1.9")
    library.on_gpu("drifted")(lambda front, module: front.patches.wrap(module, "save", print))
    library.on_gpu("drifted.moved")(print)
    monkeypatch.setattr(_libraries, "libraries", lambda: [library])
    with dryfit.virtual_gpu() as gpu:
        importlib.import_module("drifted")
    del sys.modules["drifted"]
    warnings = gpu.estimate().to_dict()["warnings"]
    assert sorted(text.partition("has no ")[2].partition(" for dryfit")[0] for text in warnings) == missing
