"""dryfit report and dryfit compare. Each export is read back by something that is not dryfit's."""

import collections
import csv
import gzip
import io
import itertools
import json
import pickle
import re
import subprocess
from html.parser import HTMLParser

import pytest
import torch
from awkward import AWKWARD_NAMES, awkward_model
from conftest import ROOT
from markdown_it import MarkdownIt
from torch import nn
from torch.cuda import _memory_viz

import dryfit

FIXTURES = ROOT / "tests" / "fixtures"
MiB = 2**20


def stack(*widths):
    def make():
        layers = (nn.Linear(*pair, bias=False) for pair in itertools.pairwise(widths))
        return nn.Sequential(*layers), torch.randn(1, widths[0])

    return make


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def resnet():
    return dryfit.estimate("builtin:resnet18", batch=8, gpu="t4")


@pytest.fixture
def saved(resnet):
    resnet.recording.save("a.json.gz")
    return "a.json.gz"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    @property
    def sections(self):
        report = json.loads(next(text for text in self.texts if text.startswith('{"title"')))
        return {section["id"]: section for section in report["sections"]}


@pytest.mark.parametrize(
    "words",
    [
        "estimate builtin:small-cnn",
        "measure builtin:small-cnn --cases all,input,norm --repeats 2",
        "profile builtin:small-cnn",
        "operator diagonal --size 8,16 --samples 3",
    ],
)
def test_report_gives_back_what_the_command_printed(cli, words, tmp_path):
    printed = cli(*words.split(), "--json", "--save", "a.json").json
    assert cli("report", "a.json", "--json").json == printed
    assert cli("report", "a.json", "--html", "a.html", "--markdown", "a.md", "--csv", "a.csv").status == 0
    assert any(section["chart"] for section in Page((tmp_path / "a.html").read_text()).sections.values())
    assert "<table>" in MarkdownIt().enable("table").render((tmp_path / "a.md").read_text())
    assert len({len(row) for row in csv.reader((tmp_path / "a.csv").read_text().splitlines())}) == 1


@pytest.fixture(scope="module")
def plans():
    return dryfit.fit(
        lambda batch: (nn.Sequential(nn.Linear(64, 2**16), nn.ReLU()), torch.randn(batch, 64)),
        batch=2048,
        memory="1GiB",
        gpu="t4",
    )


def rows_of(result):
    return list(csv.DictReader(io.StringIO(result.to_csv())))


def test_plans_keep_their_code_in_every_format(plans):
    every = [*plans.plans, *plans.training_changes]
    assert [int(row["peak_allocated_bytes"]) for row in rows_of(plans)][: len(every) + 1] == [
        run.memory.peak_allocated_bytes for run in (plans.estimate, *(plan.estimate for plan in every))
    ]
    blocks = [token.content for token in MarkdownIt().parse(plans.to_markdown()) if token.type == "code_block"]
    for plan, block in zip(every, blocks, strict=False):
        assert all(line in block and line in str(plans) for line in plan.code.splitlines())
    assert len(blocks) >= len(every) > 0


def test_the_fits_on_every_gpu_are_a_list_with_reports():
    fits = dryfit.fit(lambda batch: (nn.Linear(8, 8), torch.randn(batch, 8)), batch=2, gpu="all")
    assert isinstance(fits, list) and [row["gpu"] for row in rows_of(fits)] == [fit.gpu for fit in fits]
    assert len(Page(fits.to_html()).sections["gpus"]["rows"]) == len(fits.to_dict()["gpus"]) == len(fits)


def test_a_skipped_case_has_no_figure_in_the_csv():
    cases = dryfit.estimate_cases(stack(8, 4), cases="all,norm")
    assert [(row["case"], row["trainable_parameters"]) for row in rows_of(cases)] == [("all", "32"), ("norm", "")]
    assert "norm is skipped" in cases.to_markdown()


def test_a_replay_has_a_row_for_each_setting(resnet, tmp_path):
    resnet.write_report("a.pickle")
    result = dryfit.replay("a.pickle")
    result.write_report("a.md")
    runs = [result.to_dict(), *result.to_dict()["alternatives"]]
    assert [int(row["peak_reserved_bytes"]) for row in rows_of(result)] == [run["peak_reserved_bytes"] for run in runs]
    assert "expandable_segments:True" in (tmp_path / "a.md").read_text()


