"""Preemption, and the controller's own death."""

import os
import signal
import subprocess
import time

import psutil
import pytest
import ray

import orchestrator
from orchestrator.cluster.embedded import Preload, embedded_node, private_variables
from orchestrator.control.signals import Interruption, catching_signals
from orchestrator.errors import Interrupted
from orchestrator.protocol.faults import Fault
from tests.forked_process import ForkedProcess
from tests.workspace import assert_same_bits, is_alive, slow, wait_until

LONG = {"ranks": 2, "steps": 120, "checkpoint": {"every": 30}}


def is_training(status):
    return status.state == "running" and status.step > 2


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_ctrl_c_saves_and_exits_and_leaves_no_process(workspace, long_unbroken):
    run = workspace.job(**LONG)
    with workspace.slowed_down():
        process = workspace.start("run", run.job)
        run.wait_for(is_training)
        processes = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)  # As a terminal does.
        assert process.wait() == 128 + signal.SIGINT

    assert len(processes) > 4
    assert not any(map(is_alive, processes))
    status = run.status
    assert (status.state, status.restarts) == ("stopped", 0)
    assert status.step == run.saved_steps[-1] == len(run.metrics)
    assert "orchestrator resume runs/run" in process.output.read_text()
    assert_same_bits(run.run(in_process=True), long_unbroken)


@pytest.mark.slow
def test_a_second_ctrl_c_leaves_at_once_and_safely(workspace, unbroken):
    run = workspace.job(ranks=2)
    hang = Fault(action="hang", rank=1, step=7, phase="forward")  # So the first signal's save never comes.
    process = workspace.start("run", run.job, faults=[hang])
    wait_until(lambda: run.events("fault") and run.status.checkpoint)
    processes = psutil.Process(process.pid).children(recursive=True)

    process.send_signal(signal.SIGINT)
    wait_until(lambda: run.events("stop"))
    process.send_signal(signal.SIGINT)

    assert process.wait() == 130
    assert not any(map(is_alive, processes))
    assert (run.status.state, run.status.step) == ("stopped", 4)
    assert_same_bits(run.run(in_process=True), unbroken)


def test_ctrl_c_just_after_rays_supervisor_is_forked(monkeypatch):
    started = []

    class Interrupted(subprocess.Popen):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            started.append(self.pid)
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(subprocess, "Popen", Interrupted)
    with pytest.raises(KeyboardInterrupt), embedded_node(private_variables(), {}, Preload()):
        pytest.fail("The signal was lost.")
    assert len(started) == 1 and not is_alive(started[0])


def test_ctrl_c_while_ray_starts(workspace):
    run = workspace.job(ranks=2)
    process = workspace.start("run", run.job)
    processes = wait_until(lambda: psutil.Process(process.pid).children(recursive=True))

    process.send_signal(signal.SIGINT)

    assert process.wait() == 130
    assert not any(map(is_alive, processes))
    assert "Traceback" not in process.output.read_text()


@pytest.mark.parametrize(
    ("backend", "ranks", "victims"),
    [("processes", 2, 0), slow("processes", 2, (0, 1)), slow("threads", 2, 1)],
)
def test_sigterm_to_ranks_loses_nothing_and_costs_no_restart(
    workspace, long_unbroken, ray_address, backend, ranks, victims
):
    run = workspace.job(**LONG | {"backend": backend, "ranks": ranks}, recovery={"max_restarts": 0})

    run.run(Fault(action="terminate", rank=victims, step=7, phase="reduce"))

    assert run.events("preemption")
    assert (run.status.restarts, run.events("failure")) == (0, [])
    assert 7 <= run.events("checkpoint")[0].facts["step"] == run.events("attempt")[1].facts["step"]
    assert_same_bits(run, long_unbroken)


@pytest.mark.parametrize("embedded", [slow(True), False], ids=["embedded", "on a cluster"])
def test_after_sigkill_nothing_is_left_and_the_same_command_continues(
    workspace, long_unbroken, ray_address, embedded
):
    run = workspace.job(**LONG | {"checkpoint": {"every": 5}})
    command = ["run", run.job, *([] if embedded else ["--address", ray_address])]
    with workspace.slowed_down():
        process = workspace.start(*command)
        ranks = run.wait_for(lambda status: status.checkpoint).ranks
        processes = psutil.Process(process.pid).children(recursive=True) + [
            psutil.Process(r.pid) for r in ranks
        ]
        process.kill()
        process.wait()
        assert run.status.state == "lost"
        wait_until(lambda: not any(map(is_alive, processes)), timeout_s=30)

    assert {group["state"] for group in ray.util.placement_group_table().values()} <= {"REMOVED"}
    assert workspace.start(*command).wait() == 0
    assert_same_bits(run, long_unbroken)


@pytest.mark.slow
def test_a_paused_controller_that_wakes_after_a_takeover_changes_nothing(
    workspace, long_unbroken, ray_address
):
    run = workspace.job(**LONG | {"checkpoint": {"every": 5}}, recovery={"heartbeat_timeout": "2s"})
    with workspace.slowed_down():
        process = workspace.start("run", run.job, "--address", ray_address)
        run.wait_for(lambda status: status.checkpoint)
        with pytest.raises(orchestrator.InputError, match="already running"):
            run.run(in_process=True)
        process.send_signal(signal.SIGSTOP)
        run.wait_for(lambda status: status.state == "lost")
    run.run(in_process=True)
    before = orchestrator.checkpoints(run.path), run.status, files_in(run.path / "owners/000002")

    process.send_signal(signal.SIGCONT)

    assert process.wait() == 1
    assert "taken over" in process.output.read_text()
    assert (
        orchestrator.checkpoints(run.path, verify=True),
        run.status,
        files_in(run.path / "owners/000002"),
    ) == before
    assert_same_bits(run, long_unbroken)


