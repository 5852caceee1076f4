"""A skipped update leaves no trace in the weights, and is listed once."""

import json
from pathlib import Path

import pytest
import torch

import orchestrator
from orchestrator import InputError, RunError
from orchestrator.checkpoint.manifest import GuardState
from orchestrator.protocol.faults import Fault
from orchestrator.spec import Guard, load_job
from orchestrator.spec.guard import StepSet
from orchestrator.trainer.guard import UpdateGuard
from tests.features.plain import (
    BARE,
    IN_ORDER,
    assert_close_weights,
    built,
    interrupted,
    resize,
    stop,
    whole_batches,
)
from tests.recipes.toys import Plain
from tests.workspace import assert_same_bits, slow

GUARD = {"spike": 20, "non_finite": "skip"}
JOB = {"name": "a", "recipe": "a:A", "steps": 10}
EVERY_SKIP = {
    "recipe": "guarded.py:Noisy",
    "params": {"spike": [9], "nan": [4], "nan_gradient": [11]},
    "guard": GUARD,
    "skip_steps": [7],
}
LISTED = [(4, "non_finite"), (7, "skip_steps"), (9, "spike"), (11, "non_finite")]


def listed(run):
    return [(skip.step, skip.reason) for skip in orchestrator.metrics(run.path, skips=True)]


def assert_unchanged_in(run, step, prefix=""):
    before, after = run.weights(step - 1), run.weights(step)
    assert {name for name in before if torch.equal(before[name], after[name])} == {
        name for name in before if name.startswith(prefix)
    }


def test_the_weights_are_those_of_a_plain_loop_that_leaves_those_batches_out(workspace):
    settings = EVERY_SKIP | BARE | {"recipe": "guarded.py:Plain", "batching": IN_ORDER}
    settings["params"] = settings["params"] | {"samples": 96}
    run = workspace.run_in_process(optimizer={"kind": "adamw", "lr": 0.01}, **settings)

    model = built(recipe := Plain(96))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step, batch in enumerate(whole_batches(recipe, 12), start=1):
        if step not in dict(LISTED):
            optimizer.zero_grad()
            recipe.loss(model, batch).mean.backward()
            optimizer.step()
    assert_close_weights(run.weights(), model)
    assert listed(run) == LISTED
    marked = [(row["step"], name, row[name]) for row in run.metrics for name in row if "skipped/" in name]
    assert marked == [(step, f"skipped/{reason}", 1) for step, reason in LISTED]


def test_skips_spare_the_buffers_survive_stops_and_are_shown(workspace, tmp_path):
    every_step = {"checkpoint": {"every": 1, "keep": 12}}
    run = interrupted(workspace.job(**EVERY_SKIP | every_step), 4, 6, 8)

    assert_same_bits(run, workspace.run_in_process(**EVERY_SKIP))
    for step, _ in LISTED:
        assert_unchanged_in(run, step)
    assert "Step 9 skipped the update: the gradient norm of loss is " in run.logs
    page = Path(orchestrator.report(run.path, tmp_path / "report.html")).read_text()
    assert "<td>the update</td><td>non_finite</td><td>the loss is nan on samples " in page
    printed = json.loads(workspace.cli("metrics", run.path, "--skips", "--json").stdout)["skips"]
    assert [(skip["step"], skip["reason"]) for skip in printed] == LISTED


@pytest.mark.usefixtures("ray_address")
@pytest.mark.parametrize(
    "settings",
    [{}, slow({"parallel": {"shard": True}}), slow({"recovery": {"catch_up_above": 1}})],
    ids=str,
)
def test_the_same_updates_are_skipped_after_a_kill_a_resize_and_a_stop(workspace, settings):
    run = workspace.job(ranks=2, **EVERY_SKIP | settings)
    run.run(resize(2, 3), Fault(action="kill", step=7, phase="update"), stop(8))
    run.resume(Fault(action="kill", step=9, phase="reduce", rank=1))

    assert_same_bits(run, workspace.run_in_process(**EVERY_SKIP))
    assert listed(run) == LISTED
    assert len(run.events("skip")) == len(LISTED)


@pytest.mark.slow
@pytest.mark.usefixtures("ray_address")
def test_ddp_skips_them_too(workspace):
    run = workspace.job(ranks=2, exact=False, **EVERY_SKIP).run()

    assert listed(run) == LISTED
    assert all(each.isfinite().all() for each in run.weights().values())


def test_a_run_that_failed_on_nan_goes_on_past_that_step(workspace):
    run = workspace.job(recipe="guarded.py:Noisy", params={"nan": [6]})
    with pytest.raises(RunError, match=r"The loss is nan at step 6.*guard\.non_finite"):
        run.run(in_process=True)

    with pytest.raises(InputError, match=r"already taken step 5\. Add --from"):
        run.resume(overrides=["skip_steps=5-6"], in_process=True)
    run.resume(overrides=["skip_steps=6"], in_process=True)

    assert_same_bits(run, workspace.run_in_process(recipe="guarded.py:Noisy", skip_steps=[6]))


