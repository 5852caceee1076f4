"""Measures the time and the steps that each system loses when a rank is killed."""

import contextlib
import time

import psutil
from systems import WatchedRun, Work, ours, script, started, torchrun
from table import compare

_RANKS = 2
_WORK = Work()
KILL_EVERY_S = 15
_SYSTEMS = {"orchestrator": ours(), "Ray Train": script("with_ray_train.py"), "torchrun": torchrun()}


class Killer:
    def __init__(self, run: WatchedRun) -> None:
        self._run = run
        self._killed: set[int] = set()

    def await_all_ranks(self) -> None:
        self._run.wait(lambda: len(self._live_ranks()) == _RANKS)

    def kill(self, rank: int) -> bool:
        """Kills that rank, or another if it is not training yet. Returns whether any rank was killed.

        A process that has not taken a step is spared, which favours a system that is slow to restart.
        """
        ranks = self._live_ranks()
        with contextlib.suppress(psutil.NoSuchProcess, StopIteration):
            psutil.Process(pid := ranks.get(rank) or next(iter(ranks.values()))).kill()
            self._killed.add(pid)
            return True
        return False

    def _live_ranks(self) -> dict[int, int]:
        """Maps ranks to pids. A survivor may have changed its rank, so the last one that it wrote counts."""
        ranks = {
            note.pid: note.rank for note in self._run.notes[-2 * _RANKS :] if note.pid not in self._killed
        }
        return {rank: pid for pid, rank in ranks.items() if psutil.pid_exists(pid)}


def one_kill(run: WatchedRun, killer: Killer, rank: int) -> tuple[float, int]:
    """Kills a rank midway between checkpoints. Returns the seconds to a new step, and the steps redone."""
    killer.await_all_ranks()
    target = (run.furthest // _WORK.save_every + 1) * _WORK.save_every + _WORK.save_every // 2
    run.wait(lambda: run.furthest >= target)
    killed_at = time.time()
    assert killer.kill(rank)
    run.wait_until(killed_at + 0.05)
    done = max(note.step for note in run.notes if note.time <= killed_at)
    # A survivor may finish one more step with gradients that it had already received, so that one is ignored.
    run.wait(lambda: run.furthest >= done + 2)
    after = [note for note in run.notes if note.time > killed_at]
    redone = {note.step for note in after if note.step < done}
    return min(note.time for note in after if note.step == done + 2) - killed_at, len(redone) + bool(redone)


def kills(repeats: int) -> None:
    seconds, redone = {}, {}
    for system, command in _SYSTEMS.items():
        with started(command, _WORK) as run:
            killer = Killer(run)
            outages = [one_kill(run, killer, n % _RANKS) for n in range(repeats + 1)]
        seconds[system], redone[system] = [each[0] for each in outages], max(each[1] for each in outages)
    for peer, target in (("Ray Train", "≤ 0.1"), ("torchrun", "≤ 0.25")):
        measure = f"Kill to new progress, with up to {redone['orchestrator']} steps redone"
        compare(measure, "s", seconds["orchestrator"], f"{peer}, up to {redone[peer]}", seconds[peer], target)


def storm(repeats: int) -> None:
    """Measures steps a second under repeated kills. Only steps that had never been done before count."""
    rates, turns = {}, 2 * repeats
    for system, command in _SYSTEMS.items():
        with started(command, _WORK) as run:
            killer = Killer(run)
            killer.await_all_ranks()
            start, first = time.time(), run.furthest
            for n in range(turns):
                killer.kill(n % _RANKS)
                run.wait_until(start + (n + 1) * KILL_EVERY_S)
        rates[system] = [(run.furthest - first) / (turns * KILL_EVERY_S)]
    for peer in ("Ray Train", "torchrun"):
        compare("Steps a second with a kill every 15 s", "/s", rates["orchestrator"], peer, rates[peer])
