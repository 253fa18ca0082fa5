"""The manual's dryfit commands, Python and examples run, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys

import pytest
import torch
import torchvision
from conftest import ROOT

import dryfit

PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])


def commands(page):
    return re.findall(r"^\$ \./dryfit (.*)$", page.read_text().replace("\\\n", " "), re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_the_commands_run(page, cli, tmp_path, monkeypatch):
    for folder in ("examples", "tests"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    monkeypatch.chdir(tmp_path)
    if "replay snapshot.pickle" in page.read_text():
        dryfit.estimate("builtin:resnet18", batch=8).write_report("snapshot.pickle")
    for command in commands(page):
        words = shlex.split(command, comments=True)
        if words[0] == "run" or "--" in words:  # A script takes over its process.
            done = subprocess.run([sys.executable, "-m", "dryfit", *words], capture_output=True, text=True)
            status, errors = done.returncode, done.stderr
        else:
            outcome = cli(*words)
            status, errors = outcome.status, outcome.err
        assert status == 0 or "DOES NOT FIT" in errors, f"{command}\n{errors}"


def python_blocks(page):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [block for block in blocks if "_dump_snapshot" not in block]  # test_allocator_oracle.py runs those calls.


@pytest.mark.parametrize("page", [page for page in PAGES if python_blocks(page)], ids=lambda page: page.name)
def test_the_python_runs(page):
    taken_for_granted = {
        **{module.__name__: module for module in (dryfit, torch, torchvision)},
        "model": torchvision.models.resnet18(),
        "criterion": torch.nn.CrossEntropyLoss(),
        "x": torch.randn(2, 3, 32, 32),
        "y": torch.tensor([0, 1]),
        "estimate": dryfit.estimate("builtin:small-cnn"),
    }
    for block in python_blocks(page):
        names = dict(taken_for_granted)
        exec(block, names)
        for name in [name for name in names if name.startswith("test_")]:
            names[name]()


@pytest.mark.parametrize(
    ("name", "printed"), [("profile_loop.py", "Sequential.2"), ("solve_heat.py", "a billion points")]
)
def test_the_python_examples_run(name, printed):
    assert printed in subprocess.check_output([sys.executable, ROOT / "examples" / name], text=True)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """GitHub makes one of each heading."""
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    assert not [(to, anchor) for to, anchor in links(page) if not to.exists() or (anchor and anchor not in anchors(to))]


def test_the_readme_leads_to_every_page():
    assert {page.resolve() for page in (ROOT / "docs").rglob("*.md")} <= {to for to, _ in links(ROOT / "README.md")}