def test_a_prediction_names_its_torch(resnet, plans):
    operator = dryfit.analyze_operator("diagonal", 8, timing=False)
    for result in (resnet, plans, operator, dryfit.compare(resnet, resnet)):
        assert all(f"torch {torch.__version__.split('+')[0]}" in text for text in (str(result), result.to_markdown()))


def test_the_verdict(resnet, plans):
    with dryfit.virtual_gpu() as gpu:
        torch.zeros(8)
    idle = gpu.estimate()
    assert not idle.fits and "NO VERDICT: nothing was put on the GPU" in str(idle)
    assert Page(idle.to_html()).sections["memory"]["chart"] is None
    results = (resnet, plans.estimate, idle, dryfit.estimate(stack(8, 8), memory="unlimited"))
    assert [result.to_dict()["verdict"] for result in results] == ["fits", "does-not-fit", "none", "none"]


def test_the_first_format_still_opens():
    """It holds two SGD steps of Linear(4, 8), ReLU and Linear(8, 2) on a batch of 3."""
    result = dryfit.load(FIXTURES / "recording-v1.json")
    assert (result.model.parameters, result.flops.forward) == (4 * 8 + 8 + 8 * 2 + 2, 2 * 3 * (4 * 8 + 8 * 2))
    assert (result.memory.at_peak_bytes.parameters, result.memory.at_peak_bytes.workspace) == (4 * 512, 2 * 8519680)


def test_the_charts_hold_the_exact_peak(resnet):
    sections = Page(resnet.to_html()).sections
    at_peak = list(resnet.to_dict()["memory"]["at_peak_bytes"].values())
    timeline = sections["memory"]["chart"]
    assert timeline["points"][timeline["peak"]][5] == at_peak
    assert max(sum(point[5]) for point in timeline["points"]) == resnet.memory.peak_allocated_bytes
    assert [phase[2] for phase in timeline["phases"]] == ["forward", "backward", "optimizer"]
    assert timeline["end"][1] == pytest.approx(resnet.time.step_seconds)
    nodes = sections["tree"]["chart"]["nodes"]
    parents = {node[1] for node in nodes}
    assert nodes[0][5] == at_peak
    assert sum(sum(node[5]) for node in nodes if node[0] not in parents) == sum(at_peak)


def test_a_long_step_is_thinned_without_losing_its_peak():
    with dryfit.virtual_gpu() as gpu:
        small = torch.zeros(8, device="cuda")
        for index in range(20_000):
            small.add_(1)
            if index == 12_345:
                torch.empty(64 * MiB, dtype=torch.uint8, device="cuda")
    timeline = Page(dryfit.summarize(gpu.recording).to_html()).sections["memory"]["chart"]
    assert len(timeline["points"]) < 5000
    assert sum(timeline["points"][timeline["peak"]][5]) == 64 * MiB + 512


def test_the_csv_adds_up_to_the_model(cli, saved):
    rows = list(csv.DictReader(io.StringIO(cli("report", saved, "--csv", "-").out)))
    assert sum(int(row["parameters"]) for row in rows) == 11_689_512
    stem = next(row for row in rows if row["layer"] == "conv1")
    assert int(stem["forward_flops"]) == 2 * 8 * 64 * 112 * 112 * 3 * 7 * 7


def test_the_trace_nests_and_has_every_operation(resnet):
    resnet.write_report("a.trace.json.gz")
    with gzip.open("a.trace.json.gz") as file:
        events = json.load(file)["traceEvents"]
    kernels = [event for event in events if event["ph"] == "X"]
    assert [kernel["name"] for kernel in kernels] == resnet.recording.operation_names()
    assert all(one["ts"] + one["dur"] <= two["ts"] + 1e-6 for one, two in itertools.pairwise(kernels))
    depths = collections.Counter()
    for event in events:
        depths[event.get("tid")] += {"B": 1, "E": -1}.get(event["ph"], 0)
        assert min(depths.values()) >= 0
    assert set(depths.values()) == {0}
    allocated = [event["args"]["bytes"] for event in events if event.get("name") == "allocated"]
    assert max(allocated) == resnet.memory.peak_allocated_bytes


