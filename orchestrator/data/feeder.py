"""Feeds a rank its batches for each step, and tells the loader which batches will probably come next."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from orchestrator.batching import Batcher, MicroBatchSpec, StepBatch
from orchestrator.data.loader import Loader
from orchestrator.data.nested import copy_batch
from orchestrator.protocol.phase_timer import PhaseTimer


class MicroBatchSlot(NamedTuple):
    """One pass that a rank runs in a step."""

    number: int  # The micro-batch's place in the step, and so in the sum.
    counts: bool = True  # If False, the pass only keeps this rank in step with ranks that have more to do.


class BatchFeeder:
    def __init__(
        self,
        loader: Loader,
        batcher: Batcher,
        slots: Callable[[int], list[MicroBatchSlot]],
        timer: PhaseTimer,
    ) -> None:
        self._timer = timer
        self._loader = loader
        self._batcher = batcher
        self._slots = slots
        self._kept_step: StepBatch | None = None
        self._kept: list[tuple[MicroBatchSlot, MicroBatchSpec, Any]] = []
        self._preloaded: list[tuple[MicroBatchSpec, Any]] = []

    def preload(self, step_batch: StepBatch, steps_done: int) -> Iterator[tuple[MicroBatchSpec, Exception]]:
        """Loads this rank's batches into host memory, and yields those that fail.

        Each batch then serves the next use of its micro-batch, which may be another call of this method.
        """
        self._kept_step, self._kept = None, []
        specs = self._specs(step_batch, steps_done)
        found = list(map(self._take_preloaded, specs))
        missing = [spec for spec, each in zip(specs, found, strict=True) if each is None]
        self._preloaded = list(filter(None, found))
        for index, spec in enumerate(missing):
            try:
                batch = self._loader.load_early(spec, partial(self._forecast, step_batch, missing[index:]))
            except Exception as error:
                yield spec, error
            else:
                self._preloaded.append((spec, batch))

    def keep(self, step_batch: StepBatch, steps_done: int) -> None:
        """Loads this rank's batches now, for a step that goes over them more than once."""
        self._kept_step, self._kept = None, []  # The last step's batches are freed first.
        self._kept_step, self._kept = step_batch, list(self._load(step_batch, steps_done))

    def batches(
        self, step_batch: StepBatch, steps_done: int
    ) -> Iterator[tuple[MicroBatchSlot, MicroBatchSpec, Any]]:
        if step_batch is not self._kept_step:
            return self._load(step_batch, steps_done)
        self._timer.switch("compute")
        # A pass may change its batch in place, so each gets a copy.
        return ((slot, spec, copy_batch(batch)) for slot, spec, batch in self._kept)

    def _load(
        self, step_batch: StepBatch, steps_done: int
    ) -> Iterator[tuple[MicroBatchSlot, MicroBatchSpec, Any]]:
        specs = self._specs(step_batch, steps_done)
        for index, slot in enumerate(self._slots(len(step_batch.micro_batches))):
            forecast = partial(self._forecast, step_batch, specs[index:])
            self._timer.switch("data")
            if self._preloaded and (preloaded := self._take_preloaded(specs[index])):
                batch = self._loader.to_device(preloaded[1])
            else:
                batch = self._loader.load(specs[index], forecast)
            self._timer.switch("compute")
            yield slot, specs[index], batch

    def _take_preloaded(self, spec: MicroBatchSpec) -> tuple[MicroBatchSpec, Any] | None:
        for index, (other, _) in enumerate(self._preloaded):
            # Equal indices would not do, since each weighted draw of a sample is augmented anew.
            if other.indices is spec.indices and other == spec:
                return self._preloaded.pop(index)
        return None

    def _specs(self, step_batch: StepBatch, steps_done: int) -> list[MicroBatchSpec]:
        slots = self._slots(len(step_batch.micro_batches))
        version = step_batch.after.order_version
        return [
            MicroBatchSpec(
                "train",
                step_batch.epoch,
                steps_done,
                step_batch.numbers[number] if step_batch.numbers else number,
                step_batch.micro_batches[number],
                order_version=version,
            )
            for number, _ in slots
        ]

    def _forecast(self, step_batch: StepBatch, left: list[MicroBatchSpec]) -> Iterator[MicroBatchSpec]:
        yield from left
        with contextlib.suppress(Exception):  # An error here is raised again if its step is reached.
            for steps_done in count(left[0].step + 1):
                step_batch = self._batcher.next_batch(step_batch.after)
                if not (specs := self._specs(step_batch, steps_done)):
                    return
                yield from specs
