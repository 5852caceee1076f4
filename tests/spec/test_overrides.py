import copy
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.errors import InputError
from orchestrator.spec import Job, amend_job, load_job
from orchestrator.spec.outline import all_settings

REQUIRED = {"name": "a", "recipe": "a:A", "steps": 10}


@pytest.mark.parametrize(
    ("before", "overrides", "after"),
    [
        ("ranks: 2", ["ranks.max=4"], "ranks: {min: 2, max: 4}"),
        ("ranks: {min: 1, max: 4}", ["ranks=3"], "ranks: 3"),
        ("", ["params.lr=1e-4", "params.a.b=[1, x]"], "params: {lr: 0.0001, a: {b: [1, x]}}"),
        ("", ["params.colour=#fff", "params.q=a=b"], "params: {colour: '#fff', q: a=b}"),
        ("", ["env.A=1.10", "env.B="], "env: {A: '1.10', B: ''}"),
        ("", ["seed=1", "seed=2"], "seed: 2"),
        ("", ["epochs=2", "steps=300"], ""),
        ("params: {a: 1, b: 2}", ["params.a=null"], "params: {b: 2}"),
        ("batching: {size: 8}", ["batching.size=null"], ""),
        ("schedule: {kind: constant, lr: 1}", ["schedule=null"], ""),
        ("", ["schedule.min_lr=null"], ""),
        ("init_from: a", ["init_from.source=b"], "init_from: b"),
        ("optimizer: {betas: [0.9, 0.99]}", ["optimizer.betas.1=0.95"], "optimizer: {betas: [0.9, 0.95]}"),
        ("optimizer: {lr: 1, eps: 1}", ["optimizer.kind=SGD"], "optimizer: {kind: sgd, lr: 1}"),
        (
            "batching: {size: 8, splits: 2, shuffle: false}",
            ["batching.micro_size=4", "batching.kind=micro-batch"],
            "batching: {kind: micro-batch, size: 8, micro_size: 4, shuffle: false}",
        ),
        (
            "schedule: {kind: cosine, initial_lr: 1, min_lr: 0.1, warmup_steps: 5}",
            ["schedule.kind=linear", "schedule.final_lr=0"],
            "schedule: {kind: linear, initial_lr: 1, final_lr: 0, warmup_steps: 5}",
        ),
        (
            "checkpoint: {best: true}",
            ["checkpoint.best.mode=max", "checkpoint.best.metric=top1"],
            "checkpoint: {best: {metric: top1, mode: max}}",
        ),
    ],
)
def test_an_override_is_an_edit_of_the_file_or_of_the_stored_job(load, before, overrides, after):
    expected, original = load(after).job, load(before)
    assert load(before, *overrides).job == expected
    assert amend_job(original.job, original.folder, overrides).job == expected


def test_epochs_replace_steps(load):
    job = load("", "epochs=2").job
    assert (job.steps, job.epochs) == (None, 2)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed", "There is no value."),
        ("seed=", "There is no value."),
        ("a..b=1", "not the name of a setting"),
        ("params.a=[1", "not valid YAML"),
        ("params.a=0,5", "with a comma"),
        ("steps.x=1", "steps is 300, which has no settings inside it."),
        ("optimizer.betas.2=0", "optimizer.betas is a list of 2"),
        ("batching.sise=8", "Did you mean batching.size?"),
        ("batching.sise=null", "Did you mean batching.size?"),
        ("batching.kind=dynamic", "batching.max_tokens is missing."),
        ("checkpoint.best.metric=top1", "checkpoint.best.mode is missing."),
        ("steps=null", "steps is missing."),
    ],
)
def test_a_bad_override_is_named(refusal, override, message):
    text = "optimizer: {betas: [0.9, 0.99]}\ncheckpoint: {best: {metric: loss, mode: min}}"
    (line,) = refusal(text, override).splitlines()
    assert line.startswith(f"--set {override}: ")
    assert message in line


