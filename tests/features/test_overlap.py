"""The gradient sum overlaps the last backward pass, and that changes no bit."""

import contextlib
import importlib
import threading

import pytest
import torch

from orchestrator.comm import reducer
from orchestrator.data.loader import Loader
from orchestrator.errors import RunError
from orchestrator.layouts.replicated import ReplicatedLayout
from orchestrator.model import determinism
from orchestrator.model.builder import build
from orchestrator.model.runner import PassFunction
from orchestrator.protocol.client import Superseded
from orchestrator.protocol.faults import Fault
from orchestrator.protocol.messages import Prepare
from orchestrator.spec import Job
from orchestrator.trainer.step import StepRunner
from orchestrator.trainer.worker_state import WorkerState
from tests.groups import ThreadRanks
from tests.workspace import ROOT, assert_same_bits, slow

STEPS = 7  # The fifth ends an epoch with one micro-batch, which leaves the other ranks none.
SIZES = {"size": 24, "micro_size": 4}


@pytest.fixture
def recipes(monkeypatch):
    """The recipes, with buckets so small that a narrow model fills several."""
    monkeypatch.setattr(reducer, "_LEAST_BUCKET_BYTES", 1024)
    monkeypatch.setattr(reducer, "_LEAST_MESSAGE_BYTES", 1)
    monkeypatch.syspath_prepend(ROOT / "tests/recipes")
    return importlib.import_module("overlapping")


class Rank:
    """Sums gradients as a rank does, and applies none of them."""

    def __init__(self, recipe_class, **settings):
        job = {"name": "any", "recipe": "any.py:Any", "steps": STEPS, "params": {"width": 16}}
        job |= {"batching": {"kind": "micro-batch", **SIZES}} | settings
        built = build(Job.model_validate(job), recipe_class, 0, 1)
        layout, order = ReplicatedLayout(None, built.device), Prepare(plan=None, horizon=STEPS)
        self.worker = WorkerState(built, layout, Loader(built, 1), None, None, order)
        self.recipe, self.model = built.recipe, built.model
        self.is_strict = False
        self.sums = []
        self.started_early = []  # For each pass, the buckets that were started before it reached the inputs.

    def run(self, attempt):
        state, started, in_background = self.worker.train_state, [], attempt.group.in_background
        attempt.group.in_background = lambda *work: (started.append(work), in_background(*work))
        self.model.first.weight.register_hook(lambda _: self.started_early.append(len(started)))
        passes, position = self.worker.passes(attempt), state.progress.position
        passes._determinism._is_strict = self.is_strict
        function = PassFunction(lambda model, batch, _: self.recipe.loss(model, batch), "loss")
        function = function._replace(wants_norms=state.batcher.wants_norms)
        for step in range(STEPS):
            state.advance(step=step)
            state.runner.drop_gradients()
            started.clear()
            step_batch = state.batcher.next_batch(position)
            result, position = passes.sum_gradients(step_batch, step, function, 1.0), step_batch.after
            gradients = [p.grad if p.grad is None else p.grad.tolist() for p in self.model.parameters()]
            self.sums.append((gradients, float(result.norm), result.squared_norms))


def run_ranks(ranks):
    ThreadRanks(len(ranks)).run(lambda attempt: ranks[attempt.group.rank].run(attempt))
    return ranks


@pytest.mark.parametrize(
    ("name", "size", "redone_steps"),
    [
        ("Layers", 2, 0),
        ("Layers", 5, 0),
        ("Masked", 3, 0),
        ("Reentrant", 3, 0),
        ("Branching", 3, 1),
        ("ReentrantLater", 3, 1),
        ("EditsLater", 3, 1),
    ],
)
def test_the_bits_are_those_of_one_rank(recipes, name, size, redone_steps):
    (alone,) = run_ranks([Rank(getattr(recipes, name))])
    ranks = run_ranks([Rank(getattr(recipes, name)) for _ in range(size)])
    assert all(rank.sums == alone.sums for rank in ranks)
    assert sum(rank.recipe.passes for rank in ranks) == alone.recipe.passes + 6 * redone_steps
    assert not any(alone.started_early)
    assert any(any(rank.started_early) for rank in ranks) == (name != "Reentrant")


