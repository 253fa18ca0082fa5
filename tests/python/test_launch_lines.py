"""Each way of starting a script gives the peak of the bare script."""

import importlib.util
import json
import os
import sys

import pytest
from dry_runs import dry, sandbox  # noqa: F401
from IPython.core.interactiveshell import InteractiveShell

import dryfit

SCRIPT = """\
import os, sys
job = [os.environ.get(name) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "RANK")]
import torch

def main():
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    model = torch.nn.Linear(1024, 4096, device=device)
    weights = list(model.parameters())
    print("job", *job, *sys.argv[1:])
    for _ in range(100):
        model(torch.empty(512, 1024, device=device)).sum().backward()
        with torch.no_grad():
            torch._foreach_add_(weights, [weight.grad for weight in weights])

if __name__ == "__main__":
    main()
"""
ACCELERATE = """
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 8
main_process_ip: 127.0.0.1
main_process_port: 1
"""


@pytest.fixture(scope="module")
def bare_peak(tmp_path_factory):
    script = tmp_path_factory.mktemp("bare") / "train.py"
    script.write_text(SCRIPT)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(script.parent))
        estimate = dryfit.run([script], gpu="t4", steps=2)
    assert (estimate.fits, estimate.recording.gpu.name, len(estimate.memory.step_peaks_bytes)) == (True, "t4", 2)
    return estimate.memory.peak_allocated_bytes


@pytest.mark.parametrize(
    ("line", "printed"),
    [
        (
            "--rank 5 torchrun --nnodes 2 --nproc-per-node 4 --master-addr 127.0.0.1 --master-port 1 train.py a",
            "8 4 5 a",
        ),
        ("accelerate launch --config_file job.yaml train.py a", "8 4 0 a"),
        pytest.param("deepspeed --hostfile hosts train.py a", "4 2 0 --local_rank=0 a", marks=pytest.mark.libraries),
        ("bash train.sh a", "None None None a"),
        ("SEED=1 trainer a", "None None None a"),
        ("notes/train.ipynb", "None None None"),
    ],
)
def test_a_launch_line_gives_the_peak_of_the_bare_script(dry, bare_peak, line, printed):
    if line.startswith("deepspeed") and importlib.util.find_spec("deepspeed") is None:
        pytest.skip("deepspeed is not installed")
    dry.write("train.py", SCRIPT)
    dry.write("job.yaml", ACCELERATE)
    dry.write("hosts", "localhost slots=2\n127.0.0.1 slots=2\n")
    dry.write("train.sh", 'export PYTHONPATH=. CUDA_VISIBLE_DEVICES=0\nnohup python -m train "$@" &')
    dry.write("bin/trainer", f"#!{sys.executable}\n{SCRIPT}")
    (dry.folder / "bin/trainer").chmod(0o755)
    dry.environment["PATH"] += f":{dry.folder / 'bin'}"
    cells = [("markdown", "# Training"), ("code", SCRIPT.partition("if __name__")[0]), ("code", "main()")]
    dry.write("notes/train.ipynb", json.dumps({"cells": [{"cell_type": kind, "source": text} for kind, text in cells]}))
    report = dry.report("--gpu", "t4", *line.split())
    assert f"job {printed}\n" in report["output"]
    assert (report["verdict"], report["memory"]["peak_allocated_bytes"]) == ("fits", bare_peak)


@pytest.fixture
def notebook(sandbox, monkeypatch):
    monkeypatch.chdir(sandbox.folder)
    for name, value in (sandbox.environment | {"IPYTHONDIR": str(sandbox.folder.parent)}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    shell = InteractiveShell.instance()
    yield shell
    shell.run_cell("%unload_ext dryfit")
    InteractiveShell.clear_instance()


def test_a_live_notebook_trains_in_a_sandboxed_copy_of_its_kernel(notebook, sandbox, bare_peak, capsys):
    sandbox.write("results.csv", "real")
    notebook.run_cell("import os; size = 5; log = open(os.devnull, 'w')\ndef doubled(): return 2 * size")
    assert not notebook.run_cell("if size:\n    %load_ext dryfit\n    open('results.csv', 'w')").success
    notebook.run_cell("%load_ext dryfit\n%dryfit --gpu t4\nsize = 7; open('results.csv', 'w').write('junk')")
    assert repr(notebook.run_cell("doubled(), open('results.csv').read()").result) == "(14, 'junk')"
    notebook.run_cell("%reload_ext dryfit")
    notebook.run_cell(f"!rm results.csv; touch new; echo from the shell\nos.kill({os.getpid()}, 15)")
    assert not notebook.run_cell("1 / 0").success and not notebook.run_cell(SCRIPT).success
    estimate = notebook.run_cell("%dryfit").result
    assert (estimate.memory.peak_allocated_bytes, len(estimate.memory.step_peaks_bytes)) == (bare_peak, 3)
    assert [each["kind"] for each in estimate.to_dict()["outside"]] == ["signal"]
    printed = capsys.readouterr().out
    expected = ("make them again: log", "from the shell", "ZeroDivisionError", "dryfit stopped this cell", "FITS")
    assert [text for text in expected if text not in printed] == []
    assert sandbox.files() == {"results.csv": b"real"}
    notebook.run_cell("%unload_ext dryfit")
    assert notebook.run_cell("doubled()").result == 10


def test_a_notebook_imports_from_the_folder_that_it_has_entered(dry):
    dry.write("inner/helper.py", "print('imported')")
    cells = [{"cell_type": "code", "source": text} for text in ("%cd inner", "import helper")]
    dry.write("train.ipynb", json.dumps({"cells": cells}))
    assert "imported" in dry("train.ipynb").stdout