@pytest.mark.parametrize("options", [{}, {"allocator": "expandable_segments:True"}, {"memory": "800MiB"}])
def test_torch_reads_the_snapshot(options, tmp_path):
    result = dryfit.estimate("builtin:resnet18", batch=8, gpu="t4", **options)
    result.write_report("a.pickle")
    snapshot = pickle.loads((tmp_path / "a.pickle").read_bytes())
    assert "total_reserved" in _memory_viz.segsum(snapshot)
    assert "TOTAL MEM" in _memory_viz.trace(snapshot)
    assert "parameters:0:conv1.weight" in _memory_viz.memory(snapshot, format_flamegraph=lambda lines: lines)
    signs = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}
    changes = [signs.get(entry["action"], 0) * entry["size"] for entry in snapshot["device_traces"][0]]
    assert max(itertools.accumulate(changes)) == result.memory.peak_reserved_bytes
    assert sum(changes) == sum(segment["total_size"] for segment in snapshot["segments"])
    if "memory" not in options:
        assert dryfit.replay("a.pickle").peak_allocated_bytes == result.memory.peak_allocated_bytes


def test_names_stay_text():
    result = dryfit.estimate(awkward_model)
    shown = [name.replace("\x1b", r"\x1b").replace("\n", r"\x0a") for name in AWKWARD_NAMES]
    assert "\x1b" not in result.to_text(layers=True)
    cells = [row["layer"] for row in csv.DictReader(io.StringIO(result.to_csv()))]
    assert not any(cell.startswith(tuple("=+-@")) for cell in cells)
    assert set(shown) <= {cell.removeprefix("'") for cell in cells}
    markdown = Page(MarkdownIt().enable("table").render(result.to_markdown()))
    assert set(shown) <= set(markdown.texts)
    assert not {tag for tag, _ in markdown.tags} & {"img", "script", "a", "em", "b"}
    page = Page(result.to_html())
    assert [tag for tag, _ in page.tags if tag in ("script", "img", "b")] == ["script"] * 3
    assert set(AWKWARD_NAMES) <= {row[0] for row in page.sections["layers"]["rows"]}


def test_a_notebook_gets_the_page_in_a_frame(resnet):
    [(tag, attributes)] = Page(resnet._repr_html_()).tags
    assert (tag, attributes["srcdoc"]) == ("iframe", resnet.to_html())


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("report missing.json", 1, "missing.json: No such file"),
        ("report a.json.gz --csv new.csv --html old.html", 1, "old.html: it exists"),
        ("report a.json.gz --html ./a.json.gz --force", 2, "named twice"),
        ("report a.json.gz --html new.x --csv new.x", 2, "named twice"),
        ("report a.json.gz --json --csv -", 2, "Only one format"),
        ("report a.json.gz --html --force", 2, "--html"),
        ("report cut.json.gz", 1, "cut.json.gz: its compressed data is cut short"),
        ("report old.html", 1, "not JSON"),
        ("report study.json --csv new.csv --perfetto new.json", 2, "Only a Recording"),
        ("compare a.json.gz study.json", 1, "study.json: it holds a result of 'dryfit measure'"),
        ("compare a.json.gz a.json.gz --max-growth 5", 2, "such as 5%"),
        ("compare a.json.gz a.json.gz --max-growth nan%", 2, "such as 5%"),
    ],
)
def test_a_refusal_is_one_line_and_changes_nothing(cli, saved, tmp_path, words, status, message):
    (tmp_path / "old.html").write_text("<p>mine")
    (tmp_path / "cut.json.gz").write_bytes((tmp_path / saved).read_bytes()[:-20])
    (tmp_path / "study.json").write_bytes((FIXTURES / "measure-v1.json").read_bytes())
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    outcome = cli(*words.split())
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (status, "", 1)
    assert message in outcome.err
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_missing_library_is_named(cli, saved, monkeypatch):
    monkeypatch.setenv("DRYFIT_PLOTLY_JS", "plotly.min.js")
    assert "plotly.min.js: No such file" in cli("report", saved, "--html", "a.html").err
    assert cli("report", saved, "--markdown", "a.md").status == 0


@pytest.fixture(scope="module")
def widened():
    """The last weight grows from 4 MiB to 8 MiB, and so does its gradient."""
    return [dryfit.estimate(stack(1024, 1024, 1024, last), optimizer="none") for last in (1024, 2048)]


