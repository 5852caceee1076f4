"""A module gives the same bits whatever happens to its ranks, and runs in every layout."""

import pytest
import torch

from orchestrator.protocol.faults import Fault
from tests.workspace import assert_same_bits, exhaustive

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ray_address")]

ONE_CORE_FOR_ALL = {"cpus": 0.1}


def kill(rank, step, phase, **more):
    return Fault(action="kill", rank=rank, step=step, phase=phase, **more)


# An epoch ends with step 4 and step 8, and a checkpoint with step 3 and step 6.
@pytest.mark.parametrize(
    ("style", "faults"),
    [
        ("Classifier", [kill(0, 4, "evaluate"), Fault(action="resize", step=6, resize_to=3)]),
        ("Regressor", [kill(1, 5, "forward"), Fault(action="wait_for_all_workers", step=7)]),
        ("Gan", [kill(0, 2, "reduce", call=2), Fault(action="wait_for_all_workers", step=5)]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_run_heals_on_the_same_bits(job_for, style, faults):
    run = job_for(style, noisy=True, ranks=2, resources=ONE_CORE_FOR_ALL).run(*faults)

    assert_same_bits(run, job_for(style, "unbroken", noisy=True).run(in_process=True))
    assert {event.facts["source"] for event in run.events("attempt")[1:]} == {"memory"}


@pytest.mark.parametrize("parallel", [{"pipeline": 2}, exhaustive({"shard": True})], ids=str)
def test_automatic_optimization_runs_on_a_split_model_and_resumes_on_one_rank(job_for, parallel):
    run = job_for("Deep", ranks=2, resources=ONE_CORE_FOR_ALL, evaluate={"every": 2}, parallel=parallel)
    run.run(Fault(action="stop", step=3))
    run.resume(overrides=["ranks=1", "parallel=null"], in_process=True)

    reference = job_for("Deep", "alone", evaluate={"every": 2}).run(in_process=True)
    torch.testing.assert_close(run.weights(), reference.weights())
    assert run.metrics == [pytest.approx(row, rel=1e-4) for row in reference.metrics]
    assert {"error_epoch", "eval/val_error"} <= run.metrics[-1].keys()


@pytest.mark.parametrize("style", ["Classifier", "Gan"])
def test_audits_and_skipped_steps_change_no_bit_on_more_ranks(job_for, style):
    run = job_for(
        style, noisy=True, ranks=2, resources=ONE_CORE_FOR_ALL, guard={"audit": 1}, skip_steps=[1, 4]
    )
    run.run(Fault(action="stop", step=3)).resume()

    assert_same_bits(run, job_for(style, "alone", noisy=True, skip_steps=[1, 4]).run(in_process=True))
    assert [row["step"] for row in run.metrics if row["loss"] is None] == [1, 4]
    assert (run.status.restarts, run.status.caveats) == (0, ())