def test_all_early_buckets_start_within_the_last_pass_in_spite_of_an_unused_parameter(recipes):
    rank, _ = run_ranks([Rank(recipes.Layers) for _ in range(2)])
    assert rank.started_early[:9] == [0, 0, 0, 0, 0, 3, 0, 0, 3]
    assert rank.model.spare.weight.grad is None


def test_each_micro_batch_still_has_its_norm(recipes):
    adaptive = {"batching": {"kind": "adaptive", "max_size": 48, **SIZES}}
    (alone,) = run_ranks([Rank(recipes.Layers, **adaptive)])
    rank, _ = run_ranks([Rank(recipes.Layers, **adaptive) for _ in range(2)])
    assert rank.sums == alone.sums
    assert any(rank.started_early)
    assert len(rank.sums[1][2]) == 6


def test_a_pass_that_is_tried_again_with_other_kernels_spoils_what_it_has_sent(recipes, monkeypatch):
    monkeypatch.setattr(determinism, "_deterministic", lambda **_: contextlib.nullcontext())
    (alone,) = run_ranks([Rank(recipes.Layers)])
    ranks = [Rank(recipes.LacksAKernel) for _ in range(6)]
    for rank in ranks:
        rank.is_strict = True
    assert all(rank.sums == alone.sums and rank.recipe.has_refused for rank in run_ranks(ranks))
    assert ranks[0].recipe.passes == STEPS + 2


def test_a_loss_that_is_not_finite_is_refused_on_every_rank(recipes):
    ranks = [Rank(recipes.Diverges) for _ in range(2)]

    def work(attempt):
        worker = ranks[attempt.group.rank].worker
        state, runner = worker.train_state, StepRunner(worker, worker.passes(attempt), attempt, 1)
        for _ in range(2):
            runner.step(state.batcher.next_batch(state.progress.position))
        with pytest.raises(RunError, match="The loss is inf at step 3"):
            runner.step(state.batcher.next_batch(state.progress.position))

    ThreadRanks(2).run(work)


def test_a_new_order_frees_a_rank_whose_background_waits_for_a_silent_peer():
    ranks, has_begun, done = ThreadRanks(2), threading.Event(), []

    def work(attempt):
        group, cpu = attempt.group, torch.device("cpu")
        if group.rank == 1:
            assert has_begun.wait(120)
            ranks.end_order()
            return
        group.in_background(lambda: (has_begun.set(), group.all_gather(torch.zeros(2))), cpu)
        group.in_background(lambda: done.append("the second"), cpu)
        with pytest.raises(Superseded):
            group.gather(None)
        group._background._executor.shutdown()  # This returns only once the thread has ended.

    ranks.run(work)
    assert not done


@pytest.mark.parametrize(
    ("recipe", "action"), [("Branching", "kill"), slow("Branching", "freeze"), slow("OwnStep", "kill")]
)
def test_a_rank_is_lost_while_buckets_are_under_way(workspace, ray_address, recipe, action):
    settings = {"recipe": f"overlapping.py:{recipe}", "steps": 5, "evaluate": None}
    settings |= {
        "checkpoint": {"every": "never"},
        "recovery": {"heartbeat_timeout": "3s" if action == "freeze" else "60s"},
    }
    fault = Fault(action=action, rank=1, step=2, phase="reduce")
    run = workspace.job(ranks=3, **settings).run(fault)
    assert [event.facts["source"] for event in run.events("attempt")][:2] == ["first weights", "memory"]
    assert_same_bits(run, workspace.run_in_process(**settings))