def test_compare_names_the_module_that_grew(widened):
    result = dryfit.compare(*widened)
    assert (result.modules[0].name, result.modules[0].change_bytes) == ("2", pytest.approx(8 * MiB, rel=0.01))
    changes = {change.name: change.change_bytes for change in result.categories}
    assert (changes["parameters"], changes["gradients"]) == (4 * MiB, 4 * MiB)
    for changes in (result.categories, result.modules, result.tensors):
        assert sum(change.change_bytes for change in changes) == result.growth_bytes
    assert dryfit.compare(widened[0], widened[0], "0%").modules == []


def test_the_gate_closes_at_the_byte(cli, widened):
    for result, name in zip(widened, ("a.json", "b.json"), strict=True):
        result.recording.save(name)
    before, after = (result.memory.peak_allocated_bytes for result in widened)
    percent = 100 * (after - before) / before
    limits = {f"{after - before} B": 0, f"{after - before - 1}B": 1, f"{percent + 0.01} %": 0, f"{percent - 0.01}%": 1}
    assert {limit: cli("compare", "a.json", "b.json", "--max-growth", limit).status for limit in limits} == limits
    assert cli("compare", "a.json", "b.json").status == 0
    assert cli("compare", "b.json", "a.json", "--max-growth", "0%").status == 0
    failed = cli("compare", "a.json", "b.json", "--max-growth", "5%", "--json", "--markdown", "a.md")
    assert (failed.status, json.loads(failed.out)["passed"]) == (1, False)


def test_a_run_that_stopped_early_never_passes(widened):
    with dryfit.virtual_gpu(memory="2GiB") as gpu, pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**31, device="cuda")
    result = dryfit.compare(widened[0], gpu.recording, "5%")
    assert result.growth_bytes < 0 and not result.passed
    assert "NO VERDICT" in str(result)


def test_the_assertion(widened):
    small, large = widened
    assert dryfit.assert_fits(stack(8, 8), gpu="t4", max_peak="1GiB").fits
    assert dryfit.assert_fits(large, baseline=small, max_growth="9MiB") is large
    for message, model, options in [
        ("DOES NOT FIT by", stack(2**16, 2**16), {"gpu": "t4"}),
        ("over the limit of 1.00 MiB", small, {"max_peak": "1MiB"}),
        ("FAILED: the peak grew by 8.0", large, {"baseline": small, "max_growth": "5%"}),
    ]:
        with pytest.raises(AssertionError, match=re.escape(message)):
            dryfit.assert_fits(model, **options)
    with pytest.raises(dryfit.UsageError, match="needs a baseline"):
        dryfit.assert_fits(small, max_growth="5%")


def test_a_changed_memory_limit_is_a_changed_setting():
    before, after = (dryfit.estimate(stack(8, 8), memory=memory) for memory in ("8GiB", "4GiB"))
    comparison = dryfit.compare(before, after, max_growth="0MiB")
    assert [(each.name, each.before, each.after) for each in comparison.settings] == [
        ("memory", "8,192 MiB", "4,096 MiB")
    ]
    assert comparison.passed


def test_a_saved_profile_keeps_its_grouping_and_reads_from_a_pipe(cli):
    printed = cli("profile", "builtin:small-cnn", "--group-by", "module", "--json", "--save", "p.json").json
    with subprocess.Popen(["cat", "p.json"], stdout=subprocess.PIPE) as pipe:
        assert cli("report", f"/dev/fd/{pipe.stdout.fileno()}", "--json").json == printed


def test_a_resumed_study_still_says_so_once_saved(cli):
    words = ("measure", "builtin:small-cnn", "--repeats", 1, "--results-dir", "results")
    assert cli(*words).status == cli(*words, "--save", "s.json").status == 0
    assert "rows were resumed" in cli("report", "s.json").out


def test_an_operator_reports_attributes_are_its_keys():
    report = dryfit.load(FIXTURES / "operator-v1.json")
    keys = report.to_dict()
    assert report.memory_bytes.peak == keys["memory_bytes"]["peak"]
    assert report.gradient.memory_bytes.temp == keys["gradient"]["memory_bytes"]["temp"]
