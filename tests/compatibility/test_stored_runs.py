"""Each format's folder has a run that was stopped at step 7 of 12, and the results that it went on to.

The version that introduced the format wrote the folder, and it is never made anew.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import orchestrator
from tests.recipes.toys import samples_used
from tests.workspace import Run


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format-*")), ids=lambda folder: folder.name)
def stored(request):
    return request.param


@pytest.fixture
def expected(stored):
    return list(map(json.loads, (stored / "metrics.jsonl").read_text().splitlines()))


@pytest.fixture
def run(stored, tmp_path):
    return Run(None, shutil.copytree(stored / "run", tmp_path / "run"))


def test_all_of_it_opens(run, expected, tmp_path):
    assert (run.status.state, run.status.step, run.metrics) == ("stopped", 7, expected[:7])
    found = orchestrator.checkpoints(run.path, verify=True)
    assert [(each.step, each.best, each.damage) for each in found] == [
        (4, False, None),
        (6, True, None),
        (7, False, None),
    ]
    assert "Saved step 7." in run.logs
    assert "ProfilerStep#7" in Path(orchestrator.trace(run.path, tmp_path / "trace.json")).read_text()
    assert "0.weight" in Path(orchestrator.report(run.path, tmp_path / "report.html")).read_text()


def test_it_goes_on_as_it_did(run, stored, expected):
    rows = run.resume(in_process=True).metrics

    assert [(samples_used(row), row["lr"]) for row in rows] == [
        (samples_used(row), row["lr"]) for row in expected
    ]
    assert rows == [pytest.approx(row, rel=1e-4) for row in expected]
    torch.testing.assert_close(run.weights(), load_file(stored / "model.safetensors"))


def test_a_newer_format_is_refused_by_name(run):
    claim = run.path / "owners/000001/claim.json"
    claim.write_text(json.dumps(json.loads(claim.read_text()) | {"format": 4, "more": 1}))

    with pytest.raises(orchestrator.InputError, match="is in run format 4, and this version reads up to 3"):
        orchestrator.resume(run.path)


def test_format_3_keeps_its_fingerprints_and_its_guard(tmp_path):
    run = Run(None, shutil.copytree(Path(__file__).with_name("format-3") / "run", tmp_path / "run"))

    assert len({row.fingerprint for row in run.folder.steps()} - {None}) == 7
    assert {skip.sample for skip in run.folder.skips()} == {"17"}
    # Only the stored norms can show a spike so soon after a resume.
    run.resume(overrides=["guard.spike=1.0001", "schedule.initial_lr=100"], in_process=True)
    assert 9 in [skip.step for skip in run.folder.skips() if skip.reason == "spike"]
