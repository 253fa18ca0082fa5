"""A second dry run prepares nothing again, and sees nothing that a real run would not."""

import subprocess
import sys
import textwrap

import pytest
from dry_runs import ORDINARY_USER, dry, sandbox  # noqa: F401
from servers import serve  # noqa: F401

START = "import json, os, pathlib, shutil, sys, urllib.request\nfrom pathlib import Path\n"
TRAIN = """
import torch
model = torch.nn.Linear(8, 8).cuda()
optimizer = torch.optim.SGD(model.parameters())
def train():
    model(torch.ones(8, device="cuda")).sum().backward(); optimizer.step()
"""
PREPARE = """
if not os.path.exists("data/raw.txt"):
    os.makedirs("data/empty")
    urllib.request.urlretrieve(sys.argv[1], "data/raw.txt")
if not Path("train.bin").exists():
    print("tokenising")
    Path("train.bin").write_text(Path("data/raw.txt").read_text() + Path("vocabulary").read_text())
    Path("val.bin").write_text("val")
os.mkdir("out"), Path("out/config.json").write_text("{}")
with open("log", "a") as log:
    log.write("line")
    logged = log.tell()
Path("results.csv").write_text("junk")
print(*(Path(name).read_text() for name in ("train.bin", "val.bin")), logged, sorted(os.listdir("data")))
"""
PREPARED = "contents! val 4 ['empty', 'raw.txt']\n"


def twice(dry, program, *words):
    dry.write("job.py", START + textwrap.dedent(program))
    return [dry(*words, "job.py").stdout for _ in range(2)]


@pytest.fixture
def prepare(sandbox, serve, tmp_path):
    server = serve()
    sandbox.write("vocabulary", "!"), sandbox.write("results.csv", "real"), sandbox.write("job.py", START + PREPARE)

    def run():
        return sandbox("job.py", server.url, before=ORDINARY_USER).stdout, len(server.requests)

    return run


def test_it_downloads_and_tokenises_nothing_again_until_an_input_changes(sandbox, prepare):
    earlier = sandbox.files()
    assert [prepare() for _ in range(3)] == [("tokenising\n" + PREPARED, 1), (PREPARED, 1), (PREPARED, 1)]
    assert sandbox.files() == earlier
    sandbox.write("report.html", "")
    assert prepare() == (PREPARED, 1)
    sandbox.write("vocabulary", "?")
    assert prepare()[0] == "tokenising\n" + PREPARED.replace("!", "?")


def test_the_users_own_file_wins(sandbox, prepare):
    prepare()
    sandbox.write("train.bin", "mine"), sandbox.write("val.bin", "too")
    assert prepare()[0].startswith("mine too")


def test_it_is_bounded_and_can_be_cleared(sandbox, prepare, tmp_path):
    sandbox.environment["XDG_CACHE_HOME"] = str(tmp_path / "own")
    prepare()
    words = [sys.executable, "-m", "dryfit", "cache", "--clear"]
    assert "holds 0 B" in subprocess.check_output(words, env=sandbox.environment, text=True)
    assert [prepare()[1] for _ in range(2)] == [2, 2]
    sandbox.environment["DRYFIT_CACHE_SIZE"] = "4KiB"
    assert [prepare()[1] for _ in range(2)] == [3, 4]
    sandbox.environment["DRYFIT_CACHE_SIZE"] = "big"
    assert "DRYFIT_CACHE_SIZE is no size" in sandbox("true").stderr


def test_a_shell_script_and_a_changed_module_are_followed(sandbox):
    sandbox.write(
        "job.sh", "[ -f rows ] || { echo making; python -c 'import sizes; print(sizes.N)' > rows; }; cat rows"
    )
    sandbox.write("sizes.py", "N = 1")
    assert [sandbox("job.sh").stdout for _ in range(2)] == ["making\n1\n", "1\n"]
    sandbox.write("sizes.py", "N = 22")
    assert sandbox("job.sh").stdout == "making\n22\n"


@pytest.mark.parametrize("asks", ["Path('data/rows').read_text()", "os.path.getsize('data/rows')", "input()"])
def test_an_input_is_followed_however_it_is_reached(dry, asks):
    dry.write("job.py", f"{START}os.path.exists('made') or Path('made').write_text(str({asks}))\nprint(*open('made'))")
    seen = []
    for version in ("1", "22"):
        dry.write(f"{version}/rows", version)
        subprocess.run(["ln", "-sfn", version, dry.folder / "data"], check=True)
        seen.append(dry("job.py", before=["sh", "-c", 'exec "$@" < data/rows', "sh"] * (asks == "input()")).stdout)
    assert seen == ["1\n", "2\n" if "getsize" in asks else "22\n"]


