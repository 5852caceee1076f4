"""The interface that every kind of batching implements, and the order of an epoch's samples."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from orchestrator.batching.noise import GradientNorms
from orchestrator.batching.permutation import permute
from orchestrator.batching.position import ORDER_VERSION, Position
from orchestrator.errors import InputError
from orchestrator.spec import Batching

_BLOCK_SIZE = 1024

MicroBatch = tuple[Any, ...]
"""One micro-batch's samples, of which there is at least one.

Each is an index into the dataset or, for a stream, an object that can load the sample.
"""


class BadSample(NamedTuple):
    """A sample that cannot be loaded."""

    name: str  # Its index, or a stream's file and record.
    error: str


@dataclass(frozen=True)
class StepBatch:
    """One step's samples, all from one epoch."""

    epoch: int
    micro_batches: tuple[MicroBatch, ...]
    after: Position
    growth: float = 1.0
    """The nominal batch size divided by the job's `size`. The caller rescales the LR from it."""
    left_out: tuple[BadSample, ...] = ()
    numbers: tuple[int, ...] = ()
    """If an audit has moved the micro-batches to other places, this has the number that each one had."""


@dataclass(frozen=True)
class SampleOrder:
    """Each epoch's order of a dataset of `length` samples."""

    seed: int
    length: int
    shuffle: bool

    def indices(self, epoch: int, start: int, count: int) -> list[int]:
        """Returns `count` indices from place `start` on, or fewer if the epoch ends first."""
        stop = min(start + count, self.length)
        if not self.shuffle:
            return list(range(start, stop))
        key, indices = f"samples {self.seed} {epoch}", []
        for first in range(start - start % _BLOCK_SIZE, stop, _BLOCK_SIZE):
            indices += _permuted_block(key, self.length, first)[max(start - first, 0) : stop - first]
        return indices

    def walk(self, epoch: int, start: int) -> Iterator[int]:
        """Yields the epoch's indices from `start` on, for a caller that cannot say how many it needs."""
        for offset in range(start, self.length, _BLOCK_SIZE):
            yield from self.indices(epoch, offset, _BLOCK_SIZE)


@lru_cache(maxsize=1)
def _permuted_block(key: str, length: int, first: int) -> list[int]:
    """Returns a block of the permutation, since a thousand places take hardly longer than one."""
    return permute(key, length, range(first, min(first + _BLOCK_SIZE, length)))


class Batcher(ABC):
    """Turns positions into steps. It holds no position, so a prefetcher and a trainer can share one."""

    wants_norms = False
    """Whether `observe` uses its gradients."""

    def __init__(self, spec: Batching, order: SampleOrder) -> None:
        self._kind = spec.kind
        self._drop_last = spec.drop_last
        self._order = order

    def start(self) -> Position:
        return Position(kind=self._kind)

    def next_batch(self, position: Position) -> StepBatch:
        """Returns the step at `position`. The same position always gives the same step.

        A position saved under other settings, or with a longer dataset, may have no step left in its epoch.
        The result is then the first step of the next epoch.
        """
        if position.order_version > ORDER_VERSION:
            raise InputError(
                f"The run was saved with version {position.order_version} of the sample order, and this "
                f"orchestrator knows up to version {ORDER_VERSION}. Upgrade orchestrator to resume it."
            )
        if position.kind != self._kind:
            raise InputError(
                f"batching.kind is {self._kind.as_str()}, but the run was saved with "
                f"{position.kind.as_str()}. Set it back, or start a new run.",
                setting="batching.kind",
            )
        if self._order.length == 0:
            raise InputError(
                "The dataset is empty. Return at least one sample from dataset().", setting="recipe"
            )
        return self._next_batch(position)

    def observe(self, step_batch: StepBatch, gradients: GradientNorms) -> Position:
        """Returns the position that follows training on `step_batch`.

        `step_batch` must come from the position that the last `observe` returned. A batch that was prefetched
        from an earlier position may have the same samples, but lacks the measurements made in between.
        """
        return step_batch.after

    @abstractmethod
    def _next_batch(self, position: Position) -> StepBatch: ...

    @abstractmethod
    def steps_per_epoch(self) -> int:
        """Returns the number of steps in an epoch.

        It is exact, except for `dynamic` (estimated from the first window) and `adaptive` (counted at
        `size`).
        """

    @abstractmethod
    def in_order(self) -> Iterator[MicroBatch]:
        """Yields every sample once, in dataset order, in micro-batches no larger than those of training."""
