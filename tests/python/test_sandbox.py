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
from dry_runs import LANDLOCK, ORDINARY_USER, UNPRIVILEGED, UNSHARE, container_without, dry, sandbox  # noqa: F401

SEQUENCES = 40
OPERATIONS = file_operations.__file__


def make_trees(root, seeds=range(SEQUENCES)):
    for seed in seeds:
        file_operations.make_earlier_files(root / str(seed))
    return file_operations.snapshot(root)


@pytest.fixture(scope="module")
def really_seen(tmp_path_factory):
    """The same operations without dryfit."""
    make_trees(root := tmp_path_factory.mktemp("real"))
    return json.loads(subprocess.check_output([sys.executable, OPERATIONS, root]))


@pytest.mark.parametrize("user", [[], ORDINARY_USER], ids=["as-is", "ordinary"])
def test_random_operations_change_nothing_and_see_what_a_real_run_would(sandbox, really_seen, user):
    earlier = make_trees(sandbox.folder)
    for _ in range(2):
        done = sandbox(OPERATIONS, sandbox.folder, before=user)
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout) == really_seen
        assert file_operations.snapshot(sandbox.folder) == earlier


def test_no_single_sequence_misleads_a_second_run(sandbox, really_seen):
    """Among many, one that changes an old file keeps all the others' files out of the cache."""
    for seed in range(8):
        earlier = make_trees(root := sandbox.folder / f"alone-{seed}", [seed])
        for _ in range(2):
            assert json.loads(sandbox(OPERATIONS, root).stdout) == {str(seed): really_seen[str(seed)]}
        assert file_operations.snapshot(root) == earlier


@pytest.mark.parametrize("user", [[], ORDINARY_USER], ids=["as-is", "ordinary"])
@pytest.mark.parametrize("seconds", [0.5, None], ids=["midway", "at-the-end"])
def test_random_operations_change_nothing_if_dryfit_is_killed(sandbox, seconds, user):
    earlier = make_trees(sandbox.folder)
    process = sandbox.start(OPERATIONS, sandbox.folder, "wait", before=user)
    time.sleep(seconds) if seconds else process.stdout.readline()
    process.kill()
    process.communicate(timeout=60)  # This waits for every process that holds the pipe.
    assert file_operations.snapshot(sandbox.folder) == earlier


def on_a_small_disk(dry, size):
    (small := dry.folder.parent / "small").mkdir()
    dry.environment["XDG_CACHE_HOME"] = str(small)
    return ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs -o size={size} small {small} && exec "$@"', "sh"]


def test_random_operations_change_nothing_on_a_full_scratch_disk(sandbox):
    earlier = make_trees(sandbox.folder)
    line = f"head -c 9M /dev/zero > /tmp/filler; truncate -s -64K /tmp/filler; python {OPERATIONS} {sandbox.folder}"
    done = sandbox("sh", "-c", line, before=on_a_small_disk(sandbox, "8m"))
    assert "No space left" in done.stderr and "NO VERDICT" in done.stderr
    assert file_operations.snapshot(sandbox.folder) == earlier


def test_a_full_scratch_disk_costs_no_verdict(dry):
    program = """
    import os, torch
    model = torch.nn.Linear(8, 8).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    os.system("head -c 300M /dev/zero > filler")
    while True:
        model(torch.randn(4000, 8, device="cuda")).sum().backward(); optimizer.step(); model.weight.sum().item()
    """
    dry.write("train.py", program)
    report = dry.report("train.py", before=on_a_small_disk(dry, "256m"))
    assert "No space left" in report["output"] and report["verdict"] == "fits"


def test_the_report_sorts_the_files_and_old_scratch_folders_go(sandbox, tmp_path):
    sandbox.environment["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    for name in ("results.csv", "old/epoch_1.tar", "same"):
        sandbox.write(name, "real")
    sandbox.write("job.sh", "echo 1 > results.csv; rm -r old; mkdir out; echo 2 > out/new; mkdir empty")
    for _ in range(5):
        files = sandbox.report("job.sh")["files"]
    assert [sandbox.names(files[kind]) for kind in ("delivered", "held_back")] == [set(), {"out/new"}]
    assert sandbox.names(files["spared"]) == {"results.csv", "old/epoch_1.tar"}
    kept = Path(files["scratch_folder"] + str(sandbox.folder))
    assert [(kept / name).read_text() for name in ("results.csv", "out/new")] == ["1\n", "2\n"]
    assert len(list((tmp_path / "cache/dryfit/runs").iterdir())) == 4
    assert sorted(os.listdir(sandbox.folder)) == ["job.sh", "old", "results.csv", "same"]


def test_the_c_librarys_other_calls_see_the_runs_files(sandbox):
    program = """
    import ctypes, os, stat
    os.mkdir("bin"); os.mknod("bin/node", stat.S_IFREG | 0o600)
    with open("bin/tool", "w") as file:
        file.write("#!/bin/sh\\necho made")
    os.chmod("bin/tool", 0o755)
    os.environ["PATH"] += ":" + os.path.abspath("bin")
    opens = [(os.POSIX_SPAWN_OPEN, 1, "log", os.O_WRONLY | os.O_CREAT, 0o600)]
    os.waitpid(os.posix_spawnp("env", ["env", "tool"], os.environ, file_actions=opens), 0)
    found = (ctypes.c_size_t * 16)()
    ctypes.CDLL(None).glob(b"bin/*", 0, None, found)
    print(open("log").read().strip(), found[0])
    """
    sandbox.write("calls.py", program)
    assert sandbox("calls.py").stdout == "made 2\n" and os.listdir(sandbox.folder) == ["calls.py"]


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
    new = {"tokens.safetensors", "data.pt", "on_host.npy", "linked.pt", "copy.pt", "model.safetensors", "small.bz2"}
    assert sandbox.names(files["held_back"]) == new
    assert sandbox.names(files["spared"]) == set(real)
    assert {name: sandbox.files()[name] for name in real} == dict.fromkeys(real, b"real")


@pytest.mark.parametrize(("refused", "is_told"), [([UNSHARE], False), ([UNSHARE, LANDLOCK], True)])
def test_a_container_gets_the_best_form_that_it_allows(dry, refused, is_told):
    dry.use("redirect")
    del dry.environment["DRYFIT_SANDBOX"]
    dry.write("log", "real")
    done = dry("sh", "-c", "echo junk > log; cat log >&2", before=container_without(*refused))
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


def test_nccls_shared_memory_lies_in_memory(sandbox):
    line = "file=$(mktemp /dev/shm/nccl-XXXXXX); stat -f -c %b $file $DRYFIT_RUN_FOLDER; rm $file"
    its_disk, scratch_disk = sandbox("sh", "-c", line).stdout.split()  # Each is known by its size.
    assert its_disk != scratch_disk
