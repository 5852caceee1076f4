"""`guard.bad_samples` on datasets with a length."""

import errno
import os
import urllib.error
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from orchestrator import InputError, RunError
from orchestrator.batching import Position
from orchestrator.data.sample_errors import is_fault_of_sample
from orchestrator.protocol.faults import Fault
from orchestrator.store import Unreachable
from tests.recipes import toys
from tests.workspace import assert_same_bits, slow

IN_ORDER = {"kind": "micro-batch", "size": 24, "micro_size": 4, "shuffle": False}
DYNAMIC = {"kind": "dynamic", "max_tokens": 24, "splits": 3}
# They empty a micro-batch of step 1, thin out step 3, and make up the whole of step 5.
BAD = [4, 5, 6, 7, 50, 71, 96, 97, 98, 99]


def guarded(recipe, bad, limit=10, params=None, **settings):
    job = {"recipe": f"unreadable.py:{recipe}", "params": {"bad": bad} | (params or {})}
    return job | {"guard": {"bad_samples": limit}, "batching": IN_ORDER} | settings


def listed(run):
    return [(skip.step, int(skip.sample)) for skip in run.folder.skips() if skip.sample]


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("Plain", {}),
        ("Plain", {"data": {"workers": 2}}),
        ("Together", {}),
        ("Unbatched", {"batching": {"kind": "none", "size": 24, "shuffle": False}}),
    ],
)
def test_the_run_matches_a_plain_loop_without_the_bad_samples(workspace, recipe, settings):
    usual = {"seed": 5, "steps": 7, "optimizer": {"kind": "adamw", "lr": 0.02}, "schedule": None}
    run = workspace.run_in_process(**guarded(recipe, BAD, **usual | settings))

    torch.manual_seed(5)
    model, data = toys.Plain().model(), toys.Points(100, 0)
    optimizer, expected = torch.optim.AdamW(model.parameters(), lr=0.02), []
    for step in range(7):
        drawn = range(100)[step % 5 * 24 :][:24]
        expected += [(step + 1, index) for index in drawn if index in BAD]
        if good := [index for index in drawn if index not in BAD]:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(data.inputs[good]), data.targets[good]).backward()
            optimizer.step()
    torch.testing.assert_close(run.weights(), dict(model.state_dict()))
    assert listed(run) == expected
    assert [row["samples"] for row in run.metrics] == [20, 24, 22, 24, 0, 20, 24]


@pytest.mark.parametrize("recipe", ["Noisy", "TwoPasses"])
def test_without_a_bad_sample_the_guard_changes_no_bit_and_loads_nothing_twice(workspace, recipe):
    reference = workspace.run_in_process("off", **guarded(recipe, [], limit=0, steps=5))
    (reads := workspace.folder / "reads").touch()
    run = workspace.run_in_process(**guarded(recipe, [], steps=5))

    assert_same_bits(run, reference)
    assert [int(line.split()[0]) for line in reads.read_text().splitlines()] == list(range(100))


def test_only_loader_processes_touch_the_dataset(workspace):
    (reads := workspace.folder / "reads").touch()
    run = workspace.run_in_process(**guarded("Plain", [3], steps=2, data={"workers": 1}))

    assert listed(run) == [(1, 3)]
    assert os.getpid() not in {int(line.split()[1]) for line in reads.read_text().splitlines()}


def test_a_step_that_the_job_skips_loads_nothing(workspace):
    (reads := workspace.folder / "reads").touch()
    run = workspace.run_in_process(**guarded("Plain", [3], steps=2, skip_steps=[1]))

    assert not listed(run)
    assert [int(line.split()[0]) for line in reads.read_text().splitlines()] == list(range(24, 48))


