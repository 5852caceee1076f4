"""Replays on several ranks, in every layout, and of the other kinds of run."""

import shutil

import pytest

import orchestrator
from orchestrator import InputError, RunError
from tests.explaining.common import IN_ORDER, assert_matches, contents, replay
from tests.features.plain import BARE, stop
from tests.layouts.common import SETTINGS, layout, name_of
from tests.streams.engine import write, write_numbered
from tests.workspace import JOB, ROOT, exhaustive

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ray_address")]


def norms(result):
    return {each.parameter: each.norm for each in result.largest_gradients}


def test_a_sharded_run_on_a_stream_matches_at_any_size(workspace):
    write_numbered(workspace.folder / "data", [40, 35])
    write_numbered(workspace.folder / "code", [15, 20])
    write(workspace.folder / "held-out.jsonl", [{"id": n} for n in range(21)])
    settings = {"recipe": "streamed.py:Mixed", "steps": 4, "checkpoint": {"keep": 1}}
    run = workspace.job(**SETTINGS | settings | layout(2, shard=True)).run(stop(2))
    run.resume(overrides=["optimizer.clip_norm=0.1"])
    before = contents(run.path)

    sharded, alone = replay(run, 4, overrides=["ranks=3"], in_process=False), replay(run, 4)

    for result in (sharded, alone):
        assert_matches(result, from_step=0)
    for one, other in zip(sharded.micro_batches, alone.micro_batches, strict=True):
        assert (one.samples, one.loss, one.grad_norm) == (
            other.samples,
            other.loss,
            pytest.approx(other.grad_norm),
        )
    assert norms(sharded) == pytest.approx(norms(alone))
    assert contents(run.path) == before


@pytest.mark.parametrize(
    "settings", [layout(2), exhaustive(layout(2, tensor=2)), exhaustive(layout(2, pipeline=2))], ids=name_of
)
def test_torchs_layouts_match_exactly_only_as_they_ran(workspace, settings):
    run = workspace.job(**SETTINGS | settings | {"steps": 4}).run()

    same, alone = replay(run, 4, in_process=False), replay(run, 4)

    assert_matches(same, from_step=2)
    assert {each.grad_norm for each in same.micro_batches} == {None}
    assert (alone.match, alone.compared_by) == (True, "rounded loss")
    assert "may round differently" in alone.notes[0]
    assert norms(same) == pytest.approx(norms(alone), rel=1e-3)


@pytest.mark.parametrize("settings", [{"ranks": 3}, exhaustive({"compile": True})], ids=str)
def test_the_module_is_found_on_another_rank_and_in_a_compiled_model(workspace, settings):
    flawed = {"recipe": "explained.py:Flawed", "params": {"flaw": "module"}, "batching": IN_ORDER}
    run = workspace.job(**BARE | flawed | settings, backend="threads")
    with pytest.raises(RunError, match="at step 3"):
        run.run()

    result = replay(run, 3, in_process=False)

    assert (result.match, result.non_finite.micro_batch, result.non_finite.module) == (True, 2, "root")


@pytest.mark.parametrize("style", ["Gan", exhaustive("Classifier")])
def test_a_lightning_module_matches(workspace, style):
    shutil.copy(ROOT / "tests/lightning/modules.py", workspace.folder)
    run = workspace.run_in_process(
        recipe="modules.py:Style",
        params={"style": style, "noisy": True},
        batching={"kind": "micro-batch", "size": 12, "micro_size": 4},
        **BARE | {"optimizer": None, "steps": 7, "checkpoint": {"every": 3}},
    )
    before = contents(run.path)

    assert_matches(replay(run, 3), from_step=0)
    assert_matches(replay(run, 6), from_step=3)
    assert contents(run.path) == before


def test_a_live_run_is_replayed_and_goes_on(workspace, long_unbroken):
    run = workspace.job(steps=120, checkpoint={"every": 30})
    with workspace.slowed_down():
        process = workspace.start("run", run.job, "--in-process")
        run.wait_for(lambda _: len(run.folder.steps()) >= 2)

        assert_matches(replay(run, 2), from_step=0)
        assert run.status.is_live

    assert process.wait() == 0
    assert orchestrator.diff(run.path, long_unbroken.path).same


def test_a_sweep_and_a_command_are_refused(workspace):
    sweep = workspace.job("sweep", steps=1, sweep={"search": "grid", "space": {"seed": [1]}})
    trial = orchestrator.sweep(sweep.job).best.name
    script = workspace.job("script", **dict.fromkeys(JOB), command=["true"]).run()

    with pytest.raises(InputError, match="Name one of its trials"):
        replay(sweep, 1)
    with pytest.raises(InputError, match="script runs a command"):
        replay(script, 1)
    with pytest.raises(InputError, match="script has recorded no step"):
        orchestrator.diff(script.path, script.path)
    assert orchestrator.replay(sweep.path / "trials" / trial, step=1, in_process=True).match
