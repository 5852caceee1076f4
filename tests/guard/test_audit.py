"""An audit finds the rank that computes wrongly, and keeps its result out of the weights."""

import pytest
import torch

from orchestrator import InputError, RunError
from orchestrator.comm.checksum import Checksum, weighted_sums
from orchestrator.protocol.faults import Fault
from orchestrator.trainer.audit_verdict import (
    Computation,
    NotDeterministic,
    Tie,
    WrongRanks,
    decide,
    is_audited,
)
from tests.features.plain import resize, stop
from tests.workspace import assert_same_bits, exhaustive, slow

AUDIT = {"guard": {"audit": 1}}
SHARDED = {"parallel": {"shard": True}}


# A rank first computes its neighbour's share of the six micro-batches. The passes after that are applied.
@pytest.mark.usefixtures("ray_address")
@pytest.mark.parametrize(
    ("recipe", "fault", "settings"),
    [
        ("FlipsLowestBit", {"rank": 1, "nth": 4}, {"ranks": 3}),
        slow("Flips", {"rank": 0, "lasts": True}, {"ranks": 3} | SHARDED),
        slow("Flips", {"rank": 0, "nth": 5}, {"ranks": 2}),
        slow("Flips", {"rank": 0, "nth": 7}, {"ranks": 1}),
        exhaustive("Flips", {"rank": 2, "lasts": True}, {"ranks": 3, "backend": "threads"}),
    ],
    ids=str,
)
def test_a_flipped_bit_is_caught_and_the_run_ends_on_the_unbroken_bits(
    workspace, unbroken, recipe, fault, settings
):
    run = workspace.job(recipe=f"guarded.py:{recipe}", params=fault, **AUDIT | settings).run()

    assert_same_bits(run, unbroken)
    (event,) = run.events("audit")
    assert f"Rank {fault['rank']} on {event.facts['node']} computed micro-batch " in event.text
    assert " of step 4 wrongly" in event.text
    assert (run.status.restarts, run.status.caveats) == (1, ())
    assert [each.facts["redone"] for each in run.events("recovered")] == [0]


@pytest.mark.slow
@pytest.mark.usefixtures("ray_address")
def test_without_an_audit_that_fault_changes_the_weights(workspace, unbroken):
    run = workspace.job(recipe="guarded.py:Flips", ranks=2).run()

    assert not torch.equal(run.weights()["0.weight"], unbroken.weights()["0.weight"])


@pytest.mark.slow
@pytest.mark.usefixtures("ray_address")
def test_the_others_finish_a_step_of_ones_own_without_the_wrong_rank(workspace):
    settings = {"evaluate": None, "params": {"noisy": True}}
    run = workspace.job(recipe="guarded.py:FlippingGan", ranks=3, **AUDIT | settings).run()

    assert_same_bits(run, workspace.run_in_process(recipe="own_steps.py:Gan", **settings))
    assert [event.facts["rank"] for event in run.events("audit")] == [1]
    assert not run.events("warning")


@pytest.mark.slow
def test_the_node_of_a_wrong_rank_is_left(workspace, nodes, unbroken):
    everyone = {nodes.add(), nodes.add(), nodes.add()}
    settings = {"ranks": {"min": 2, "max": 3}, "resources": {"custom": {nodes.resource: 1}}}
    run = workspace.job(
        recipe="guarded.py:Flips", params={"rank": 1}, steps=120, evaluate=None, **AUDIT | settings
    )
    with workspace.slowed_down():
        process = workspace.start("run", run.job, "--address", nodes.address, faults=[resize(1, 3)])
        run.wait_for(lambda status: status.restarts and status.step > 15)
        assert (len(run.status.ranks), nodes.free_slots()) == (2, 1)
        nodes.add()
        run.wait_for(lambda status: len(status.ranks) == 3)
        assert nodes.free_slots() == 1

    assert process.wait() == 0
    (event,) = run.events("audit")
    assert event.facts["node_id"] in everyone
    assert "The run now avoids that node." in event.text


@pytest.mark.slow
@pytest.mark.usefixtures("ray_address")
def test_two_ranks_cannot_settle_a_lasting_fault_and_apply_nothing(workspace, unbroken):
    run = workspace.job(recipe="guarded.py:Flips", params={"lasts": True}, ranks=2, **AUDIT)

    with pytest.raises(RunError, match=r"At step 4, the two ranks disagree.*three or more ranks"):
        run.run()

    assert run.saved_steps[-1] == 3
    assert_same_bits(run.resume(overrides=["ranks=3"]), unbroken)


@pytest.mark.slow
@pytest.mark.usefixtures("ray_address")
@pytest.mark.parametrize(
    "settings", [{"recovery": {"catch_up_above": 1}}, SHARDED | {"data": {"workers": 1}}], ids=str
)
def test_audits_blame_no_one_for_a_kill_a_resize_or_a_stop(workspace, unbroken, settings):
    run = workspace.job(ranks=2, **AUDIT | settings)
    run.run(resize(2, 4), Fault(action="kill", step=6, phase="exchange", rank=1), stop(9)).resume()

    assert_same_bits(run, unbroken)
    assert (run.events("audit"), run.status.caveats) == ([], ())


