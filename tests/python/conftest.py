import dataclasses
import json
import os
from pathlib import Path

import hypothesis
import pytest

from dryfit import _C

ROOT = Path(__file__).parents[2]

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
hypothesis.settings.load_profile("seeded")


@dataclasses.dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capfd):
    """Runs the command in this process, which saves importing torch again."""

    def run(*words):
        capfd.readouterr()
        status = _C.main([os.fsencode(str(word)) for word in words])
        return Outcome(status, *capfd.readouterr())

    return run


@pytest.fixture
def kept_workspaces(monkeypatch):
    """cuBLAS's workspaces stay allocated, as they do by themselves before torch 2.15."""
    monkeypatch.setenv("TORCH_CUBLAS_WORKSPACE_CACHE", "1")


@pytest.fixture
def reference():
    folder = Path(os.environ.get("DRYFIT_REFERENCE", ROOT.parent / "shared" / "reference"))
    if not folder.is_dir():
        pytest.skip("the published reference data is absent; set DRYFIT_REFERENCE to its folder")
    return folder
