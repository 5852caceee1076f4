"""Measures what fingerprints and audits add to a step, and what repeated kills take from a run."""

import time
import timeit
from itertools import pairwise
from statistics import fmean, median

from recovery import KILL_EVERY_S, Killer
from systems import NEVER, WatchedRun, Work, ours, started
from table import compare, format_figure, in_turn, show

from orchestrator.protocol.messages import Message, StepMetrics
from orchestrator.runs.fingerprints import Fingerprint
from orchestrator.runs.rows import parse_row

_STEP_S = 0.05
_SHARE = 0.01
_AUDITS = 5  # In each run.


def fingerprints(repeats: int) -> None:
    """Times all that is done with a fingerprint: making it, sending it, and encoding it to be stored."""
    for count in (4, 64):
        losses = [(1 / (3 + number), 8) for number in range(count)]

        def record(is_wanted: bool, losses: list = losses) -> None:
            text = None
            if is_wanted:
                fingerprint = Fingerprint()
                fingerprint.add_backward(list(losses), 1 / 3, 1 / 7)
                fingerprint.add_update(1e-3, is_skipped=False)
                text = str(fingerprint)
            sent = StepMetrics(attempt=1, values={"step": 1, "loss": 1 / 3}, fingerprint=text)
            got = Message.decode(sent.encode())
            parse_row(got.values, (), got.fingerprint).encode()

        def added_s() -> float:
            with_it, without = (timeit.timeit(lambda on=on: record(on), number=5000) for on in (True, False))
            return (with_it - without) / 5000

        seconds = [added_s() for _ in range(repeats)]
        figure, share = format_figure([1e6 * each for each in seconds], "µs"), median(seconds) / _STEP_S
        show(f"A fingerprint of {count} micro-batches", figure, "A step", "50 ms", f"{share:.2%}", "< 0.5%")


def audits(repeats: int) -> None:
    """Compares all of a run's steps with those that no audit is near, so that the machine's drift cancels."""

    def one_run() -> tuple[float, float]:
        every = round(1 / _SHARE)
        with started(ours(**{"guard.audit": _SHARE}), Work(save_every=NEVER)) as run:
            run.wait(lambda: run.furthest > every * _AUDITS + every // 2, every_s=0.5)
        ends = [note for note in run.notes if note.rank == 0 and note.step >= every // 2]
        steps = [(b.step % every, b.time - a.time) for a, b in pairwise(ends[: every * _AUDITS + 1])]
        plain = fmean(seconds for place, seconds in steps if place not in (1, 2))
        return 1e3 * fmean(seconds for _, seconds in steps), 1e3 * plain

    audited, plain = zip(*(one_run() for _ in range(repeats)), strict=True)
    added = format_figure([100 * (one / other - 1) for one, other in zip(audited, plain, strict=True)], "%")
    show(
        "A step, audit: 0.01",
        format_figure(audited, "ms"),
        "None",
        format_figure(plain, "ms"),
        added,
        "< 1.5%",
    )


def spare_cores(repeats: int) -> None:
    """The ranks wait for most of a step, as they would for a GPU. That leaves the cores to a replacement."""

    def steps_a_second(kills: bool) -> float:
        with started(ours(recipe="work.py:Waiting"), Work("tiny", 8)) as run:
            return _rate(run, kills)

    killed, unbroken = in_turn(repeats, lambda: steps_a_second(True), lambda: steps_a_second(False))
    compare("Steps a second with a kill every 15 s", "/s", killed, "Unbroken", unbroken, "≥ 0.97")


def _rate(run: WatchedRun, kills: bool) -> float:
    killer, turns = Killer(run), 2 if kills else 1
    killer.await_all_ranks()
    run.wait(lambda: run.furthest >= 20)
    start, first = time.time(), run.furthest
    for turn in range(turns):
        assert not kills or killer.kill(turn)
        run.wait_until(start + (turn + 1) * KILL_EVERY_S)
    return (run.furthest - first) / (turns * KILL_EVERY_S)