def test_a_recipe_that_is_not_deterministic_is_called_that(workspace):
    run = workspace.run_in_process(recipe="guarded.py:Unseeded", **AUDIT)

    assert run.status.caveats[0].startswith("the recipe is not deterministic")
    assert (run.status.restarts, run.events("audit"), len(run.events("warning"))) == (0, [], 1)


@pytest.mark.slow
@pytest.mark.usefixtures("ray_address")
def test_on_three_ranks_too_and_with_exact_true_it_fails(workspace):
    with pytest.raises(InputError, match="of step 1 found that the recipe is not deterministic"):
        workspace.job(recipe="guarded.py:Unseeded", ranks=3, exact=True, **AUDIT).run()


@pytest.mark.parametrize(
    ("ranks", "micro_batches", "verdict"),
    [
        (3, ["1a 0a 2a", "2b 1x 0b"], WrongRanks({1: 1})),
        (3, ["1x 0a 2a", "2b 1y 0b"], WrongRanks({1: 0})),
        (5, ["1x 0a 2a", "4x 3b 0b"], WrongRanks({1: 0, 4: 1})),
        (3, ["1x 0a 2a", "2x 1b 0b"], NotDeterministic(0)),
        (3, ["1a 0a 2a", "2x 1y 0z"], NotDeterministic(1)),
        (4, ["1x 0y 2a 1z 0w 2a"], WrongRanks({0: 0, 1: 0})),
        (1, ["0x 0a 0a", "0b 0x 0b"], NotDeterministic(0)),
        (2, ["1x 0a 1a 0a"], WrongRanks({1: 0})),
        (2, ["1x 0a 1y 0a"], WrongRanks({1: 0})),
        (2, ["1x 0a 1x 0a"], Tie(0)),
        (2, ["1x 0x 1a 0a"], NotDeterministic(0)),
        (1, ["0x 0a 0a"], WrongRanks({0: 0})),
        (1, ["0x 0y 0z"], NotDeterministic(0)),
    ],
    ids=str,
)
def test_the_majority_decides(ranks, micro_batches, verdict):
    """Each word is a rank and what it found."""
    computations = [[Computation(int(rank), found) for rank, found in each.split()] for each in micro_batches]

    assert decide(computations, ranks) == verdict


@pytest.mark.parametrize(("share", "steps"), [(0, []), (0.01, [1, 101, 201]), (1, list(range(1, 301)))])
def test_audits_are_spread_evenly(share, steps):
    assert [step for step in range(1, 301) if is_audited(step, share)] == steps


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.complex64], ids=str)
@pytest.mark.parametrize(
    "checksum",
    [
        lambda each: int(Checksum().add({"weight": each, "unused": None})),
        lambda each: int(weighted_sums(each)),
    ],
    ids=["on a CPU", "as on a GPU"],
)
def test_a_checksum_shows_any_bit_and_any_move(dtype, checksum):
    gradient = torch.arange(1.0, 19).view(3, 6).to(dtype)
    wrong = [-gradient, gradient.roll(1, 0), gradient.flip(1)]
    for bit in range(8 * dtype.itemsize):
        wrong.append(gradient.clone())
        wrong[-1].view(-1).view(torch.uint8)[bit // 8] ^= 1 << bit % 8

    assert checksum(gradient.T) == checksum(gradient.T.contiguous())
    assert checksum(gradient) not in set(map(checksum, wrong))


@pytest.mark.parametrize(
    ("recipe", "sound"), [("WrongBuffer", "toys.py:Noisy"), ("WrongRows", "own_steps.py:InfoNce")]
)
def test_buffers_and_the_first_passes_of_a_whole_loss_are_audited_too(workspace, recipe, sound):
    run = workspace.run_in_process(
        "run", recipe=f"guarded.py:{recipe}", params={"rank": 0, "nth": 7}, evaluate=None, **AUDIT
    )

    assert len(run.events("audit")) == 1
    assert_same_bits(run, workspace.run_in_process(recipe=sound, evaluate=None))


@pytest.mark.slow
@pytest.mark.usefixtures("ray_address")
@pytest.mark.parametrize(
    ("ranks", "message", "saved"), [(3, "an audit outvoted it", 7), (2, "their weights differ", 4)]
)
def test_a_replica_that_has_gone_wrong_is_never_saved(workspace, unbroken, ranks, message, saved):
    run = workspace.job(recipe="guarded.py:WrongWeights", ranks=ranks, recovery={"max_restarts": 0}, **AUDIT)

    with pytest.raises(RunError, match=message):
        run.run()

    assert (run.saved_steps[-1], run.status.caveats) == (saved, ())
    assert_same_bits(run.resume(), unbroken)