@pytest.mark.parametrize(
    ("recipe", "prefix", "bad", "precision"),
    [
        ("Gan", "generator", "spike", "fp32"),
        ("Gan", "generator", "nan_gradient", "fp16"),
        ("StepsItself", "", "nan", "fp32"),
        ("Ranked", "", "nan", "fp32"),
        ("Lbfgs", "", "nan", "fp32"),
        ("InfoNce", "", "nan", "fp32"),
        ("InfoNce", "", "nan_gradient", "fp16"),
    ],
)
def test_a_step_of_ones_own_makes_no_update_after_a_bad_backward_pass(
    workspace, recipe, prefix, bad, precision
):
    settings = BARE | {"checkpoint": {"every": 1}, "steps": 8, "precision": precision}
    params = {bad: [7], "noisy": recipe == "Ranked"}
    run = workspace.run_in_process(recipe=f"guarded.py:{recipe}", params=params, guard=GUARD, **settings)

    assert listed(run) == [(7, "spike" if bad == "spike" else "non_finite")]
    assert_unchanged_in(run, 7, prefix)
    assert run.metrics[7].get("loss_scale") == run.metrics[5].get("loss_scale")


def test_if_a_skipped_step_spoils_the_weights_the_run_fails_with_the_step_before_saved(workspace):
    run = workspace.job(recipe="guarded.py:Sam", params={"nan": [6]}, guard=GUARD, evaluate=None)

    with pytest.raises(RunError, match=r"At step 6, 0\.weight holds NaN"):
        run.run(in_process=True)

    assert run.saved_steps[-1] == 5
    assert all(each.isfinite().all() for each in run.weights().values())


def skipped_among(norms, **settings):
    state, skipped = GuardState(), []
    for step, norm in enumerate(norms, start=1):
        guard = UpdateGuard(Guard(**settings), state, step)
        guard.check("loss", norm, None)
        state = GuardState.model_validate_json(guard.after_step().model_dump_json())
        skipped += [step] * bool(guard.skip)
    return skipped


def test_a_spike_is_measured_against_the_recent_median():
    assert skipped_among([1, 100, 1, 1, 1, 9.9, 10, 1], spike=10) == [7]
    assert skipped_among([0] * 6 + [1], spike=10) == []
    assert skipped_among([1] * 60 + [100] * 40, spike=10) == list(range(61, 86))


def test_a_run_does_not_skip_for_ever():
    assert len(skipped_among(([torch.nan] * 99 + [1]) * 2, non_finite="skip")) == 198
    with pytest.raises(RunError, match="That makes 100 such steps in a row"):
        skipped_among([torch.nan] * 100, non_finite="skip")


@pytest.mark.parametrize(
    ("written", "steps"),
    [
        ("3", {3}),
        ("3-5", {3, 4, 5}),
        ("[1, 3 - 4, 7..8]", {1, 3, 4, 7, 8}),
        ("[[2, 4]]", {2, 3, 4}),
        ("1_0\N{EN DASH}1_1", {10, 11}),
        ("null", set()),
    ],
)
def test_steps_are_read_as_people_write_them(written, steps):
    skipped = load_job(JOB, [f"skip_steps={written}"]).job.skipped_steps

    assert {step for step in range(20) if step in skipped} == steps


@pytest.mark.parametrize(("new", "first"), [(["3-9"], 6), ([2, "3-9"], 2), ([4], None), ([], None)])
def test_the_first_step_that_is_newly_skipped(new, first):
    assert StepSet(new).first_not_in(StepSet(["3-5", 7])) == first


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["skip_steps=0"], "steps count from 1"),
        (["skip_steps=-3"], "must be a step such as 120"),
        (["skip_steps=9-7"], "Write 7-9"),
        (["skip_steps=41,300"], "a step takes no comma"),
        (["guard.spike=true"], "must be off, or a number above 1"),
        (["guard.spike=0.5"], "must be off, or a number above 1"),
        (["guard.audit=5%"], "a share of the steps from 0 to 1"),
        (["guard.non_finite=skipp"], "Did you mean skip"),
        (["guard.audit=1", "exact=false"], "guard.audit compares each micro-batch's own gradient"),
        (["guard.audit=1", "ranks=2", "parallel.pipeline=2"], "guard.audit compares"),
    ],
    ids=str,
)
def test_a_bad_setting_is_refused_with_its_remedy(overrides, message):
    with pytest.raises(InputError, match=message):
        load_job(JOB, overrides)


@pytest.mark.usefixtures("ray_address")
def test_three_unreadable_samples_and_a_spike_give_the_same_bits_on_one_rank_and_three(workspace):
    settings = {"recipe": "unreadable.py:Spiking", "params": {"bad": [3, 50, 71]}, "steps": 10}
    settings |= {"batching": IN_ORDER, "guard": {"bad_samples": 3, "spike": 20}}
    one, three = workspace.run_in_process(**settings), workspace.job(ranks=3, **settings).run()

    assert_same_bits(three, one)
    for run in (one, three):
        assert [(skip.step, skip.sample or skip.reason) for skip in run.folder.skips()] == [
            *((1, "3"), (3, "50"), (3, "71")),
            *((6, "3"), (8, "50"), (8, "71")),
            (9, "spike"),
        ]