CUT_SHORT = "open('made', 'w').close(); 1 / 0"
NOT_WHOLE = {
    "a marker after a change": "Path('old').write_text(Path('old').read_text().upper()); open('made', 'w').close()",
    "a marker before a change": "open('made', 'w').close(); Path('old').write_text(Path('old').read_text().upper())",
    "a marker after a blind change": "Path('old').write_text('new'); open('made', 'w').close()",
    "a marker after a move": "os.rename('old', 'moved'); open('made', 'w').close()",
    "a marker before appended rows": "open('made', 'w').close(); open('rows', 'a').close(); open('rows').read()",
    "a marker before a database": "open('made', 'w').close(); import sqlite3; sqlite3.connect('db').execute('vacuum')",
    "a marker for memory": "(p := Path('/dev/shm/rows')).write_text('1'); p.read_text(); open('made', 'w').close()",
    "a folder of outputs": "os.mkdir('made'); Path('made/args.json').write_text('{}')",
    "cut short in a child": "import subprocess; subprocess.run([sys.executable, '-c', CUT_SHORT])",
    "cut short by an error": "Path('made').write_text('half'); 1 / 0",
    "never closed": "file = open('made', 'w'); file.write('half'); file.flush(); exec(TRAIN); train()",
    "written on later": "os.mkdir('made'); open('made/a', 'w').close(); exec(TRAIN); train(); open('made/b', 'w')",
    "a stage on the GPU": "exec(TRAIN); train(); open('made', 'w').close()",
    "a made-up value": "import torch; Path('made').write_text(str(torch.randn(2000, device='cuda').sum().item()))",
}


@pytest.mark.parametrize("work", NOT_WHOLE)
def test_what_is_not_surely_whole_is_made_again(dry, work):
    dry.write("old", "real")
    program = f"TRAIN, CUT_SHORT = {TRAIN!r}, {CUT_SHORT!r}\n"
    program += f"if not os.path.exists('made'):\n    print('making'); {NOT_WHOLE[work]}"
    assert twice(dry, program) == ["making\n"] * 2


def test_what_is_gathered_from_ranks_that_never_ran_is_made_again(dry):
    program = "if not os.path.exists('merged'): print('making'); Path('merged').write_text(os.environ['RANK'])"
    assert twice(dry, program, "--world-size", "2") == ["making\n"] * 2


def test_what_depends_on_the_card_serves_only_that_card(dry):
    program = """
    import torch
    if not os.path.exists("card"):
        print("asking"); Path("card").write_text(torch.cuda.get_device_name())
    print(Path("card").read_text())
    torch.ones(8, device="cuda")
    """
    assert twice(dry, program, "--gpu", "t4") == ["asking\nTesla T4\n", "Tesla T4\n"]
    assert "A100" in dry("--gpu", "a100-80gb", "job.py").stdout


@pytest.mark.parametrize(
    "program",
    [
        "runs = int(Path('n').read_text()) if os.path.exists('n') else 0\nPath('n').write_text('1'); print(runs)",
        "assert not os.path.exists('config')\nPath('config').write_text('1'); print(0)",
        f"if os.path.exists('args'): sys.exit()\nPath('args').write_text('1'){TRAIN}train(); print(0)",
    ],
    ids=["counts its runs", "refuses to overwrite", "skips a finished run"],
)
def test_a_script_that_the_cache_misleads_runs_again_without_it(dry, program):
    dry.write("job.py", START + program)
    runs = [dry("job.py") for _ in range(3)]
    assert [(done.returncode, done.stdout.split()[-1]) for done in runs] == [(0, "0")] * 3
    assert ["Running it again" in done.stderr for done in runs] == [False, True, False]


def test_a_librarys_download_serves_any_command_but_no_half_does(sandbox, serve, tmp_path):
    server, sandbox.environment["TORCH_HOME"] = serve(), str(tmp_path / "torch")
    program = """
    import os, sys, torch
    os.makedirs(folder := torch.hub.get_dir() + "/checkpoints", exist_ok=True)
    print(os.listdir(folder))
    if not os.path.exists(folder + "/a.pth"):
        torch.hub.download_url_to_file(sys.argv[1], folder + "/a.pth", progress=False)
    open(folder + "/b.pth.partial", "w").close()
    """
    sandbox.write("job.py", program)
    assert [sandbox("job.py", server.url, number).stdout for number in range(2)] == ["[]\n", "['a.pth']\n"]
    assert len(server.requests) == 1 and not (tmp_path / "torch").exists()


@pytest.mark.parametrize(("call", "second"), [("barrier()", ""), ("all_gather_object([None] * 2, 1)", "making\n")])
def test_a_librarys_data_set_is_kept_unless_it_follows_a_gather_from_absent_ranks(dry, call, second):
    program = f"""
    import torch.distributed as dist
    dist.init_process_group(); dist.{call}
    if not (rows := Path(os.environ["HF_HOME"], "datasets/own/rows.arrow")).exists():
        print("making"); rows.parent.mkdir(parents=True); rows.write_text("rows")
    """
    assert twice(dry, program, "--world-size", "2") == ["making\n", second]
