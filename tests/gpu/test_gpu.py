"""GPT-2 small in bf16. Like a user's run, each has its own embedded Ray, which forks no workers."""

import shutil
from pathlib import Path

import pytest
import torch

from orchestrator.protocol.faults import Fault
from tests.workspace import JOB, Workspace, assert_same_bits

GPUS = torch.cuda.device_count()
pytestmark = [pytest.mark.skipif(not GPUS, reason="needs a GPU"), pytest.mark.slow]
needs_two = pytest.mark.skipif(GPUS < 2, reason="NCCL needs a GPU for each rank")
SETTINGS = {
    "recipe": "gpt.py:Gpt",
    "steps": 8,
    "precision": "bf16",
    "exact": True,
    "batching": {"kind": "micro-batch", "size": 12, "micro_size": 2},
    "schedule": {"kind": "cosine", "initial_lr": 3e-4, "warmup_steps": 2},
    "checkpoint": {"every": 4, "keep": 1},
    "evaluate": None,
}


def train(workspace, *faults, name="run", ranks=1, gpus=0.3, **settings):
    shutil.copy(Path(__file__).with_name("gpt.py"), workspace.folder)
    run = workspace.job(name, **SETTINGS | {"ranks": ranks, "resources": {"gpus": gpus}} | settings)
    assert workspace.start("run", run.job, faults=faults).wait() == 0
    assert run.status.caveats == ()
    return run


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(Workspace(tmp_path_factory.mktemp("gpu")))


def sources(run):
    return [event.facts["source"] for event in run.events("attempt")]


def test_an_audit_blames_no_rank_and_a_step_replays(workspace, unbroken):
    run = train(workspace, ranks=2, guard={"audit": 1})
    assert run.status.restarts == 0
    assert workspace.cli("diff", run.path, unbroken.path).returncode == 0
    assert "bit for bit" in workspace.cli("replay", run.path, "--step", 3, "--set", "ranks=1").stdout


def test_a_resume(workspace, unbroken):
    assert train(workspace, Fault(action="stop", step=3)).status.step == 3
    run = train(workspace)
    assert sources(run) == ["first weights", "checkpoint"]
    assert_same_bits(run, unbroken)


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_that_share_a_card_with_a_kill(workspace, unbroken, ranks):
    kill = Fault(action="kill", rank=1, step=3, phase="reduce")
    run = train(workspace, kill, Fault(action="wait_for_all_workers", step=5), ranks=ranks)
    assert set(sources(run)[1:]) == {"memory"}
    assert_same_bits(run, unbroken)


@needs_two
@pytest.mark.parametrize("action", ["kill", "freeze"])
def test_a_survivor_leaves_an_nccl_group(workspace, unbroken, action):
    fault = Fault(action=action, rank=1, step=3, phase="exchange")
    run = train(workspace, fault, Fault(action="wait_for_all_workers", step=5), ranks=2, gpus=1)
    assert set(sources(run)[1:]) == {"memory"}
    assert_same_bits(run, unbroken)


@needs_two
def test_a_sharded_rank_leaves_its_nccl_groups(workspace):
    sharded = {"ranks": 2, "gpus": 1, "exact": "auto", "parallel": {"shard": True}}
    sharded["recovery"] = {"copy_every": 1}
    run = train(workspace, Fault(action="kill", rank=1, step=6, phase="forward"), **sharded)
    assert set(sources(run)[1:]) == {"memory"}
    expected = [row["loss"] for row in train(workspace, name="unbroken", **sharded).metrics]
    assert [row["loss"] for row in run.metrics] == pytest.approx(expected, rel=1e-2)


@needs_two
@pytest.mark.parametrize("action", ["kill", "freeze"])
def test_a_peer_is_lost_while_buckets_are_under_way(workspace, unbroken, action):
    fault = Fault(action=action, rank=1, step=3, phase="reduce")
    run = train(workspace, fault, Fault(action="wait_for_all_workers", step=5), ranks=2, gpus=1)
    assert set(sources(run)[1:]) == {"memory"}
    assert_same_bits(run, unbroken)


@needs_two
def test_the_fused_optimizer_has_the_same_bits_on_shards(workspace, unbroken):
    assert_same_bits(train(workspace, ranks=2, gpus=1, parallel={"shard": True}), unbroken)


def test_the_optimizer_is_fused_by_default(workspace, unbroken):
    optimizer = JOB["optimizer"] | {"fused": True}
    assert_same_bits(train(workspace, optimizer=optimizer), unbroken)


@needs_two
@pytest.mark.parametrize("parallel", [None, {"shard": True}])
def test_only_the_rank_that_hangs_is_found_stalled(workspace, parallel):
    hang = Fault(action="hang", rank=1, step=3, phase="forward")
    run = train(workspace, hang, ranks=2, gpus=1, parallel=parallel, recovery={"stall_timeout": "20s"})
    assert [event.text[:6] for event in run.folder.events() if "it stalled" in event.text] == ["Rank 1"]
