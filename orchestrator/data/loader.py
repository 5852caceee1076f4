"""Gives a rank its batches, whatever kind of data each split is."""

from collections.abc import Callable, Iterator
from typing import Any

from orchestrator.batching import Batcher, MicroBatchSpec
from orchestrator.batching.batcher import MicroBatch
from orchestrator.data.indexed import IndexedData
from orchestrator.data.interface import DataKind, Forecast, Share, SplitFacts, Steps
from orchestrator.data.monitor import RankMonitor
from orchestrator.data.nested import move
from orchestrator.data.stream.definition import Stream
from orchestrator.data.stream.kinds import IterableData, StreamData
from orchestrator.errors import InputError
from orchestrator.model.builder import BuiltRecipe, is_indexed
from orchestrator.planning import Pins
from orchestrator.planning.sources import SourceInfo
from orchestrator.protocol.client import ControlClient

_MakeKind = Callable[[BuiltRecipe, int, RankMonitor], DataKind]


class Loader:
    """`DataKind` describes the methods."""

    def __init__(self, built: BuiltRecipe, splits: int) -> None:
        self._built, self._splits = built, splits
        self._monitor = RankMonitor()
        self._kinds: dict[_MakeKind, DataKind] = {}
        self._kind_of_split: dict[str, DataKind] = {}
        self._pinned: tuple[SourceInfo, ...] = ()

    def report_to(self, client: ControlClient) -> None:
        """From now on, slow reading counts as progress, and caveats reach the controller."""
        self._monitor.client = client

    def pin(self, pins: Pins | None) -> None:
        """Makes streams keep to the files that the run has listed."""
        self._pinned = pins.sources if pins else ()

    def describe(self, split: str) -> SplitFacts:
        return self._kind(split).describe(split, self._pinned)

    def batcher(self, split: str) -> Batcher:
        return self._kind(split).batcher(split)

    def steps(self, batcher: Batcher, share: Share) -> Steps:
        return self._kind("train").steps(batcher, share, self._pinned)

    def in_order(self, split: str) -> Iterator[MicroBatch]:
        return self._kind(split).in_order(split, self._pinned)

    def load(self, spec: MicroBatchSpec, forecast: Forecast) -> Any:
        """Returns the micro-batch's batch, on the rank's device."""
        return self.to_device(self._kind(spec.split).load(spec, forecast))

    def load_early(self, spec: MicroBatchSpec, forecast: Forecast) -> Any:
        """Returns the batch on the CPU. It counts as progress, since no pass follows it yet."""
        batch = self._kind(spec.split).load(spec, forecast)
        self._monitor.progress()
        return batch

    def to_device(self, batch: Any) -> Any:
        device = self._built.device
        return batch if device.type == "cpu" else move(batch, device)

    def indexed(self, split: str) -> IndexedData | None:
        """Returns the split's reader if the split is a dataset with a length."""
        kind = self._kind(split)
        return kind if isinstance(kind, IndexedData) else None

    def close(self) -> None:
        for kind in self._kinds.values():
            kind.close()

    def _kind(self, split: str) -> DataKind:
        if split not in self._kind_of_split:
            make = _kind_for(split, self._built.datasets[split])
            if make not in self._kinds:
                self._kinds[make] = make(self._built, self._splits, self._monitor)
            self._kind_of_split[split] = self._kinds[make]
        return self._kind_of_split[split]


def _kind_for(split: str, dataset: Any) -> _MakeKind:
    if isinstance(dataset, Stream):
        return StreamData
    if is_indexed(dataset):
        return IndexedData
    if hasattr(dataset, "__iter__"):
        return IterableData
    raise InputError(
        f'dataset("{split}") returned a {type(dataset).__name__}, which has no len() and indexing, and '
        "cannot be iterated. Return a list, a map-style dataset, a Stream or another iterable.",
        setting="recipe",
    )