IMPATIENT_COMMAND = """
import runpy
from orchestrator.control import worker_group
worker_group._LEAST_CONTROLLER_TIMEOUT_S = 0
runpy.run_module("tests.command")
"""


def test_the_ranks_of_a_paused_controller_make_room_after_a_takeover(workspace, ray_address):
    run = workspace.job(steps=120, checkpoint={"every": 5}, recovery={"heartbeat_timeout": "2s"})
    (script := workspace.folder / "impatient.py").write_text(IMPATIENT_COMMAND)
    words, streams = [script, "[]", "run", run.job, "--address", ray_address], ("stdin", "stdout", "stderr")
    with ForkedProcess(words, cwd=workspace.folder, **dict.fromkeys(streams, subprocess.DEVNULL)) as paused:
        try:
            with workspace.slowed_down():
                (rank,) = run.wait_for(lambda status: status.checkpoint).ranks
                paused.send_signal(signal.SIGSTOP)
                run.wait_for(lambda status: status.state == "lost")
            run.run(in_process=True)

            wait_until(lambda: not is_alive(rank.pid), timeout_s=30)
        finally:
            paused.kill()


def test_sigterm_to_the_whole_process_group_spares_loader_processes(workspace):
    """`timeout` and Slurm signal the whole process group."""
    run = workspace.job(**LONG, data={"workers": 1})
    with workspace.slowed_down():
        process = workspace.start("run", run.job, "--in-process")
        run.wait_for(is_training)
        (loader,) = psutil.Process(process.pid).children()
        loader.terminate()
        step = run.status.step
        run.wait_for(lambda status: status.step > step + 5)
        os.killpg(process.pid, signal.SIGTERM)
        assert process.wait() == 143

    assert (run.events("failure"), run.saved_steps) == ([], [len(run.metrics)])
    assert not is_alive(loader)


@pytest.mark.parametrize(
    "names", [["SIGTERM"], slow(["SIGUSR1", "SIGUSR2", "SIGHUP"])], ids=lambda names: "-".join(names)
)
def test_signals_to_every_process_during_a_slow_step_lose_nothing(workspace, unbroken, names):
    run = workspace.job(recipe="failing.py:Noisy", params={"way": "slow"}, ranks=2)
    (workspace.folder / "broken").touch()
    process = workspace.start("run", run.job)
    wait_until((workspace.folder / "fired").exists)
    processes = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]

    for name in names:
        for member in processes:
            member.send_signal(signal.Signals[name])
        wait_until(lambda: run.events("stop") and len(run.events("preemption")) == 2)
    assert all(map(is_alive, processes))
    (workspace.folder / "broken").unlink()

    assert process.wait() == 128 + signal.Signals[names[0]]
    assert not any(map(is_alive, processes))
    assert (run.status.state, run.events("failure")) == ("stopped", [])
    assert run.saved_steps[-1] == len(run.metrics) >= 8
    assert_same_bits(run.resume(in_process=True), unbroken)


@pytest.mark.parametrize("name", ["SIGUSR1", slow("SIGHUP")])
def test_other_signals_to_the_controller_save_too(workspace, long_unbroken, name):
    run = workspace.job(**LONG)
    with workspace.slowed_down():
        process = workspace.start("run", run.job, "--in-process")
        run.wait_for(is_training)
        process.send_signal(signal.Signals[name])
        assert process.wait() == 128 + signal.Signals[name]

    assert (run.status.state, run.saved_steps) == ("stopped", [len(run.metrics)])
    assert_same_bits(run.resume(in_process=True), long_unbroken)


@pytest.mark.parametrize(
    ("deferred", "last"),
    [
        (["SIGTERM"], "SIGTERM"),
        (["SIGUSR1"], "SIGINT"),
        (["SIGHUP", "SIGHUP", "SIGUSR2", "SIGTERM", "SIGUSR1"], "SIGTERM"),
    ],
)
def test_which_later_signal_abandons_the_save(deferred, last):
    interruption = Interruption(defer_first=True)
    for name in deferred:
        interruption(signal.Signals[name], None)

    assert interruption.signal == signal.Signals[deferred[0]]
    with pytest.raises(Interrupted):
        interruption(signal.Signals[last], None)


def test_a_calling_program_keeps_its_own_handler_of_sigusr1():
    calls = []
    previous = signal.signal(signal.SIGUSR1, lambda number, _: calls.append(number))
    try:
        with catching_signals(defer_first=True) as interruption:
            signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, previous)

    assert (calls, interruption.signal) == ([signal.SIGUSR1], None)


@pytest.mark.slow
def test_a_run_goes_on_after_its_controller_was_paused(workspace, long_unbroken):
    run = workspace.job(**LONG, recovery={"max_restarts": 0})
    with workspace.slowed_down():
        process = workspace.start("run", run.job)
        run.wait_for(is_training)
        os.killpg(process.pid, signal.SIGSTOP)  # Ctrl-Z stops the same processes.
        wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
    time.sleep(25)  # The pause is the fault. Workers give an unreachable controller 20 s.
    os.killpg(process.pid, signal.SIGCONT)

    assert process.wait() == 0
    assert (run.events("failure"), len(run.events("attempt"))) == ([], 1)
    assert_same_bits(run, long_unbroken)
