"""Records the ranks' reports in the journal, each step once, and what each recovery cost."""

import time
from collections.abc import Sequence
from typing import Literal

from orchestrator.control.bottlenecks import Finding
from orchestrator.control.restarts import Failure
from orchestrator.control.states import Training
from orchestrator.control.time_tracker import Clock, TimeTracker
from orchestrator.control.worker import Lost, Worker
from orchestrator.control.worker_group import WorkerGroup
from orchestrator.protocol.messages import Failed, PhaseTimings, Started, StepMetrics
from orchestrator.runs.journal import Journal
from orchestrator.runs.records import RankSpans, RankStatus
from orchestrator.runs.rows import RowOrder, parse_row


class Recorder:
    def __init__(self, journal: Journal, time_tracker: TimeTracker, clock: Clock) -> None:
        self._journal = journal
        self._clock = clock
        self._time_tracker = time_tracker
        self._last: tuple[int, bool] = RowOrder(0, is_evaluation=False)  # The order of the last recorded row.
        self._furthest = 0
        self._failed_at: float | None = None
        self._redone = 0

    def record_start(
        self,
        started: Started,
        worker_group: WorkerGroup,
        state: Training,
        *,
        is_first: bool,
        may_go_back: bool,
    ) -> None:
        """`may_go_back` says that the state in memory may be a copy from before the last recorded step."""
        step = started.step
        if is_first or started.source != "memory":
            self._redone += max(self._last[0] - step, 0)
            self._last, self._furthest = (step, False), max(self._furthest, step)
        elif may_go_back and step < self._last[0]:
            self._redone += self._last[0] - step
            self._last = (step, True)  # Rows up to the copy's are recorded, and the later ones are replaced.
        ranks = describe_ranks(worker_group)
        self._journal.update(
            state="running", reason=None, step=self._last[0], attempt=started.attempt, ranks=ranks
        )
        origin = {
            "first weights": "the start",
            "checkpoint": f"the checkpoint at step {step}",
            "memory": f"step {step}",
        }
        where = f"on {len(ranks)} rank{'s' * (len(ranks) > 1)}"
        text = f"Training {where} from {origin[started.source]}."
        if state.only_to_save:
            text = f"Saving step {step} {where}."
        facts = {"attempt": started.attempt, "step": step, "ranks": len(ranks), "source": started.source}
        self._journal.event("attempt", text, "notice", launched_at=state.launched_at, **facts)

    def record_layout(self, layout: str, started: Started) -> None:
        earlier = self._journal.status.layout
        # The replicated and the sharded layout give the same bits.
        is_alike = earlier in (None, layout) or {earlier, layout} == {"replicated", "sharded"}
        if started.step and not is_alike:
            self._journal.caveat(f"the layout went from {earlier} to {layout}, which rounds differently")
        self._journal.update(layout=layout)

    def record_metrics(self, metrics: StepMetrics) -> bool:
        """Records a row of metrics. Returns whether its step was done for the first time."""
        if metrics.row.order <= self._last:  # After a failure, workers resend rows that may have been lost.
            return False
        self._last = step, _ = metrics.row.order
        media = (
            self._journal.store_media(name, each.kind, each.data) for name, each in metrics.media.items()
        )
        self._journal.measure(parse_row(metrics.values, tuple(media), metrics.fingerprint, metrics.skips))
        for skip in metrics.skips:
            level: Literal["detail", "warning"] = "detail" if skip.reason == "skip_steps" else "warning"
            self._journal.event("skip", str(skip), level, step=step, reason=skip.reason, sample=skip.sample)
        self._time_tracker.record_metrics(metrics)
        if step <= self._furthest:
            return False
        self._furthest = step
        return True

    def record_spans(self, worker: Worker, timings: PhaseTimings) -> None:
        is_local = worker.hello and worker.hello.process.is_local
        lag_us = 0 if is_local else time.time_ns() // 1000 - timings.sent_us
        self._journal.spans(
            RankSpans(attempt=timings.attempt, rank=timings.rank, lag_us=lag_us, spans=timings.spans)
        )

    def record_recovery(self) -> None:
        if self._failed_at is not None:
            seconds, redone = self._clock() - self._failed_at, self._redone
            text = f"Recovered in {seconds:.2f} s, with {redone or 'no'} step{'s' * (redone != 1)} redone."
            self._journal.event("recovered", text, seconds=seconds, redone=redone, step=self._last[0])
            self._failed_at, self._redone = None, 0

    def record_failure(self, failure: Failure, rank: int | None, *, is_first: bool) -> None:
        self._failed_at = self._failed_at or self._clock()
        self._journal.event(
            "failure", failure.text, "warning" if is_first else "detail", rank=rank, step=failure.step
        )
        if is_first and failure.traceback:
            self._journal.event("traceback", failure.traceback.rstrip(), "detail", rank=rank)


def describe_ranks(worker_group: WorkerGroup, findings: Sequence[Finding] = ()) -> tuple[RankStatus, ...]:
    found = {rank: finding.health for finding in findings for rank in finding.ranks}
    return tuple(
        RankStatus(
            rank=worker.rank,
            pid=worker.hello.process.pid,
            node=worker.connection.address,
            health="silent"
            if worker_group.health.is_quiet(worker)
            else "leaving"
            if worker.leaving
            else found.get(worker.rank, "ok"),
        )
        for worker in worker_group.members
        if worker.hello
    )


def describe_failure(worker: Worker, report: Failed | Lost, step: int | None, memory_remedy: str) -> Failure:
    if isinstance(report, Failed):
        if report.step is not None:
            when = f" after step {report.step}"
        else:
            when = "" if report.attempt else " while starting"
        return Failure(
            text=f"Rank {worker.rank} failed{when}: {report.summary}",
            requested_at=worker.requested_at,
            step=report.step,
            # Before the first attempt, each worker's start counts as an attempt of its own.
            attempt=report.attempt or -worker.number,
            error=report.summary,
            traceback=report.traceback,
            hint=report.hint,
            is_outside=report.is_outside,
        )
    where = f" (pid {worker.hello.process.pid} on {worker.connection.address})" if worker.hello else ""
    when = "" if step is None else f" after step {step}"
    return Failure(
        text=f"Rank {worker.rank}{where} was lost{when}: {report.how}.",
        requested_at=worker.requested_at,
        step=step,
        hint=f"If it was killed for running out of memory, {memory_remedy}." if report.vanished else "",
    )
