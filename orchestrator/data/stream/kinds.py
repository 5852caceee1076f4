"""The two kinds of data that have no length: a `Stream`, and any other iterable."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

from orchestrator.batching import Batcher, MicroBatchSpec, make_batcher, most_ranks
from orchestrator.batching.batcher import MicroBatch
from orchestrator.batching.sized import SizedBatcher
from orchestrator.batching.stream_position import LANE_START
from orchestrator.data.interface import Forecast, Share, SplitFacts, Steps
from orchestrator.data.micro_batches import collate, one_thread
from orchestrator.data.monitor import RankMonitor
from orchestrator.data.stream.definition import SourceSpec, sources_of
from orchestrator.data.stream.drawing import Drawer, DrawnSample, Take, empty_error
from orchestrator.data.stream.file_readers import DirectReader, PrefetchingReader
from orchestrator.data.stream.file_source import FileSource
from orchestrator.data.stream.interface import Read, Reader, Request, Source
from orchestrator.data.stream.iterables import IterableSource, has_state
from orchestrator.data.stream.listing import describe_sources
from orchestrator.data.stream.packing import stack_packed, whole_sample
from orchestrator.data.stream.samples import copy_sample
from orchestrator.data.stream.sizing import default_lanes
from orchestrator.data.stream.steps import StreamSteps
from orchestrator.errors import InputError
from orchestrator.model.builder import BuiltRecipe
from orchestrator.model.hooks import overrides
from orchestrator.planning.sources import IterableInfo, SourceInfo, Streams
from orchestrator.recipe import Context
from orchestrator.spec import DynamicBatching, NoBatching
from orchestrator.store import with_retries

_Opened = tuple[Mapping[str, Source], Reader]


class _DrawnData(ABC):
    """Data whose steps are drawn from lanes. A subclass says what the sources of a split are."""

    def __init__(self, built: BuiltRecipe, splits: int, monitor: RankMonitor) -> None:
        self._built, self._splits, self._monitor = built, splits, monitor
        self._opened: dict[tuple[str, bool], _Opened] = {}

    @abstractmethod
    def describe(self, split: str, pinned: Sequence[SourceInfo]) -> SplitFacts: ...

    @abstractmethod
    def _open(self, split: str, pinned: Sequence[SourceInfo], *, trains: bool) -> _Opened:
        """Returns the split's sources and their reader. Unless it `trains`, each source has one lane."""

    def batcher(self, split: str) -> Batcher:
        job = self._built.job
        if isinstance(job.batching, DynamicBatching):
            raise InputError(
                f'batching.kind is dynamic, and dataset("{split}") has no length. That kind sorts thousands '
                "of samples by length, so every rank would have to read all of the data. Choose another "
                "kind, and avoid padding with a Stream's pack().",
                setting="batching.kind",
            )
        # The lanes do the shuffling, so the batcher only counts.
        spec = job.batching.model_copy(update={"shuffle": False})
        return make_batcher(spec, seed=job.seed, length=sys.maxsize, splits=self._splits)

    def steps(self, batcher: Batcher, share: Share, pinned: Sequence[SourceInfo]) -> Steps:
        assert isinstance(batcher, SizedBatcher)
        job = self._built.job
        drawer = Drawer(*self._sources("train", pinned, trains=True), job.seed, share.gather, self._monitor)
        return StreamSteps(drawer, batcher, share.micro_batches, drop_last=job.batching.drop_last)

    def in_order(self, split: str, pinned: Sequence[SourceInfo]) -> Iterator[MicroBatch]:
        sources, reader = self._sources(split, pinned, trains=False)
        size = len(next(self.batcher(split).in_order()))
        for name, source in sources.items():
            cursor, count = LANE_START, size
            while count == size:
                take = Take(reader, Request(name, 0, 0, cursor, size))
                if count := len(take.read().samples):
                    yield tuple(DrawnSample(take, number) for number in range(count))
                elif cursor == LANE_START:
                    raise empty_error(source.label)
                cursor = take.read().cursor

    def load(self, spec: MicroBatchSpec, forecast: Forecast) -> Any:
        samples = [sample.load() for sample in spec.indices]
        # A micro-batch may be loaded again, so the recipe gets copies. The default `collate` makes its own.
        if overrides(self._built.recipe, "collate") or isinstance(self._built.job.batching, NoBatching):
            samples = copy_sample(samples)
        elif batch := stack_packed(samples):
            return batch
        with one_thread():
            return collate(self._built, spec, list(map(whole_sample, samples)))

    def close(self) -> None:
        while self._opened:
            self._opened.popitem()[1][1].close()

    def _sources(self, split: str, pinned: Sequence[SourceInfo], *, trains: bool) -> _Opened:
        if (split, trains) not in self._opened:
            sources, reader = self._open(split, pinned, trains=trains)
            self._opened[split, trains] = sources, _IsolatedReader(reader, self._built.recipe.context)
        return self._opened[split, trains]


