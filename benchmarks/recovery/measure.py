"""What a killed rank costs here, under torchrun and under Ray Train: `python benchmarks/recovery/measure.py`.

The systems take turns. Each is watched from outside, through the line that its ranks write after each step.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import click
import psutil
from work import RANKS, SAVE_EVERY

HERE = Path(__file__).parent
TORCHRUN = (
    "--nproc-per-node 2 --max-restarts 1000 "
    "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
)
COMMANDS = {
    "orchestrator": ["-m", "orchestrator", "run", HERE / "job.yaml", "--storage"],
    "torchrun": ["-m", "torch.distributed.run", *TORCHRUN.split(), HERE / "with_torchrun.py"],
    "ray-train": [HERE / "with_ray_train.py"],
}
# With the store that torchrun shares by default, restarted Gloo ranks find the addresses of the dead ones.
VARIABLES = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
KILL_EVERY_S = 15


class Step(NamedTuple):
    time: float
    pid: int
    rank: int
    number: int


class Watched:
    def __init__(self, file: Path, process: subprocess.Popen[bytes], log: Path) -> None:
        self._lines, self._process, self._log = file.open(), process, log
        self.steps: list[Step] = []
        self.furthest = 0
        self._unfinished = ""
        self._killed: set[int] = set()

    def wait(self, condition: Callable[[], object]) -> None:
        while not condition():
            if self._process.poll() is not None:
                raise click.ClickException(f"It ended early:\n{self._log.read_text()[-3000:]}")
            time.sleep(0.02)
            *lines, self._unfinished = (self._unfinished + self._lines.read()).split("\n")
            for when, *numbers in map(str.split, lines):
                self.steps.append(Step(float(when), *map(int, numbers)))
                self.furthest = max(self.furthest, self.steps[-1].number)

    def wait_until(self, moment: float) -> None:
        self.wait(lambda: time.time() >= moment)

    def live_ranks(self) -> dict[int, int]:
        """A survivor may have changed its rank, so each process counts under the last that it gave."""
        ranks = {step.pid: step.rank for step in self.steps[-2 * RANKS :] if step.pid not in self._killed}
        return {rank: pid for pid, rank in ranks.items() if psutil.pid_exists(pid)}

    def kill(self, rank: int) -> bool:
        """A rank that has not taken a step yet is spared, which favours whoever is slow to restart."""
        ranks = self.live_ranks()
        with contextlib.suppress(psutil.NoSuchProcess, StopIteration):
            psutil.Process(pid := ranks.get(rank) or next(iter(ranks.values()))).kill()
            self._killed.add(pid)
            return True
        return False


@contextlib.contextmanager
def started(system: str) -> Iterator[Watched]:
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        file = Path(folder, "steps")
        file.touch()
        variables = os.environ | VARIABLES | {"STEPS_FILE": str(file)}
        process = subprocess.Popen(
            [sys.executable, *COMMANDS[system], folder], env=variables, stdout=log, stderr=log
        )
        try:
            yield Watched(file, process, Path(log.name))
        finally:
            family = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
            process.terminate()
            for survivor in psutil.wait_procs(family, timeout=10)[1]:
                survivor.kill()
            process.kill()
            process.wait()


def one_kill(run: Watched, rank: int) -> tuple[float, int]:
    """Halfway between two checkpoints. Returns the seconds to new progress, and the steps redone."""
    run.wait(lambda: len(run.live_ranks()) == RANKS)
    target = (run.furthest // SAVE_EVERY + 1) * SAVE_EVERY + SAVE_EVERY // 2
    run.wait(lambda: run.furthest >= target)
    killed_at = time.time()
    assert run.kill(rank)
    run.wait_until(killed_at + 0.05)
    done = max(step.number for step in run.steps if step.time <= killed_at)
    run.wait(lambda: run.furthest >= done + 2)  # A survivor may finish one more with what it had received.
    after = [step for step in run.steps if step.time > killed_at]
    redone = {step.number for step in after if step.number < done}
    return min(step.time for step in after if step.number == done + 2) - killed_at, len(redone) + bool(redone)


def steps_per_second(run: Watched, seconds: int, *, kills: bool) -> tuple[float, int]:
    """Counts only steps that had never been done before. Also returns the kills that found a rank."""
    run.wait(lambda: len(run.live_ranks()) == RANKS)
    start, first, landed = time.time(), run.furthest, 0
    for n in range(seconds // KILL_EVERY_S if kills else 0):
        run.wait_until(start + n * KILL_EVERY_S)
        landed += run.kill(n % RANKS)
    run.wait_until(start + seconds)
    return (run.furthest - first) / seconds, landed


@click.command(help=__doc__)
@click.argument("systems", nargs=-1, type=click.Choice(list(COMMANDS)))
@click.option("--kills", default=4, show_default=True, help="Single kills, of each rank in turn.")
@click.option("--seconds", default=180, show_default=True, help="How long to go on with a kill every 15 s.")
def main(systems: tuple[str, ...], kills: int, seconds: int) -> None:
    print("| System | Kill to progress | Ratio | Redone | Steps/s | Under kills | Share | Kills |")
    first_s = None
    for system in systems or COMMANDS:
        with started(system) as run:
            run.wait(lambda: run.furthest >= 2 * SAVE_EVERY)
            calm, _ = steps_per_second(run, 30, kills=False)
            stormy, landed = steps_per_second(run, seconds, kills=True)
            outages, redone = zip(*(one_kill(run, n % RANKS) for n in range(kills)), strict=True)
        outage_s = statistics.median(outages)
        first_s = first_s or outage_s
        print(
            f"| {system} | {outage_s:.2f} s ({min(outages):.2f} to {max(outages):.2f}) "
            f"| {outage_s / first_s:.0f} | {max(redone)} | {calm:.1f} "
            f"| {stormy:.1f} | {stormy / calm:.0%} | {landed} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
