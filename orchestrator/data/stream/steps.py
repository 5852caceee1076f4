"""Turns a stream into steps, for the ranks of one attempt."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import accumulate, pairwise

from orchestrator.batching import Position, StepBatch
from orchestrator.batching.sized import SizedBatcher
from orchestrator.batching.stream_position import StreamPosition
from orchestrator.data.stream.drawing import Draw, Drawer
from orchestrator.errors import InputError


class StreamSteps:
    """All ranks call `next_batch` together, with the same position.

    `batcher` covers an endless epoch, and decides how large a step is and how it is cut. `own` returns the
    numbers of this rank's micro-batches, given how many a step has.
    """

    def __init__(
        self, drawer: Drawer, batcher: SizedBatcher, own: Callable[[int], Iterable[int]], *, drop_last: bool
    ) -> None:
        self._drawer, self._batcher, self._own, self._drop_last = drawer, batcher, own, drop_last
        self._last: tuple[tuple[StreamPosition, int], Draw] | None = None

    def next_batch(self, position: Position) -> StepBatch:
        position = position.model_copy(update={"stream": self._drawer.adapt(position.stream)})
        step_batch = self._step_at(position)
        if not step_batch.micro_batches:
            passed, step_batch = step_batch.left_out, self._step_at(position.next_epoch())
            step_batch = replace(step_batch, left_out=passed + step_batch.left_out)
        if not step_batch.micro_batches:
            raise InputError(
                'batching.drop_last leaves no step, since dataset("train") does not fill one. '
                "Lower batching.size, or set batching.drop_last to false.",
                setting="batching.drop_last",
            )
        after = step_batch.after
        assert after.stream is not None
        # Only drawing the next step tells whether this one ends the epoch. A mixture never ends.
        if after.stream.is_mixture or after.at_epoch_start or (rest := self._step_at(after)).micro_batches:
            return step_batch
        return replace(step_batch, after=after.next_epoch(), left_out=step_batch.left_out + rest.left_out)

    def _step_at(self, position: Position) -> StepBatch:
        """Returns the step at `position`. If the epoch has none left, it has only the last bad records."""
        assert position.stream is not None
        shape = self._batcher.next_batch(position)
        edges = list(accumulate(map(len, shape.micro_batches), initial=0))
        key = position.stream, edges[-1]
        if self._last is None or self._last[0] != key:
            ranges = [range(*pair) for pair in pairwise(edges)]
            own_places = {place for number in self._own(len(ranges)) for place in ranges[number]}
            self._last = key, self._drawer.draw(position.stream, edges[-1], own_places)
        samples, stream, left_out = self._last[1]
        after = shape.after.model_copy(update={"stream": stream})
        if len(samples) < edges[-1]:
            # Only now is the epoch's length known. An adaptive batch that has outgrown it is cut back.
            adaptation, length = position.adaptation, position.offset + len(samples)
            if adaptation and (adaptation.grown_size or 0) > length > 0:
                adaptation = adaptation.model_copy(update={"grown_size": length})
                return self._step_at(position.model_copy(update={"adaptation": adaptation}))
            if self._drop_last or not samples:
                return replace(shape, micro_batches=(), left_out=left_out)
            after = after.next_epoch()
        micro_batches = self._batcher.cut(tuple(samples), position)
        return replace(shape, micro_batches=micro_batches, after=after, left_out=left_out)