class StreamData(_DrawnData):
    def describe(self, split: str, pinned: Sequence[SourceInfo]) -> SplitFacts:
        self.batcher(split)  # This refuses a kind of batching that cannot work.
        return SplitFacts(streams=self._describe(sources_of(self._built.datasets[split]), split, pinned))

    def _describe(self, specs: Sequence[SourceSpec], split: str, pinned: Sequence[SourceInfo]) -> Streams:
        job = self._built.job
        lanes = job.data.lanes or default_lanes(most_ranks(job.batching, self._splits))
        describe = partial(describe_sources, specs, split, lanes, pinned)
        return with_retries(describe, job.recovery.stall_timeout_s, lambda _: self._monitor.progress())

    def _open(self, split: str, pinned: Sequence[SourceInfo], *, trains: bool) -> _Opened:
        job, sources = self._built.job, {}
        known = {info.name: info for info in pinned if info.split == split}
        for spec in sources_of(self._built.datasets[split]):
            # A split that only `evaluate` or `predict` asks for is no part of the run, and is listed now.
            info = known.get(spec.name or split) or self._describe([spec], split, ()).sources[0]
            sources[info.name] = FileSource(
                spec,
                info,
                seed=job.seed,
                shuffle=job.batching.shuffle,
                shuffle_buffer=job.data.shuffle_buffer,
                in_order=not trains,
                bad_samples=job.guard.bad_samples if trains else 0,
            )
        if job.data.workers:
            return sources, PrefetchingReader(sources, self._monitor, job.data.workers)
        return sources, DirectReader(sources, self._monitor)


class IterableData(_DrawnData):
    def __init__(self, built: BuiltRecipe, splits: int, monitor: RankMonitor) -> None:
        super().__init__(built, splits, monitor)
        self._dataset = built.recipe.dataset  # The recipe's `setup` may hide the method with an attribute.
        self._used: set[str] = set()

    def describe(self, split: str, pinned: Sequence[SourceInfo]) -> SplitFacts:
        self.batcher(split)  # This refuses a kind of batching that cannot work.
        dataset = self._built.datasets[split]
        if split == "train" and self._built.job.guard.bad_samples:
            raise InputError(
                f'guard.bad_samples is set, but dataset("train") returned a {type(dataset).__name__}, and an '
                "iterator cannot go on after an error. Return a Stream or a dataset with a length, or catch "
                "the error inside the iterable and remove the setting.",
                setting="guard.bad_samples",
            )
        info = IterableInfo(split=split, kind=type(dataset).__name__, has_state=has_state(dataset))
        return SplitFacts(streams=Streams(iterables=(info,)))

    def _open(self, split: str, pinned: Sequence[SourceInfo], *, trains: bool) -> _Opened:
        make, seed = partial(self._unused, split), self._built.job.seed
        source = IterableSource(make, split, seed, self._monitor, uses_state=trains)
        return {split: source}, source

    def _unused(self, split: str) -> Any:
        """Returns the dataset as it is before any use, so that no pass over it depends on an earlier one."""
        if split in self._used:
            return self._dataset(split)
        self._used.add(split)
        return self._built.datasets[split]


class _IsolatedReader:
    """Runs the user's code in a rank as it runs in a loader process, which is forked from inside here."""

    def __init__(self, reader: Reader, context: Context) -> None:
        self._reader, self._context = reader, context

    def read(self, requests: Sequence[Request]) -> list[Read]:
        step, self._context.step = self._context.step, _UnknownStep()  # type: ignore[assignment]
        try:
            with one_thread():
                return self._reader.read(requests)
        finally:
            self._context.step = step

    def close(self) -> None:
        self._reader.close()


class _UnknownStep:
    """Takes the place of `context.step` while a stream is read, and raises when it is used as a number."""

    def _refuse(self, *_: object) -> NoReturn:
        raise InputError(
            "context.step was used while the data was read, which happens before the step is known. "
            "Use it in collate() or loss() instead.",
            setting="recipe",
        )

    __index__ = __bool__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = _refuse