def test_the_limit_outlasts_a_resume_and_can_be_raised(workspace):
    run = workspace.job(**guarded("Noisy", [3, 30, 60], limit=2, checkpoint=None))
    run.run(Fault(action="stop", step=1), in_process=True)

    with pytest.raises(RunError, match=r"(?s)allows 2\..*sample 60: ValueError.*3; 30\..*--set guard\.bad_s"):
        run.resume(in_process=True)
    assert run.saved_steps[-1] == run.status.step == 2
    run.resume(overrides=["guard.bad_samples=3"], in_process=True)
    assert_same_bits(run, workspace.run_in_process(**guarded("Noisy", [3, 30, 60], checkpoint=None)))
    assert listed(run) == [(1, 3), (2, 30), (3, 60), (6, 3), (7, 30), (8, 60), (11, 3), (12, 30)]


def test_a_position_without_bad_samples_is_stored_as_before():
    assert "bad_samples" not in Position(kind="fixed").model_dump_json()


def test_with_the_guard_off_the_error_names_the_setting(workspace):
    with pytest.raises(RunError, match=r"(?s)sample 30 of dataset.*set guard\.bad_samples"):
        workspace.run_in_process(**guarded("Plain", [30], limit=0))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (guarded("Plain", [3], params={"error": "outage"}), "ConnectionResetError"),
        (guarded("Plain", [3], params={"error": "outage"}, data={"workers": 1}), "ConnectionResetError"),
        (guarded("Plain", [], params={"flaky": [3]}), "a passing error"),
        (guarded("Plain", [], params={"flaky": [3, 3]}), "could load it afterwards"),
        (guarded("Plain", [], params={"flaky": [3]}, batching=DYNAMIC), "a passing error"),
        (guarded("BadCollate", [3]), "cannot collate"),
    ],
)
def test_other_errors_are_never_skipped(workspace, settings, message):
    run = workspace.job(**settings, recovery={"max_restarts": 0})
    with pytest.raises(RunError, match=message):
        run.run(in_process=True)
    assert not run.metrics


def caused(error, cause):
    error.__cause__ = cause
    return error


def with_response(response):
    error = Exception()
    error.response = response
    return error


@pytest.mark.parametrize(
    ("error", "is_skipped"),
    [
        (ValueError("timed out is only a word here"), True),
        (OSError("image file is truncated"), True),
        (FileNotFoundError(errno.ENOENT, "gone"), True),
        (caused(RuntimeError(), EOFError()), True),
        (urllib.error.HTTPError("", 404, "", None, None), True),
        (with_response({"ResponseMetadata": {"HTTPStatusCode": 404}}), True),
        (urllib.error.HTTPError("", 503, "", None, None), False),
        (with_response(SimpleNamespace(status_code=429)), False),
        (with_response({"ResponseMetadata": {"HTTPStatusCode": 500}}), False),
        *((OSError(code, ""), False) for code in (errno.EIO, errno.ESTALE, errno.EMFILE, errno.ENOSPC)),
        *((kind(""), False) for kind in (MemoryError, BrokenPipeError, TimeoutError, Unreachable)),
        *((kind(""), False) for kind in (InputError, ImportError, PermissionError, torch.OutOfMemoryError)),
        (type("ReadTimeout", (OSError,), {})(), False),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), False),
        (caused(ValueError(), caused(KeyError(), TimeoutError())), False),
        (ExceptionGroup("", [ValueError(), MemoryError()]), False),
    ],
    ids=repr,
)
def test_which_errors_are_the_fault_of_a_sample(error, is_skipped):
    assert is_fault_of_sample(error) == is_skipped


@pytest.mark.parametrize(
    "settings",
    [
        {"batching": DYNAMIC},
        slow({"batching": DYNAMIC, "data": {"workers": 2}}),
        {"batching": {"kind": "adaptive", "size": 4, "max_size": 32, "micro_size": 2}},
    ],
)
def test_an_epoch_has_each_good_sample_once(workspace, settings):
    settings = guarded("Noisy", BAD, steps=None, epochs=1, schedule=None, checkpoint=None, **settings)
    run = workspace.job(**settings).run(Fault(action="stop", step=3), in_process=True).resume(in_process=True)

    used = [index for row in run.metrics if row["samples"] for index in toys.samples_used(row)]
    assert sorted(used) == [index for index in range(100) if index not in BAD]
    assert sorted(index for _, index in listed(run)) == BAD


