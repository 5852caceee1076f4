"""Whatever happens to a save or to its files, the run goes on from the last good one."""

import errno
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import orchestrator
from orchestrator import RunError
from orchestrator.protocol.faults import Fault
from orchestrator.store import LocalStore
from tests.workspace import assert_same_bits, wait_until


def folder_of(run, step):
    return next(Path(c.path) for c in orchestrator.checkpoints(run.path) if c.step == step)


def flip(file, at):
    data = bytearray(file.read_bytes())
    data[at] ^= 1
    file.write_bytes(data)


def cut(file, keep):
    file.write_bytes(file.read_bytes()[:keep])


DAMAGE = {
    "a bit in a tensor": lambda folder: flip(folder / "rank-0.safetensors", -5),
    "a bit in the header": lambda folder: flip(folder / "rank-0.safetensors", 20),
    "a bit in the manifest": lambda folder: flip(folder / "manifest.json", 200),
    "a truncated file": lambda folder: cut(folder / "rank-0.safetensors", -1),
    "a truncated manifest": lambda folder: cut(folder / "manifest.json", 100),
    "a missing file": lambda folder: (folder / "rank-0.safetensors").unlink(),
    "a missing folder": shutil.rmtree,
}


@pytest.fixture
def stopped(workspace):
    return workspace.job().run(Fault(action="stop", step=9), in_process=True)


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_leads_to_the_checkpoint_before(stopped, unbroken, damage, capsys):
    DAMAGE[damage](folder_of(stopped, 9))

    stopped.run(in_process=True)

    assert "warning: The checkpoint at step 9 is" in capsys.readouterr().err
    assert stopped.events("attempt")[-1].facts["step"] == 8
    assert_same_bits(stopped, unbroken)


def test_ranks_on_ray_go_back_together(stopped, unbroken, ray_address):
    DAMAGE["a bit in a tensor"](folder_of(stopped, 9))

    stopped.resume(overrides=["backend=threads", "ranks=3"])

    assert len(stopped.events("damage")) == 1
    assert_same_bits(stopped, unbroken)


@pytest.mark.parametrize("damage", ["a bit in a tensor", "a truncated manifest", "a missing folder"])
def test_with_no_good_checkpoint_the_run_fails_and_does_not_start_over(stopped, damage):
    for step in (4, 8, 9):
        DAMAGE[damage](folder_of(stopped, step))

    for verb in (stopped.run, stopped.resume, stopped.run):
        with pytest.raises(RunError, match="no good one"):
            verb(in_process=True)

    assert len(stopped.events("attempt")) == 1
    assert len(stopped.metrics) == 9


@pytest.mark.slow
def test_a_finished_run_whose_end_is_damaged_trains_it_again(workspace, unbroken):
    run = workspace.run_in_process()
    DAMAGE["a truncated file"](folder_of(run, 12))
    assert torch.equal(run.weights()["0.weight"], unbroken.weights(8)["0.weight"])
    assert workspace.cli("checkpoints", run.path, "--verify").returncode == 1

    assert_same_bits(run.run(in_process=True), unbroken)
    assert workspace.cli("checkpoints", run.path, "--verify").returncode == 0


@pytest.mark.parametrize(
    ("phase", "goes_on_from"),
    [("stage", 4), ("write", 4), ("written", 4), ("commit", 4), ("manifest", 4), ("prune", 8)],
)
def test_a_kill_of_everything_in_each_phase_of_a_save(workspace, unbroken, phase, goes_on_from, capsys):
    run = workspace.job(checkpoint={"every": 4, "keep": 1})

    process = workspace.start(
        "run", run.job, "--in-process", faults=[Fault(action="kill", step=8, phase=phase)]
    )

    assert process.wait() == -signal.SIGKILL
    assert (run.status.state, run.saved_steps) == ("lost", [goes_on_from])
    assert_same_bits(run.run(in_process=True), unbroken)
    assert f"from the checkpoint at step {goes_on_from}" in capsys.readouterr().err
    assert "was lost" in run.events("takeover")[0].text
    assert [folder.name[:13] for folder in (run.path / "checkpoints").iterdir()] == ["step-00000012"]


def test_retention_keeps_the_good_one_when_newer_ones_are_damaged(stopped):
    for step in (8, 9):
        DAMAGE["a bit in a tensor"](folder_of(stopped, step))

    stopped.resume(Fault(action="stop", step=5), overrides=["checkpoint.keep=2"], in_process=True)

    assert [(c.step, c.damage) for c in orchestrator.checkpoints(stopped.path, verify=True)] == [
        (4, None),
        (5, None),
    ]


def test_a_full_disk_delays_a_save_and_evicts_nothing(workspace, unbroken, monkeypatch):
    put, seen = LocalStore.put, []
    run = workspace.job(checkpoint={"every": 4, "keep": 1})

    def put_unless_full(store, key, data, **options):
        if key.endswith(".safetensors") and "step-00000004" not in key and len(seen) < 2:
            seen.append(run.saved_steps)
            raise OSError(errno.ENOSPC, "No space left on device")
        put(store, key, data, **options)

    monkeypatch.setattr(LocalStore, "put", put_unless_full)
    run.run(in_process=True)

    assert seen == [[4], [4]]
    assert "No space left on device" in run.events("save failed")[0].text
    assert_same_bits(run, unbroken)


def test_an_error_lets_the_save_in_flight_finish(workspace, monkeypatch):
    put, run = LocalStore.put, workspace.job(recovery={"max_restarts": 0})

    def put_after_the_error(store, key, data, **options):
        if key.endswith(".safetensors"):
            wait_until(lambda: run.events("fault"))
        put(store, key, data, **options)

    monkeypatch.setattr(LocalStore, "put", put_after_the_error)
    with pytest.raises(RunError, match="injected"):
        run.run(Fault(action="raise", step=5, phase="forward"), in_process=True)

    assert run.saved_steps == [4]


def test_pruning_deletes_nothing_that_a_user_put_there(stopped):
    notes = folder_of(stopped, 4) / "notes.txt"
    notes.write_text("mine")

    stopped.run(in_process=True)

    assert stopped.saved_steps == [8, 9, 12]
    assert [file.name for file in notes.parent.iterdir()] == ["notes.txt"]


def test_a_checkpoint_is_safetensors_and_json(unbroken):
    folder = folder_of(unbroken, 12)

    assert sorted(file.name for file in folder.iterdir()) == ["manifest.json", "rank-0.safetensors"]
    tensors = load_file(folder / "rank-0.safetensors")
    assert torch.equal(tensors["model/0.weight"], unbroken.weights()["0.weight"])
    assert tensors["optimizers/0/state/0.weight/exp_avg"].shape == (16, 6)
    assert (folder / "manifest.json").read_text().startswith('{"format": 3,')
