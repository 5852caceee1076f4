"""Draws the steps of one attempt, without what the job says to leave out."""

from dataclasses import replace
from typing import Any

from orchestrator.batching import StepBatch
from orchestrator.checkpoint.manifest import Progress
from orchestrator.comm.attempt import Attempt
from orchestrator.data.interface import Share
from orchestrator.layouts.interface import Passes
from orchestrator.trainer.worker_state import WorkerState


class StepSource:
    def __init__(self, worker: WorkerState, passes: Passes, attempt: Attempt) -> None:
        self._passes, self._attempt = passes, attempt
        self._skipped_steps = worker.train_state.job.skipped_steps
        self._steps = worker.loader.steps(
            worker.train_state.batcher, Share(self._own_micro_batches, self._gather)
        )

    def next_batch(self, progress: Progress) -> StepBatch:
        """Returns the step that follows `progress`. All ranks call it together.

        A step that is to be skipped has no micro-batches.
        """
        step_batch = self._steps.next_batch(progress.position)
        if progress.step + 1 in self._skipped_steps:
            return replace(step_batch, micro_batches=())
        return step_batch

    def _own_micro_batches(self, count: int) -> list[int]:
        return [slot.number for slot in self._passes.slots(count)]

    def _gather(self, value: Any) -> list[Any]:
        with self._attempt.timer.during("communication"):
            return self._attempt.group.gather(value)