def test_a_sample_that_is_drawn_many_times_counts_once(workspace):
    (reads := workspace.folder / "reads").touch()
    settings = {"steps": 2, "batching": IN_ORDER | {"shuffle": True}}
    workspace.run_in_process("reference", **guarded("Weighted", [], limit=0, **settings))
    draws = Counter(int(line.split()[0]) for line in reads.read_text().splitlines())
    run = workspace.run_in_process(**guarded("Weighted", [2], limit=1, **settings))

    assert sum(row["samples"] for row in run.metrics) == 48 - draws[2] < 46
    assert listed(run) == [(1, 2), (2, 2)]


@pytest.mark.usefixtures("ray_address")
@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("Noisy", {}),
        slow("Noisy", {"parallel": {"shard": True}}),
        slow("TwoPasses", {"data": {"workers": 1}}),
        slow("Noisy", {"guard": {"bad_samples": 10, "audit": 1}}),
    ],
)
def test_kills_stops_and_resizes_change_nothing(workspace, recipe, settings):
    run = workspace.job(**guarded(recipe, BAD, ranks=3, **settings)).run(
        Fault(action="kill", step=3, phase="forward", rank=1),
        Fault(action="resize", step=5, resize_to=2),
        Fault(action="stop", step=7),
    )
    run.resume(overrides=["ranks=1"])

    reference = workspace.run_in_process(**guarded(recipe, BAD))
    assert_same_bits(run, reference)
    assert listed(run) == listed(reference)


@pytest.mark.slow
@pytest.mark.usefixtures("ray_address")
def test_a_rank_that_is_catching_up_leaves_out_the_same_samples(workspace):
    recipe = "import gated, unreadable\nclass Gated(gated.Gate, unreadable.Noisy): pass"
    (workspace.folder / "both.py").write_text(recipe)
    (workspace.folder / "gate").write_text("5")
    settings = guarded("Noisy", BAD, checkpoint={"every": "never"}, recovery={"catch_up_above": 1})
    run = workspace.job(**settings | {"recipe": "both.py:Gated"}, ranks=1).run(
        Fault(action="resize", step=2, resize_to=2), Fault(action="kill", step=8, phase="reduce")
    )

    assert run.events("caught up")[0].facts["step"] > 3
    assert not any("gets their state again" in event.text for event in run.events("warning"))
    assert_same_bits(run, workspace.run_in_process(**settings))


@pytest.mark.slow
@pytest.mark.usefixtures("ray_address")
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (guarded("Plain", [24], params={"only_on_rank": 0}), "could load it afterwards"),
        (guarded("Plain", [24], params={"only_on_rank": 1}, batching=DYNAMIC), "drew different samples"),
        (guarded("Plain", [3, 47], limit=1, parallel={"shard": True}), "allows 1"),
    ],
)
def test_several_ranks_fail_together_and_lose_no_step(workspace, settings, message):
    run = workspace.job(**settings, ranks=2, recovery={"max_restarts": 0})
    with pytest.raises(RunError, match=message):
        run.run()
    assert max(run.saved_steps, default=0) == run.status.step
    assert all(index == 3 for _, index in listed(run))


@pytest.mark.slow
@pytest.mark.usefixtures("ray_address")
def test_under_ddp_a_step_with_no_sample_left_makes_no_update(workspace):
    run = workspace.job(**guarded("Plain", BAD, ranks=2, exact=False, steps=6)).run()

    assert [row["step"] for row in run.metrics if row["loss"] is None] == [5]


def test_with_compile_a_bad_sample_is_a_caveat(workspace):
    with torch.compiler.set_stance("force_eager"):
        run = workspace.run_in_process(**guarded("Plain", [50], compile=True, steps=3))

    assert run.status.caveats[0].startswith("bad samples give batches other shapes")
