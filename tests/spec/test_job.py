import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator import spec
from orchestrator.spec import Best, Interval, Job, Ranks, load_job
from orchestrator.spec.scalars import read_seconds, write_seconds

DOCS = Path(__file__).parents[2] / "docs"


def test_defaults(load):
    job = load().job
    assert (job.seed, job.epochs, job.precision, job.exact, job.storage) == (0, None, "fp32", "auto", "runs")
    assert job.backend is spec.TrainingSchedulerBackend.PROCESSES
    assert job.step_marker is spec.StepMarkerLocation.ENTRY
    assert job.ranks == Ranks(min=1, max=1)
    assert job.batching == spec.FixedBatching(size=32, splits=None, shuffle=True, drop_last=False)
    assert (job.optimizer.kind, job.optimizer.arguments(), job.schedule) == ("adamw", {}, None)
    assert (job.checkpoint.every, job.checkpoint.keep) == (Interval(count=600, unit="seconds"), 3)
    recovery = job.recovery
    assert (recovery.heartbeat_timeout_s, recovery.stall_timeout_s, recovery.refill_after_s) == (10, 600, 600)


@pytest.mark.parametrize(
    ("text", "setting", "expected"),
    [
        ("ranks: 3", "ranks", Ranks(min=3, max=3)),
        ("ranks: {min: 2}", "ranks.max", 2),
        ("ranks: {max: 4}", "ranks.min", 1),
        ("seed: '9007199254740993'", "seed", 2**53 + 1),
        ("seed: 1e3", "seed", 1000),
        ("backend: Threads", "backend", spec.TrainingSchedulerBackend.THREADS),
        ("step_marker: STEP_MARK_NONE", "step_marker", spec.StepMarkerLocation.NONE),
        ("step_marker: 2", "step_marker", spec.StepMarkerLocation.NONE),
        ("precision: BF16", "precision", "bf16"),
        ("compile: yes", "compile", True),
        ("exact: true", "exact", True),
        ("resources: {memory: 1.5GiB}", "resources.memory", 3 * 2**29),
        ("resources: {memory: 4 GB}", "resources.memory", 4 * 10**9),
        ("resources: {cpus: 0.5}", "resources.torch_threads", 1),
        ("resources: {cpus: 4}", "resources.torch_threads", 4),
        ("resources: {cpus: 4, threads: 2}", "resources.torch_threads", 2),
        ("batching: {size: 8}", "batching", spec.FixedBatching(size=8)),
        ("batching: {kind: none}", "batching", spec.NoBatching(size=1)),
        ("batching: {kind: Dynamic, max_tokens: 10_000}", "batching.max_tokens", 10_000),
        ("batching:\n  # size: 8", "batching.size", 32),
        ("optimizer: SGD", "optimizer.kind", "sgd"),
        ("optimizer: {lr: '1e-4'}", "optimizer.lr", 0.0001),
        ("init_from: weights/é.safetensors", "init_from", spec.InitFrom(source="weights/é.safetensors")),
        ("checkpoint: {every: 100}", "checkpoint.every", Interval(count=100, unit="steps")),
        ("checkpoint: {every: 2 Epochs}", "checkpoint.every", Interval(count=2, unit="epochs")),
        ("checkpoint: {every: epoch}", "checkpoint.every", Interval(count=1, unit="epochs")),
        ("checkpoint: {every: 1h30m}", "checkpoint.every", Interval(count=5400, unit="seconds")),
        ("checkpoint: {every: 5s}", "checkpoint.every", Interval(count=5, unit="seconds")),
        ("checkpoint: {every: never}", "checkpoint.every", None),
        ("checkpoint: {keep_steps: [20, 10, 20]}", "checkpoint.keep_steps", (10, 20)),
        ("checkpoint: {best: true}", "checkpoint.best", Best(metric="eval/loss", mode="min")),
        ("checkpoint: {best: false}", "checkpoint.best", None),
        ("checkpoint: {best: lm_loss}", "checkpoint.best", Best(metric="eval/lm_loss", mode="min")),
        ("checkpoint: {best: {metric: top1, mode: MAX}}", "checkpoint.best.metric", "eval/top1"),
        (
            "env: {A: 1.10, B: True, 7: 010, C: 0,1}",
            "env",
            {"A": "1.10", "B": "True", "7": "010", "C": "0,1"},
        ),
        ("params: {lr: 1e-4, top: .inf}", "params", {"lr": 0.0001, "top": float("inf")}),
        (
            "params: {a: no, b: 2024-01-02, c: '1', d: }",
            "params",
            {"a": "no", "b": "2024-01-02", "c": "1", "d": None},
        ),
    ],
)
def test_a_setting_is_read_and_survives_storage(load, text, setting, expected):
    value = job = load(text).job
    for key in setting.split("."):
        value = getattr(value, key)
    assert value == expected
    assert type(value) is type(expected)
    assert Job.model_validate_json(job.model_dump_json()) == job


def test_optimizer_arguments_are_those_given(load):
    job = load("optimizer: {betas: [0.9, 0.95], weight_decay: 0, clip_norm: 1}").job
    assert job.optimizer.arguments() == {"betas": (0.9, 0.95), "weight_decay": 0.0}


def test_empty_settings_have_their_defaults(load):
    text = """
parallel: {shard: false, tensor: 1, pipeline: 1}
runtime: {pip: [], include: []}
secrets: []
loggers: []
profile: false
command: null
ranks_per_node: null
"""
    assert load(text).job == load().job


def test_folders(load, tmp_path):
    job_file = load()
    (tmp_path / "travaux d'été").mkdir()
    moved = Path("job.yaml").rename("travaux d'été/é.yaml")
    assert load_job(moved).folder == tmp_path / "travaux d'été"
    assert load_job(job_file.job.model_dump()) == job_file == pickle.loads(pickle.dumps(job_file))


def test_python_params_are_what_storage_gives_back():
    params = {"shape": (1, 2), "file": Path("a.txt"), "labels": {0: "cat"}}
    job = load_job({"name": "a", "recipe": "a:A", "steps": 1, "params": params}).job
    assert job.params == {"shape": [1, 2], "file": "a.txt", "labels": {"0": "cat"}}


@settings(derandomize=True)
@given(st.integers(0, 99), st.integers(0, 99), st.integers(1, 99), st.sampled_from(["", " "]))
def test_the_parts_of_a_duration_add_up(hours, minutes, seconds, gap):
    text = gap.join([str(hours), "h", str(minutes), "Min", str(seconds), "seconds"])
    assert read_seconds(text) == 3600 * hours + 60 * minutes + seconds


@settings(derandomize=True)
@given(st.floats(min_value=0, exclude_min=True, allow_infinity=False))
def test_a_duration_is_stored_exactly(seconds):
    assert read_seconds(write_seconds(seconds)) == seconds


@settings(derandomize=True)
@given(st.text("0123456789._-e hmsinf", max_size=8))
def test_a_duration_is_positive_and_finite_or_refused_in_words(text):
    try:
        assert 0 < read_seconds(text) < float("inf")
    except ValueError as error:
        assert "such as 30s" in str(error)


@pytest.mark.parametrize("page", ["job-file.md", "schedules.md"])
def test_the_examples_in_the_docs_load(load, page):
    examples = re.findall(r"```yaml\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert examples
    for example in examples:
        assert load(example, whole=example.startswith("name:")).job != load().job


def test_importing_is_light():
    code = "import sys, orchestrator.spec, orchestrator.schedules; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=DOCS.parent).split()
    assert "orchestrator.spec" in loaded
    assert not {"torch", "ray", "numpy", "rich", "fsspec"} & set(loaded)
