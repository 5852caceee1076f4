"""Finds the samples of a step that cannot be loaded, for a dataset with a length, on all ranks together.

Each rank loads its batches before the step begins. If one fails, the rank looks for the samples at fault, and
every rank then tries those again. A sample is bad only if no rank can load it.
"""

from collections.abc import Callable
from typing import Any

import xxhash

from orchestrator.batching import BadSample, MicroBatchSpec, StepBatch
from orchestrator.batching.bad_samples import Place, without
from orchestrator.data.feeder import BatchFeeder
from orchestrator.data.indexed import IndexedData
from orchestrator.data.sample_errors import is_fault_of_sample
from orchestrator.errors import RunError


class SampleGuard:
    """`gather` returns every rank's JSON value."""

    def __init__(self, data: IndexedData, feeder: BatchFeeder, gather: Callable[[Any], list[Any]]) -> None:
        self._data, self._feeder, self._gather = data, feeder, gather

    def check_agreement(self, step_batch: StepBatch, steps_done: int) -> None:
        """Raises unless all ranks have drawn the same step.

        Under `dynamic` batching, a step depends on which samples each rank could read for their lengths.
        """
        drawn = repr((step_batch.micro_batches, step_batch.after.offset, step_batch.after.window))
        if len(set(self._gather(xxhash.xxh3_64_hexdigest(drawn.encode())))) > 1:
            raise RunError(
                f"The ranks drew different samples for step {steps_done + 1}, since a sample cannot be "
                "loaded on some of them, or has another length there. Give every node the same data, and "
                "resume."
            )

    def leave_out_bad(self, step_batch: StepBatch, steps_done: int) -> StepBatch:
        """Returns the step without its bad samples. The feeder then holds this rank's batches of it."""
        while step_batch.micro_batches:
            own = self._find_suspects(step_batch, steps_done)
            suspects = sorted({(number, place) for each in self._gather(list(own)) for number, place in each})
            if not suspects:
                return step_batch
            verdicts = self._gather([self._try(step_batch, steps_done, *each) for each in suspects])
            bad = {
                (number, place): BadSample(str(step_batch.micro_batches[number][place]), errors[0])
                for (number, place), errors in zip(suspects, zip(*verdicts, strict=True), strict=True)
                if all(errors)
            }
            for suspect, error in own.items():
                if suspect not in bad:
                    error.add_note("guard.bad_samples does not apply, since a rank could load it afterwards.")
                    raise error
            step_batch = without(step_batch, bad)
        return step_batch

    def _find_suspects(self, step_batch: StepBatch, steps_done: int) -> dict[Place, Exception]:
        """Loads this rank's batches. Returns the samples that fail, each with its micro-batch's error."""
        suspects: dict[Place, Exception] = {}
        for spec, error in self._feeder.preload(step_batch, steps_done):
            failures = self._data.try_samples(spec) if is_fault_of_sample(error) else []
            if not any(failures):  # The error was an outage, or lay in collate().
                raise error
            suspects |= {(spec.number, place): error for place, failure in enumerate(failures) if failure}
        return suspects

    def _try(self, step_batch: StepBatch, steps_done: int, number: int, place: int) -> str | None:
        index = step_batch.micro_batches[number][place]
        spec = MicroBatchSpec("train", step_batch.epoch, steps_done, number, (index,))
        return self._data.try_samples(spec)[0]
