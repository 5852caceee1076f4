"""A fingerprint changes with anything that a step computed, and with nothing that happened to the run."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.protocol.faults import Fault
from orchestrator.runs.fingerprints import Fingerprint, differing_micro_batches
from orchestrator.runs.rows import StepRow, decode_row
from orchestrator.runs.skips import Skip


def fingerprint(losses=((0.5, 4), (0.25, 4)), norm=1.5, lr=0.1, is_skipped=False):
    made = Fingerprint()
    made.add_backward(losses, 0.375, norm)
    made.add_update(lr, is_skipped=is_skipped)
    return str(made)


def fingerprints(run):
    return [row.fingerprint for row in run.folder.steps()]


def test_stored_fingerprints_keep_their_meaning():
    assert fingerprint() == "15c942a56b6f:09ce31cb"


@pytest.mark.parametrize(
    "change",
    [
        {"losses": [(0.5, 4), (math.nextafter(0.25, 1), 4)]},
        {"losses": [(0.5, 4), (0.25, 3)]},
        {"losses": [(0.25, 4), (0.5, 4)]},
        {"norm": math.nextafter(1.5, 2)},
        {"lr": 0.2},
        {"is_skipped": True},
    ],
    ids=str,
)
def test_the_least_change_shows(change):
    assert fingerprint(**change).partition(":")[0] != fingerprint().partition(":")[0]


@given(st.integers(1, 2000), st.data())
def test_a_changed_micro_batch_is_named_with_few_others(count, data):
    changed = data.draw(st.integers(0, count - 1))
    one = fingerprint([(1.0, 4)] * count)
    other = fingerprint([(1.0 + (number == changed), 4) for number in range(count)])

    named = differing_micro_batches(one, other, count)

    assert changed in named
    assert len(named) <= math.ceil(count / 64)
    assert len(one) <= 269


def test_a_row_keeps_its_fingerprint_and_skips_apart_from_its_metrics():
    skip = Skip(step=1, reason="bad_sample", sample="7", detail="ValueError: no image")
    row = StepRow({"step": 1, "loss": 0.5}, fingerprint=fingerprint(), skips=(skip,))

    assert decode_row(row.encode().encode()) == row


@pytest.mark.usefixtures("ray_address")
def test_a_sharded_run_with_a_kill_has_the_fingerprints_of_one_process(workspace, unbroken):
    run = workspace.job(ranks=3, parallel={"shard": True}).run(Fault(action="kill", step=5, phase="reduce"))

    assert fingerprints(run) == fingerprints(unbroken)
    assert len(set(filter(None, fingerprints(run)))) == 12
