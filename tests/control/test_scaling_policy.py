"""`ScalingPolicy` with a worker group, but with no controller."""

import pytest

from orchestrator.api.launch_requests import to_start
from orchestrator.control.scaling import ScalingPolicy
from orchestrator.control.worker_group import WorkerGroup
from orchestrator.process import ProcessId
from orchestrator.protocol.messages import Hello
from orchestrator.runs.records import Status
from orchestrator.spec import load_job
from tests.control.fakes import RECIPE_JOB


class FakeJournal:
    def __init__(self):
        self.status, self.texts = Status(name="run", path="run"), []

    def update(self, **changes):
        self.status = self.status.model_copy(update=changes)

    def event(self, kind, text, **facts):
        self.texts.append(text)


@pytest.fixture
def make(cluster, monkeypatch):
    monkeypatch.chdir(cluster.folder)

    def make(**settings):
        request = to_start(load_job({"name": "run"} | RECIPE_JOB | settings))
        group = WorkerGroup(cluster.backend, request.build(None), print, lambda *_: cluster.server)
        return ScalingPolicy(group, request.job, journal := FakeJournal()), group, journal

    return make


def connect(*workers, ready=True, node="node"):
    for worker in workers:
        process = ProcessId(host="node", pid_space="fake", pid=worker.number, started_s=0)
        worker.hello, worker.ready = Hello(process=process, node=node, spool="no-spool"), ready


def test_a_new_group_waits_for_its_minimum_and_for_workers_that_have_connected(make):
    policy, group, _ = make(ranks={"min": 2, "max": 4})
    policy.replenish()
    first, second, third, _ = group.workers

    connect(first)
    assert policy.select_members() == []
    connect(second)
    assert policy.select_members() == [first, second]
    connect(third, ready=False)
    assert policy.select_members() == []


def test_a_worker_that_holds_state_goes_on_below_the_minimum(make):
    policy, group, _ = make(ranks={"min": 2, "max": 2})
    policy.replenish()
    connect(survivor := group.workers[1])
    survivor.holds_state = True

    assert policy.select_members() == [survivor]


def test_a_layout_that_builds_its_model_anew_waits_a_while_for_all_workers(make, cluster):
    policy, group, _ = make(ranks={"min": 1, "max": 2}, exact=False)
    policy.replenish()
    connect(group.workers[0])

    assert policy.select_members() == []
    cluster.clock.now = 11
    assert policy.select_members() == group.workers[:1]


def test_shrinking_keeps_the_workers_that_hold_state(make):
    policy, group, _ = make(ranks=3)
    policy.replenish()
    connect(*group.workers)
    holder = group.workers[2]
    holder.holds_state = True

    policy.resize(1)
    policy.adjust()

    assert group.workers == [holder]


def test_a_replacement_starts_after_the_back_off_in_the_free_slot(make, cluster):
    policy, group, _ = make(ranks=3)
    policy.replenish()
    group.stop_worker(group.workers[1])

    policy.back_off(4)
    policy.replenish()
    assert [worker.number for worker in group.workers] == [1, 3]
    cluster.clock.now = 4
    policy.replenish()
    assert [worker.number for worker in group.workers] == [1, 4, 3]


def test_workers_that_are_not_placed_for_a_minute_mean_a_lack_of_capacity(make, cluster):
    policy, _, _ = make(ranks={"min": 2, "max": 2})
    policy.replenish()

    cluster.clock.now = 59
    assert not policy.lacks_capacity
    cluster.clock.now = 61
    assert policy.lacks_capacity


def test_other_work_is_blamed_once_and_only_after_a_while(make, cluster):
    policy, _, journal = make(ranks=2)
    cluster.backend.fits_now = lambda ranks: False

    assert not policy.poll_capacity() and journal.texts == []
    cluster.clock.now = 4
    assert not policy.poll_capacity() and not policy.poll_capacity()
    assert journal.texts == ["Waiting for 2 ranks: other work is using the cluster. It is fake."]


@pytest.mark.parametrize("sharing", [{"parallel": {"tensor": 2}}, {"ranks_per_node": 2}])
def test_a_replacement_waits_for_the_room_that_it_must_share(make, cluster, sharing):
    policy, group, _ = make(ranks=2, **sharing)
    policy.replenish()
    connect(*group.workers)
    survivor, failed = group.workers
    survivor.holds_state = failed.only_saves = True

    policy.adjust()
    assert (group.workers, policy.expects_more) == ([survivor], True)
    list(group.poll())  # The worker that failed has exited.
    policy.adjust()

    assert len(group.workers) == len(cluster.backend.held) == 2


def test_a_replacement_on_another_node_than_its_tensor_group_is_started_again(make):
    policy, group, _ = make(ranks=2, parallel={"tensor": 2})
    policy.replenish()
    misplaced, survivor = group.workers
    connect(survivor)
    survivor.holds_state = True
    connect(misplaced, ready=False, node="another")

    policy.adjust()

    replacement = group.workers[0]
    assert replacement is not misplaced
    connect(replacement)
    policy.adjust()
    assert policy.select_members() == [replacement, survivor]
