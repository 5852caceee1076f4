"""What the controller does with a rank that an audit has outvoted."""

import pytest

from orchestrator import RunError
from orchestrator.backends import Capacity
from orchestrator.errors import WrongResult
from orchestrator.spec import load_job
from orchestrator.worker.runtime import describe_error

JOB = load_job({"name": "a", "recipe": "a:A", "steps": 1}).job


def outvote(worker):
    failed = describe_error(WrongResult(f"micro-batch 1 of step {worker.step + 1}"), JOB)
    facts = {"attempt": worker.order.attempt, "step": worker.step, "stays_to_save": True}
    worker.send(failed.model_copy(update=facts))
    worker.order = None


@pytest.mark.parametrize("share", [1, 0.5])
def test_the_rank_is_replaced_and_its_node_avoided(cluster, share):
    cluster.at_step(7, lambda: outvote(cluster.rank(1)))

    status = cluster.run(guard={"audit": share})

    assert (status.state, status.restarts, cluster.backend.avoided) == ("succeeded", 1, {"node-2"})
    assert [ranks for ranks, _, _ in cluster.starts] == [2, 1, 2]
    assert "computed micro-batch 1 of step 8 wrongly" in cluster.events("audit")[0].text
    assert ["not all of its steps were audited" in each for each in status.caveats] == [True] * (share < 1)


def test_another_rank_on_that_node_leaves_too(cluster):
    cluster.at_step(7, lambda: cluster.backend.avoid(cluster.rank(0).node))

    status = cluster.run(guard={"audit": 1})

    assert (status.state, status.restarts) == ("succeeded", 0)
    assert "is on a node that has computed wrongly" in cluster.events("preemption")[0].text


def test_a_second_rank_outvoted_at_the_same_step_points_to_the_recipe(cluster):
    def outvote_whoever_trains():
        for worker in cluster.running:
            if worker.order and worker.step == 7 and not worker.order.only_to_save:
                return outvote(worker)
        return None

    cluster.at_step(7, lambda: outvote(cluster.rank(1)))
    cluster.when(lambda: len(cluster.starts) == 2, outvote_whoever_trains)

    with pytest.raises(RunError, match="suspect the recipe"):
        cluster.run(guard={"audit": 1})


def test_an_avoided_node_counts_for_no_ranks():
    capacity = Capacity(5, "", {"a": 2, "b": 3}).without({"a", "gone"})

    assert (capacity.ranks, capacity.nodes, capacity.avoided) == (3, {"b": 3}, {"a"})
