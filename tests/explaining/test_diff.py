"""`diff` finds the step at which two runs part, and what differed when they took it."""

import json
import shutil
import subprocess
import sys

import orchestrator
from orchestrator.control.drill import first_difference
from orchestrator.runs.comparison import find_parting
from orchestrator.runs.rows import StepRow
from tests.explaining.common import IN_ORDER, edit_sample
from tests.features.plain import stop, variant
from tests.workspace import ROOT, Run


def rows(*losses, fingerprints=""):
    """A loss of None stands for a row that is missing."""
    return [
        StepRow({"step": step, "loss": loss}, fingerprint=fingerprints[step - 1 : step] or None)
        for step, loss in enumerate(losses, start=1)
        if loss
    ]


def test_a_shorter_run_that_agrees_is_the_same(workspace, unbroken):
    run = workspace.job(checkpoint={"every": 5}).run(stop(7), in_process=True)

    result = orchestrator.diff(run.path, unbroken.path)

    assert (result.same, result.first_step, result.last_compared_step) == (True, None, 7)
    assert list(result.settings) == ["checkpoint.every"]
    assert result.notes == ("alone goes on to step 12.",)


def test_the_settings_are_those_in_force_where_the_runs_part(workspace, unbroken):
    run = workspace.job().run(stop(5), in_process=True)
    run.resume(stop(8), overrides=["schedule.initial_lr=0.05"], in_process=True)
    run.resume(overrides=["schedule.initial_lr=0.02", "optimizer.clip_norm=2"], in_process=True)

    command = [sys.executable, "-X", "importtime", "-m", "orchestrator", "diff", unbroken.path, run.path]
    done = subprocess.run([*command, "--json"], capture_output=True, text=True)

    answer = json.loads(done.stdout)
    assert (done.returncode, answer["same"], answer["first_step"]) == (1, False, 6)
    assert answer["settings"] == {"schedule.initial_lr": [0.02, 0.05]}
    assert "lr" in answer["metrics"] and "loss" not in answer["metrics"]
    loaded = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "click" in loaded and not loaded & {"ray", "torch"}


def test_files_versions_and_hardware_are_named(workspace):
    settings = {"recipe": "explained.py:Editable", "batching": IN_ORDER, "steps": 4}
    one = workspace.run_in_process("one", **settings)
    edit_sample(workspace, 57)
    with (workspace.folder / "toys.py").open("a") as source:
        source.write("# An edit.\n")
    other = workspace.run_in_process("other", **settings)
    launch = json.loads((file := other.path / "owners/000001/launch.json").read_text())
    assert launch["versions"].keys() >= {"python", "numpy", "orchestrator"}
    launch["versions"]["numpy"], launch["platform"]["processor"] = "0.1", "\x1b]0;abacus"
    file.write_text(json.dumps(launch))

    result, done = orchestrator.diff(one.path, other.path), workspace.cli("diff", "one", "other")

    assert (result.first_step, result.settings, result.code) == (3, {}, ("toys.py",))
    assert (list(result.versions), list(result.hardware)) == (["numpy"], ["processor"])
    assert done.stdout.startswith("The runs part at step 3.")
    assert "abacus" in done.stdout and "\x1b" not in done.stdout


def test_a_fork_parts_from_its_parent_after_its_start(workspace):
    run = workspace.run_in_process(steps=6)
    orchestrator.fork(run.path, "fork", from_step=4, overrides=["batching.micro_size=2"])
    fork = Run(None, run.path.with_name("fork"))
    assert orchestrator.diff(run.path, fork.path).same

    result = orchestrator.diff(run.path, fork.resume(in_process=True).path)

    assert (result.first_step, result.settings) == (5, {"batching.micro_size": (4, 2)})
    assert result.notes == ("fork was forked from alone at step 4.",)


def test_a_run_from_before_fingerprints_is_compared_by_its_losses(tmp_path):
    old, new = (shutil.copytree(ROOT / "tests/compatibility/format-2/run", tmp_path / name) for name in "ab")
    Run(None, new).resume(in_process=True)

    result = orchestrator.diff(old, new)

    assert (result.same, result.compared_by, result.last_compared_step) == (True, "loss", 7)


def test_fingerprints_decide_only_where_both_runs_have_them():
    assert find_parting(rows(1, 2, fingerprints="ab"), rows(1, 2, fingerprints="ax")).differs
    assert not find_parting(rows(1, 2, fingerprints="ab"), rows(1, 2)).differs
    assert find_parting(rows(1, 2, fingerprints="ab"), rows(1, 3)).differs


def test_missing_rows_are_left_out():
    parting = find_parting(rows(1, 2, 3, 4, 5), rows(None, 2, None, 9, 9))

    assert (parting.step, parting.last_agreed, parting.unrecorded) == (4, 2, [1, 3])
    assert find_parting(rows(1), rows(None, 2)) is None


def test_a_drill_compares_fingerprints_too():
    found = first_difference(({}, {}), (rows(1, 2, fingerprints="ab"), rows(1, 2, fingerprints="ax")), [])

    assert (found.step, found.metric) == (2, "the fingerprint")


def test_runs_that_differ_only_in_what_evaluation_reads_part_there(workspace, unbroken):
    body = "def setup(self, model): model[1].momentum = 0.9"
    run = workspace.run_in_process(recipe=variant(workspace, "toys.Noisy", body))

    result = orchestrator.diff(run.path, unbroken.path)

    assert (result.first_step, list(result.metrics)) == (6, ["eval/loss"])
    assert result.notes[0].startswith("Only the evaluations differ.")
