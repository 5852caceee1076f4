import pytest

from orchestrator.spec import Change, Job, compare_jobs

EFFECTS = {
    "none": "ranks=2 backend=threads resources.cpus=2 data.workers=1 checkpoint.best=true evaluate.every=9 "
    "recovery.stall_timeout=1h step_marker=none env.A=1 storage=elsewhere exact=true "
    "parallel.shard=true profile=1 loggers=[tensorboard] priority=-2 slurm.time=1h "
    "guard.bad_samples=1 guard.non_finite=skip guard.audit=1",
    "learning": "steps=9 epochs=1 schedule.lr=2 schedule=null optimizer.lr=1 optimizer.clip_norm=1 "
    "params.a=1 recipe=b.py:B precision=bf16 compile=true evaluate.patience=2 "
    "batching.size=8 batching.splits=2 guard.spike=5 skip_steps=3",
    "forbidden": "name=b seed=1 optimizer.kind=sgd batching.kind=none batching.shuffle=false "
    "batching.drop_last=true init_from=weights",
}
CASES = [(override, effect) for effect, overrides in EFFECTS.items() for override in overrides.split()]


@pytest.mark.parametrize(("override", "effect"), CASES)
def test_effects(load, override, effect):
    text = "evaluate: {every: 5}\nschedule: {kind: constant, lr: 1}"
    changes = compare_jobs(load(text).job, load(text, override).job)
    assert {change.effect for change in changes} == {effect}


def test_every_setting_that_can_differ_has_an_effect():
    tried = {override.partition("=")[0].partition(".")[0] for override, _ in CASES}
    assert set(Job(name="a", recipe="a:A", steps=1).model_dump()) - tried == {
        "command",
        "ranks_per_node",
        "runtime",
        "secrets",
        "sweep",
    }


@pytest.mark.parametrize("setting", [{"every": 7}, {"splits": ["eval", "news"]}, {"best": True}])
def test_under_a_plateau_schedule_the_evaluations_decide_what_is_learned(setting):
    plateau = {"kind": "plateau", "initial_lr": 0.1}
    composed = {"kind": "composed", "schedules": [plateau, {"kind": "constant", "lr": 1}]}
    for schedule, effect in ((None, "none"), (plateau, "learning"), (composed, "learning")):
        job = {"name": "a", "recipe": "a:A", "steps": 9, "schedule": schedule}
        changed = job | {"checkpoint" if "best" in setting else "evaluate": setting}
        (change,) = compare_jobs(Job.model_validate(job), Job.model_validate(changed))
        assert change.effect == effect


def test_spelling_is_no_change(load):
    old = load("ranks: 1\ncheckpoint: {every: 600s}\nparams: {a: 1, b: [{c: 1, d: 2}]}").job
    assert compare_jobs(old, load("params: {b: [{d: 2, c: 1}], a: 1}").job) == []


def test_a_change_prints_both_values_and_survives_json(load):
    changes = compare_jobs(load("params: {a: 1}").job, load("params: {a: true}\ncheckpoint: {every: 5}").job)
    assert list(map(str, changes)) == ["params.a: 1 -> true", "checkpoint.every: 10m -> 5 steps"]
    assert [Change.model_validate_json(change.model_dump_json()) for change in changes] == changes


def test_a_null_param_is_not_an_absent_one(load):
    (change,) = compare_jobs(load().job, load("params: {a: null}").job)
    assert str(change) == 'params: {} -> {"a": null}'