def test_a_mapping_of_overrides_is_taken_as_it_is_and_changes_no_input():
    source = {**REQUIRED, "params": {"a": 1}}
    untouched = copy.deepcopy(source)
    assert load_job(source, {"params.b": "1e-4"}).job.params == {"a": 1, "b": "1e-4"}
    assert source == untouched


SECTIONS = {
    "ranks": [2, {"min": 2}, {"max": 3}],
    "batching": [{"kind": "none"}, {"size": 32, "shuffle": False}, {"kind": "dynamic", "max_tokens": 9}],
    "optimizer": ["sgd", {"kind": "sgd", "momentum": 0.9}, {"betas": [0.5, 0.5], "weight_decay": 0}],
    "schedule": [
        {"kind": "noam", "factor": 1},
        {"kind": "noam", "factor": 1, "warmup_steps": 4000},
        {"kind": "cosine", "initial_lr": 1},
        {"kind": "cosine", "initial_lr": 1, "warmup_steps": 0, "min_lr": 0},
    ],
    "checkpoint": [{"best": True}, {"best": False, "every": "never"}, {"best": "lm_loss", "keep_steps": 5}],
    "init_from": ["weights"],
}
EDITS = [
    *(["ranks.min=" + value] for value in ("1", "3", "null")),
    *(["ranks.max=" + value] for value in ("4", "null")),
    *(["batching.kind=" + kind] for kind in ("none", "fixed", "null")),
    *(["optimizer.kind=" + kind] for kind in ("adam", "sgd", "null")),
    *(["checkpoint.best.metric=" + metric] for metric in ("top1", "loss")),
    ["batching.kind=micro-batch", "batching.micro_size=1"],
    ["batching.size=4"],
    ["optimizer.momentum=null"],
    ["optimizer.eps=0.1"],
    ["schedule.kind=noam", "schedule.factor=2"],
    ["schedule.kind=cosine", "schedule.initial_lr=2"],
    ["schedule.kind=constant", "schedule.lr=2"],
    ["schedule.warmup_steps=null"],
    ["checkpoint.best.mode=max"],
    ["checkpoint.every=null"],
    ["checkpoint.keep_steps.0=7"],
    ["init_from.source=other"],
    ["epochs=2"],
]


def outcome(read, *args):
    try:
        return read(*args).job
    except InputError as error:
        return sorted(str(error).splitlines())


@settings(derandomize=True, max_examples=400, deadline=None)
@given(
    st.fixed_dictionaries({}, optional={key: st.sampled_from(forms) for key, forms in SECTIONS.items()}),
    st.lists(st.sampled_from(EDITS), max_size=4),
)
def test_a_stored_job_takes_overrides_as_its_file_would(sections, edits):
    written, overrides = REQUIRED | sections, [override for edit in edits for override in edit]
    stored = Job.model_validate_json(load_job(written).job.model_dump_json())
    assert outcome(amend_job, stored, Path.cwd(), overrides) == outcome(load_job, written, overrides)


JSON = st.recursive(
    st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None)
@given(JSON)
def test_any_json_value_arrives_as_it_was_written(value):
    params = load_job(REQUIRED, [f"params.x={json.dumps(value)}"]).job.params
    assert json.dumps(params) == json.dumps({"x": value})


@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.sampled_from(sorted(set(all_settings()))), JSON.map(json.dumps) | st.text(max_size=6))
def test_any_override_gives_a_storable_job_or_an_input_error(setting, text):
    result = outcome(load_job, REQUIRED, [f"{setting}={text}"])
    if isinstance(result, Job):
        assert Job.model_validate_json(result.model_dump_json()) == result
    elif setting == "command" and "that is for recipes" in result[0]:  # The file's own settings clash.
        assert [line.split(" is ")[0].rpartition(" ")[2] for line in result] == ["recipe", "steps"]
    else:
        assert all(line.startswith(f"--set {setting}=") for line in result)
