"""Jobs that follow the cluster. Each test's ranks need a resource that only its own nodes have."""

import contextlib
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
import ray

import orchestrator
from orchestrator.cluster.embedded import embedded_node
from tests.lab import assert_same_bits, wait_until


class Nodes:
    def __init__(self, address):
        self.address, self.resource, self._stacks = address, f"slot-{uuid.uuid4().hex[:8]}", {}

    def add(self, slots=1):
        before, stack = set(self._ids()), contextlib.ExitStack()
        settings = {"gcs_address": self.address, "num_cpus": slots, "resources": {self.resource: slots}}
        stack.enter_context(embedded_node({}, settings))()
        (node,) = wait_until(lambda: set(self._ids()) - before)
        self._stacks[node] = stack
        return node

    def kill(self, node):
        self._stacks.pop(node).close()

    def drain(self, node):
        words = ["--address", self.address, "--node-id", node, "--reason", "DRAIN_NODE_REASON_PREEMPTION"]
        command = [Path(sys.executable).with_name("ray"), "drain-node", *words, "--reason-message", "a test"]
        subprocess.run(command, check=True)

    def free_slots(self):
        return ray.available_resources().get(self.resource, 0)

    def close(self):
        for node in list(self._stacks):
            self.kill(node)

    def _ids(self):
        return [node["NodeID"] for node in ray.nodes() if self.resource in node["Resources"]]


@pytest.fixture
def nodes(ray_address):
    with contextlib.closing(Nodes(ray_address)) as nodes:
        yield nodes


def start(lab, nodes, name="run", **settings):
    run = lab.job(
        name, steps=400, checkpoint={"every": 100}, resources={"custom": {nodes.resource: 1}}, **settings
    )
    return run, lab.start("run", run.job, "--address", nodes.address)


def trains_on(run, ranks):
    step = run.wait_for(lambda status: len(status.ranks) == ranks).step
    run.wait_for(lambda status: status.step > step)


def test_a_job_grows_and_shrinks_with_the_cluster(lab, nodes, long_unbroken):
    with lab.holding():
        first = nodes.add()
        run, process = start(lab, nodes, ranks={"min": 1, "max": 3})
        trains_on(run, 1)
        nodes.add()
        trains_on(run, 2)
        nodes.kill(first)
        trains_on(run, 1)

    assert process.wait() == 0
    assert [event.facts["source"] for event in run.events("attempt")] == ["first weights", "memory", "memory"]
    assert_same_bits(run, long_unbroken)


def test_below_its_minimum_a_job_saves_and_waits_holding_nothing(lab, nodes, long_unbroken):
    with lab.holding():
        nodes.add()
        run, process = start(lab, nodes, ranks={"min": 2, "max": 3})
        reason = run.wait_for(lambda status: status.reason).reason
        assert "Waiting for 2 ranks: the cluster has room for 1" in reason
        assert nodes.free_slots() == 1
        second = nodes.add()
        trains_on(run, 2)

        nodes.kill(second)
        status = run.wait_for(lambda status: status.state == "pending")
        assert status.checkpoint == status.step
        wait_until(lambda: nodes.free_slots() == 1)
        nodes.add()
        trains_on(run, 2)

    assert process.wait() == 0
    assert_same_bits(run, long_unbroken)


def test_a_draining_node_loses_nothing_and_costs_no_restart(lab, nodes, long_unbroken):
    with lab.holding():
        doomed, _ = nodes.add(), nodes.add()
        run, process = start(lab, nodes, ranks={"min": 1, "max": 2}, recovery={"max_restarts": 0})
        trains_on(run, 2)
        nodes.drain(doomed)
        trains_on(run, 1)

    assert process.wait() == 0
    assert "draining" in run.events("preemption")[0].text
    assert (run.status.restarts, run.events("failure")) == (0, [])
    assert_same_bits(run, long_unbroken)


def test_jobs_that_fit_only_one_at_a_time_take_turns(lab, nodes):
    nodes.add(slots=3)

    started = [start(lab, nodes, name, ranks=2, backend="threads") for name in ("one", "two", "three")]

    assert [process.wait() for _, process in started] == [0, 0, 0]
    assert [run.status.step for run, _ in started] == [400, 400, 400]


def test_resize_and_stop_from_another_shell(lab, ray_address, long_unbroken):
    run = lab.job(ranks=2, steps=400, checkpoint={"every": 100})
    with lab.holding():
        process = lab.start("run", run.job, "--address", ray_address)
        trains_on(run, 2)
        for ranks in (1, 3):
            assert lab.cli("resize", "run", ranks).returncode == 0
            trains_on(run, ranks)
        with pytest.raises(orchestrator.InputError, match="at most 6, not 7 ranks"):
            orchestrator.resize(run.path, 7)

        assert "stopped at step" in lab.cli("stop", "run").stdout
        assert (run.status.state, process.wait()) == ("stopped", 0)

    assert lab.cli("resize", "run", 2).returncode == 2
    assert run.status.restarts == 0
    assert_same_bits(run.resume(in_process=True), long_unbroken)
