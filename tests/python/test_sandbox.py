"""A dry run cannot hurt the user's files, in either form of the sandbox."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import file_operations
import pytest
from dry_runs import FORMS, UNPRIVILEGED, dry  # noqa: F401

SEQUENCES = 40


@pytest.fixture(params=FORMS)
def sandbox(request, dry):
    dry.use(request.param, UNPRIVILEGED)
    return dry


@pytest.fixture(scope="module")
def real_run(tmp_path_factory):
    """The same operations without dryfit."""
    root = tmp_path_factory.mktemp("real")
    for seed in range(SEQUENCES):
        file_operations.make_earlier_files(root / str(seed))
    return root, json.loads(subprocess.check_output([sys.executable, file_operations.__file__, root, "real"]))


def test_random_operations_spare_earlier_files_and_deliver_only_finished_ones(sandbox, real_run):
    real_root, real = real_run
    for seed in range(SEQUENCES):
        file_operations.make_earlier_files(sandbox.folder / str(seed))
    earlier = file_operations.contents(sandbox.folder / "0")
    versions = file_operations.versions(sandbox.folder)
    done = sandbox(file_operations.__file__, sandbox.folder, "dry", before=UNPRIVILEGED)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)["seen"]
    assert versions.items() <= file_operations.versions(sandbox.folder).items()
    delivered = 0
    for seed, finished in real["finished"].items():
        assert seen[seed] == real["seen"][seed], seed
        now, right = file_operations.contents(sandbox.folder / seed), file_operations.contents(real_root / seed)
        new = {name: right[name] for name in finished if name not in earlier}
        assert earlier.items() <= now.items() <= (earlier | new).items(), seed
        assert all(text.startswith("->") for name, text in new.items() if name not in now), seed  # Dangling links.
        delivered += len(now) - len(earlier)
    assert delivered > SEQUENCES / 2


def test_the_report_sorts_the_files_and_old_scratch_folders_go(sandbox, tmp_path):
    for name in ("results.csv", "old/epoch_1.tar", "same"):
        sandbox.write(name, "real")
    sandbox.write("job.sh", "echo 1 > results.csv; rm -r old; mkdir out; echo 2 > out/new; mkdir empty")
    for _ in range(5):
        files = sandbox.report("--files", "discard", "job.sh")["files"]
    assert [sandbox.names(files[kind]) for kind in ("delivered", "held_back")] == [set(), {"out/new"}]
    assert sandbox.names(files["spared"]) == {"results.csv", "old/epoch_1.tar"}
    kept = Path(files["scratch_folder"] + str(sandbox.folder))
    assert [(kept / name).read_text() for name in ("results.csv", "out/new")] == ["1\n", "2\n"]
    assert len(list((tmp_path / "cache/dryfit/runs").iterdir())) == 4
    report = sandbox.report("job.sh")
    assert (report["fits"], report["verdict"]) == (False, "none")
    assert sandbox.names(report["files"]["delivered"]) == {"out/new"}
    assert sorted(os.listdir(sandbox.folder)) == ["job.sh", "old", "out", "results.csv", "same"]


def test_half_an_upgrade_of_a_package_is_not_delivered(sandbox):
    sandbox.write("site-packages/tool-1.dist-info/RECORD", "real")
    sandbox("sh", "-c", "cd site-packages; rm -r tool-1.dist-info; mkdir tool-2.dist-info; : > tool-2.dist-info/RECORD")
    assert sandbox.files() == {"site-packages/tool-1.dist-info/RECORD": b"real"}


def test_writes_that_pass_the_c_library_by_change_nothing(sandbox):
    sandbox.write("best.pt", "real")
    program = """
    import ctypes, os
    own = ctypes.CDLL("libc.so.6")  # Its own functions, not those that are preloaded.
    file = own.open(b"best.pt", os.O_WRONLY | os.O_TRUNC)
    own.write(file, b"junk", 4), own.rename(b"best.pt", b"moved.pt"), own.unlink(b"best.pt"), own.unlink(b"moved.pt")
    """
    sandbox.write("raw.py", program)
    assert sandbox("raw.py").returncode == 0
    assert sandbox.files().keys() == {"best.pt", "raw.py"} and sandbox.files()["best.pt"] == b"real"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_kill_midway_loses_nothing_and_leaves_no_process(sandbox, number):
    sandbox.write("last.pt", "real")
    sandbox.write("job.sh", "rm last.pt; exec 3> partial; echo half >&3; setsid sleep 600 & echo $!; wait")
    earlier = sandbox.files()
    process = sandbox.start("job.sh")
    sleeper = Path("/proc", process.stdout.readline().strip())
    process.send_signal(number)
    report = process.communicate(timeout=60)[1]  # This waits for every process that holds the pipe.
    assert sandbox.files() == earlier
    assert number == signal.SIGKILL or (process.returncode == 143 and "NO VERDICT" in report)
    for _ in range(500):
        time.sleep(0.01 * sleeper.exists())
    assert not sleeper.exists()


def test_checkpoints_can_be_read_back_and_take_no_room(sandbox):
    real = ["best.pt", "epoch_0.tar", "features.npy", "latest", "hf/config.json"]
    for name in real:
        sandbox.write(name, "real")
    program = """
    import bz2, os, pickle, shutil, tempfile, numpy, safetensors.torch, torch
    from torch.utils.data import DataLoader
    safetensors.torch.save_file({"tokens": torch.arange(5)}, "tokens.safetensors")
    model = torch.nn.Sequential(torch.nn.Linear(4096, 8192), torch.nn.BatchNorm1d(8192))
    torch.save(torch.arange(3), "data.pt")
    numpy.save("on_host.npy", model[0].weight.detach().numpy()[:2])
    model.cuda()
    (batch,) = DataLoader(torch.ones(4, 4096), 4, num_workers=1)
    features = model(batch.cuda()).detach().cpu()
    numpy.lib.format.open_memmap("features.npy", "w+", "float32", (4, 8192))[:] = features
    torch.save({"model": model, "epoch": 7, "random": torch.get_rng_state()}, "epoch_1.tar")
    os.remove("epoch_0.tar"); os.replace("epoch_1.tar", "best.pt"); os.link("best.pt", "linked.pt")
    with open("linked.pt", "rb") as file:
        loaded = torch.load(file, weights_only=False)
    assert loaded["epoch"] == 7 and loaded["model"][0].weight.is_cuda and loaded["random"].equal(torch.get_rng_state())
    with tempfile.NamedTemporaryFile(delete=False) as file:
        safetensors.torch.save_model(model, file.name)
    os.replace(file.name, "model.safetensors")
    model.load_state_dict(safetensors.torch.load_file("model.safetensors", "cuda"))
    assert pickle.loads(pickle.dumps(model[1])).weight.is_cuda
    with bz2.open("small.bz2", "wb") as file:  # It cannot skip ahead.
        torch.save(features.repeat(2, 1), file)
    assert torch.load(shutil.copy("best.pt", "copy.pt"), weights_only=False)["epoch"] == 7
    for status in map(os.stat, ("best.pt", "copy.pt", "model.safetensors")):
        assert status.st_size > 1 << 27 > 100 * 512 * status.st_blocks, status
    shutil.rmtree("hf"); open("latest", "w").write("step1")
    """
    sandbox.write("train.py", program)
    files = sandbox.report("train.py", before=UNPRIVILEGED)["files"]
    assert sandbox.names(files["delivered"]) == {"tokens.safetensors", "data.pt"}
    assert sandbox.names(files["held_back"]) == {
        "on_host.npy",
        "linked.pt",
        "copy.pt",
        "model.safetensors",
        "small.bz2",
    }
    assert sandbox.names(files["spared"]) == set(real)
    assert {name: sandbox.files()[name] for name in real} == dict.fromkeys(real, b"real")


# Refuses some system calls, as a container's seccomp profile does, and then runs a command.
CONTAINER = """
import ctypes, os, struct, sys
rules = [(0x20, 0, 0, 0)]  # Load the call's number.
for number in sys.argv[1].split():
    rules += [(0x15, 0, 1, int(number)), (0x06, 0, 0, 0x50001)]  # If it is this one, fail with EPERM.
