"""The names that the manual shows exist, and the files that earlier releases saved still open whole."""

import gzip
import json
import re

import pytest
from conftest import ROOT

import dryfit

TESTS = ROOT / "tests"
MANUAL = "\n".join(page.read_text() for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))])
FIGURES = json.loads((TESTS / "released/0.1.0/figures.json").read_text())  # What that release printed for its files.


def test_the_manuals_names_exist():
    in_python = set(re.findall(r"(?<![\w/.])dryfit\.(?!h\b|so\b)([A-Za-z]\w*)", MANUAL))
    assert len(in_python) > 10 and not {name for name in in_python if not hasattr(dryfit, name)}
    headers = " ".join(header.read_text() for header in (ROOT / "include/dryfit").glob("*.h"))
    in_cpp = set(re.findall(r"(?<!_link_libraries\()\bdryfit::(\w+)", MANUAL))
    assert in_cpp and in_cpp <= set(re.findall(r"\w+", headers))


@pytest.mark.parametrize("command", ["estimate", "run", "fit", "profile", "operator", "measure", "report", "compare"])
def test_the_manuals_flags_exist(cli, command):
    # A script's or a launcher's own flags come after its name. Only run takes one without "--" before it.
    words = r"(?:--[\w-]+ ?(?:\w[^ `\n]* )?)*" if command == "run" else r"[^`\n]*"
    ours = [re.split(r"\.py |(?:^| )-- ", line)[0] for line in re.findall(rf"(?:`|dryfit ){command} ({words})", MANUAL)]
    shown = set(re.findall(r"--[a-z][\w-]*", " ".join(ours)))
    assert shown and shown <= set(re.findall(r"--[\w-]+", cli(command, "--help").out))


def leaves(value, path=""):
    """Each number, text, switch and null in a JSON value, by its path."""
    if isinstance(value, dict):
        return {at: leaf for key, inner in value.items() for at, leaf in leaves(inner, f"{path}.{key}").items()}
    if isinstance(value, list) and value:
        return {at: leaf for key, inner in enumerate(value) for at, leaf in leaves(inner, f"{path}[{key}]").items()}
    return {path: value}


def keys(value):
    """The path of every key, with all the elements of a list taken together."""
    paths = {re.sub(r"\[\d+\]", "", path) for path in leaves(value)}
    return {path[: dot.start()] for path in paths for dot in re.finditer(r"(?<=.)\.|$", path)}


def lost(released, now):
    now = leaves(now)
    return {
        path: (value, now.get(path))
        for path, value in leaves(released).items()
        if value != [] and now.get(path, "absent") != (pytest.approx(value) if isinstance(value, float) else value)
    }


def assert_gives_the_same(released, now):
    """A Recording holds no times. They are predicted as it opens, by a model that a release may correct."""
    assert not [path for path in lost(released, now) if not re.match(r"\.time\.|\.model\.layers.*\.seconds", path)]
    assert keys(released) <= keys(now)
    if "time" in released:
        assert 0.5 < now["time"]["step_seconds"] / released["time"]["step_seconds"] < 2.5


@pytest.mark.parametrize("words", FIGURES)
def test_a_saved_file_gives_what_it_gave(cli, monkeypatch, tmp_path, words):
    monkeypatch.chdir(TESTS)
    now = cli(*words.split(), "--json").json
    assert_gives_the_same(FIGURES[words], now)
    if words.startswith("report"):  # Nor is anything lost on the way into today's format.
        dryfit.Recording.load(words.split()[1]).save(tmp_path / "again.json")
        assert cli("report", tmp_path / "again.json", "--json").json == now


@pytest.mark.parametrize(
    "name",
    [
        "fixtures/measure-v1.json",
        "fixtures/operator-v1.json",
        "released/0.1.0/profile.json.gz",
        "released/0.1.0/command-profile.json.gz",
    ],
)
def test_a_saved_result_opens_whole(name):
    file = TESTS / name
    saved = json.loads(gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes())
    del saved["version"]
    assert not lost(saved, dryfit.load(file).to_dict())


def test_a_run_that_delivered_files_still_lists_them(cli):
    saved = TESTS / "released/0.1.0/command-recording.json.gz"
    assert cli("report", saved, "--json").json["files"]["delivered"] == ["/tmp/job/tokens.txt"]
    assert "1 new delivered" in cli("report", saved).out
