"""A compiled CUDA extension, whose kernels the dispatcher never sees."""

import ctypes
import importlib
import os
import subprocess
import sysconfig

import pytest
import torch
from dry_runs import dry  # noqa: F401

import dryfit

# What marks an extension as CUDA's is the name of a library that it needs.
SOURCE = """
#include <Python.h>
static PyObject* launch(PyObject*, PyObject*) { return PyUnicode_FromString("libcudart.so was called"); }
static PyMethodDef methods[] = {{"launch", launch, METH_O, nullptr}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "NAME", nullptr, -1, methods};
PyMODINIT_FUNC PyInit_NAME() { return PyModule_Create(&definition); }
"""


@pytest.mark.parametrize("name", ["imported_before", "imported_inside"])
def test_its_kernels_need_a_rule(name, tmp_path, monkeypatch):
    (tmp_path / "kernel.cpp").write_text(SOURCE.replace("NAME", name))
    flags = ["-shared", "-fPIC", f"-I{sysconfig.get_path('include')}"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, "kernel.cpp", "-o", f"{name}.so"], cwd=tmp_path, check=True)
    monkeypatch.syspath_prepend(tmp_path)
    if name == "imported_before":
        importlib.import_module(name)
    with dryfit.virtual_gpu() as gpu:
        extension = importlib.import_module(name)
        tensor = torch.empty(1024, device="cuda")
        with pytest.raises(dryfit.Error, match=rf"{name}\.launch.*register_rule"):
            extension.launch(tensor)
        dryfit.register_rule(f"{name}.launch", torch.empty_like)
        assert extension.launch(tensor).is_cuda
    assert gpu.peak_allocated_bytes == 8192
    assert extension.launch(None) == "libcudart.so was called"


def library_in_c(folder):
    (folder / "kernel.cpp").write_text(
        '#include <cstdlib>\nextern "C" int scale(float* x) { return x ? x[0] : (exit(3), 0); }'
    )
    subprocess.run(
        [os.environ.get("CXX", "c++"), "-shared", "-fPIC", "kernel.cpp", "-o", "libkernel.so"], cwd=folder, check=True
    )
    return str(folder / "libkernel.so")


def test_a_virtual_pointer_does_not_pass_through_ctypes(tmp_path):
    earlier = ctypes.CDLL(library_in_c(tmp_path))
    with dryfit.virtual_gpu(memory="unlimited") as gpu:
        torch.empty(3 << 52, dtype=torch.uint8, device="cuda")  # As much as a long search allocates in all.
        tensor, on_host = torch.ones(1024, device="cuda"), torch.full((1,), 7.0)
        for library in (earlier, ctypes.CDLL(earlier._name)):
            with pytest.raises(dryfit.Error, match=r"'scale'.*register_rule"):
                library.scale(ctypes.cast(tensor.data_ptr(), ctypes.POINTER(ctypes.c_float)))
            assert library.scale(ctypes.c_void_p(on_host.data_ptr())) == 7
        dryfit.register_rule("scale", flops=lambda x: x.numel())
        assert earlier.scale(ctypes.c_void_p(tensor.data_ptr())) == 0
    assert gpu.estimate().flops.forward == 1024


def test_there_is_a_report_when_compiled_code_ends_the_process(dry):
    library = library_in_c(dry.folder)
    dry.write(
        "train.py", f"import ctypes, torch\nx = torch.ones(1024, device='cuda')\nctypes.CDLL('{library}').scale(None)"
    )
    report = dry.report("train.py", status=3)
    assert report["memory"]["peak_allocated_bytes"] == 4096
    assert not report["fits"]
    assert any("ended the process at train.py:3" in text for text in report["warnings"])