rules += [(0x06, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
prctl, words = ctypes.CDLL(None).prctl, lambda *values: map(ctypes.c_ulong, values)
assert prctl(38, *words(1, 0, 0, 0)) == 0 == prctl(22, *words(2), struct.pack("HP", len(rules), ctypes.addressof(code)))
os.execv(sys.argv[2], sys.argv[2:])
"""
UNSHARE, LANDLOCK = 272, 444


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="the numbers of the system calls are x86-64's")
@pytest.mark.parametrize(("refused", "is_told"), [(f"{UNSHARE}", False), (f"{UNSHARE} {LANDLOCK}", True)])
def test_a_container_gets_the_best_form_that_it_allows(dry, refused, is_told):
    dry.use("redirect")
    del dry.environment["DRYFIT_SANDBOX"]
    dry.write("log", "real")
    done = dry("sh", "-c", "echo junk > log; cat log >&2", before=[sys.executable, "-c", CONTAINER, refused])
    told, started, _ = done.stderr.partition("junk\n")
    assert (bool(started), "neither form of the sandbox" in told, dry.files()) == (True, is_told, {"log": b"real"})


def test_files_in_shared_memory_are_spared_too(sandbox):
    folder = Path(f"/dev/shm/dryfit-test-{os.getpid()}")
    folder.mkdir()
    try:
        (folder / "data").write_text("real")
        assert sandbox("sh", "-c", f"echo junk > {folder}/data && rm -r {folder}").returncode == 0
        assert (folder / "data").read_text() == "real"
    finally:
        shutil.rmtree(folder)
