"""Which folder may use which, as docs/architecture.md says. Everything is read from the #include and import lines."""

import graphlib
import re

import pytest
from conftest import ROOT

# The folders of src/ whose headers each may include, besides its own.
MAY_USE = {"base": set(), "driver": set(), "compat": {"base"}, "core": {"base"}, "steps": {"base", "core"}}
MAY_USE["report"] = {"base", "core"}
MAY_USE["sandbox"] = {"base", "core", "driver"}
MAY_USE["command"] = {"base", "core", "sandbox", "steps", "driver"}
MAY_USE["search"] = {"base", "core", "command"}
MAY_USE["device"] = {"base", "core", "compat", "steps", "driver"}
MAY_USE["workload"] = MAY_USE["device"] | {"device", "search"}
MAY_USE["measure"] = MAY_USE["workload"] | {"workload", "report", "command"}
MAY_USE["operators"] = MAY_USE["measure"] | {"measure"}
MAY_USE["cli"] = set(MAY_USE) - {"compat", "device"}
WITHOUT_TORCH = ["base", "core", "report", "sandbox", "command", "steps", "search", "cli", "driver"]

# The folder that each public header belongs to. The rest are plain data, which is the core's.
HEADERS = {
    "base": "error units",
    "report": "report",
    "command": "run time_command",
    "device": "virtual_gpu rule kernel scope frontend",
    "workload": "workload module_workload registry checkpoint lean separate estimate",
    "measure": "measurement timeable",
    "operators": "linear_operator operator_analysis pytree",
    "cli": "cli",
}
OWNER = {f"dryfit/{name}.h": folder for folder, names in HEADERS.items() for name in names.split()}
FOLDERS = sorted(folder.name for folder in (ROOT / "src").iterdir() if folder.is_dir())


def includes(folder):
    """Each source file under the folder, with each header that it names."""
    files = [file for file in sorted((ROOT / folder).rglob("*")) if file.suffix in (".h", ".cpp")]
    pattern = re.compile(r'^#include [<"](.*?)[>"]', re.MULTILINE)
    return [(str(file.relative_to(ROOT)), header) for file in files for header in pattern.findall(file.read_text())]


def owner_of(header):
    """None for another project's header."""
    if (ROOT / "include" / header).is_file():
        return OWNER.get(header, "core")
    return header.partition("/")[0] if (ROOT / "src" / header).is_file() else None


def test_the_folders_form_no_cycle():
    assert set(FOLDERS) <= set(graphlib.TopologicalSorter(MAY_USE).static_order())


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_uses_only_those_below_it(folder):
    allowed = {None, folder, *MAY_USE[folder]}
    assert [use for use in includes(f"src/{folder}") if owner_of(use[1]) not in allowed or ".." in use[1]] == []


def test_public_headers_stand_alone():
    assert [use for use in includes("include") if (ROOT / "src" / use[1]).is_file()] == []


@pytest.mark.parametrize("folder", WITHOUT_TORCH)
def test_the_core_needs_no_torch(folder):
    assert [use for use in includes(f"src/{folder}") if re.match(r"(ATen|c10|torch)/|dryfit/version", use[1])] == []
