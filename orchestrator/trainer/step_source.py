"""Draws the steps of one attempt, without what the job says to leave out."""

from dataclasses import replace
from typing import Any

from orchestrator.batching import StepBatch
from orchestrator.batching.bad_samples import counted
from orchestrator.checkpoint.manifest import Progress
from orchestrator.comm.attempt import Attempt
from orchestrator.data.interface import Share
from orchestrator.data.sample_guard import SampleGuard
from orchestrator.layouts.interface import Passes
from orchestrator.protocol.messages import Caveat
from orchestrator.spec import DynamicBatching
from orchestrator.trainer.worker_state import WorkerState

_NEW_SHAPES = "bad samples give batches other shapes, and compile gives up on a rank that sees too many"


class StepSource:
    def __init__(self, worker: WorkerState, passes: Passes, attempt: Attempt) -> None:
        self._passes, self._attempt = passes, attempt
        self._job = job = worker.train_state.job
        self._skipped_steps = job.skipped_steps
        # A stream needs no such guard, since it leaves its bad records out while a step is drawn.
        data = worker.loader.indexed("train") if job.guard.bad_samples else None
        self._guard = SampleGuard(data, passes.feeder, self._gather) if data else None
        self._steps = worker.loader.steps(
            worker.train_state.batcher, Share(self._own_micro_batches, self._gather)
        )

    def next_batch(self, progress: Progress) -> StepBatch:
        """Returns the step that follows `progress`. All ranks call it together.

        A step that is to be skipped has no micro-batches.
        """
        job, step_batch = self._job, self._steps.next_batch(progress.position)
        if self._guard and isinstance(job.batching, DynamicBatching):
            self._guard.check_agreement(step_batch, progress.step)
        if job.epochs and step_batch.epoch >= job.epochs:  # The run ends without this step.
            return step_batch
        if progress.step + 1 in self._skipped_steps:
            step_batch = replace(step_batch, micro_batches=())
        elif self._guard:
            step_batch = self._guard.leave_out_bad(step_batch, progress.step)
            if job.compile and step_batch.left_out and not self._attempt.group.rank:
                self._attempt.client.send(Caveat(reason=_NEW_SHAPES))
        return counted(step_batch, job.guard.bad_samples)

    def _own_micro_batches(self, count: int) -> list[int]:
        return [slot.number for slot in self._passes.slots(count)]

    def _gather(self, value: Any) -> list[Any]:
        with self._attempt.timer.during("communication"):
            return self._attempt.group.gather(value)
