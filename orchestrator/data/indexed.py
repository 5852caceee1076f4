"""Reads datasets that have a length and indexing, in the rank itself or ahead of time in loader processes.

With loader processes, the rank itself never indexes a dataset. Many datasets open a file on first use, and
every later fork would then share that file's offset with the others.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from orchestrator.batching import Batcher, MicroBatchSpec, make_batcher
from orchestrator.batching.batcher import MicroBatch
from orchestrator.data.interface import Forecast, Share, SplitFacts, Steps
from orchestrator.data.loader_processes import Failure, LoaderProcesses, Reply
from orchestrator.data.micro_batches import Loaded, MicroBatchReader, one_thread
from orchestrator.data.monitor import RankMonitor
from orchestrator.model.builder import BuiltRecipe
from orchestrator.planning.sources import SourceInfo

_REQUESTS_PER_PROCESS = 2  # While the rank takes one answer, the process is working on the next.
_MAX_LENGTHS_PER_REQUEST = 256


class _LengthRequest(NamedTuple):
    split: str
    epoch: int
    step: int
    indices: list[int]


class _TrialRequest(NamedTuple):
    spec: MicroBatchSpec


_Request = MicroBatchSpec | _LengthRequest | _TrialRequest


class IndexedData:
    def __init__(self, built: BuiltRecipe, splits: int, monitor: RankMonitor) -> None:
        self._built, self._splits, self._monitor = built, splits, monitor
        self._reader = MicroBatchReader(built)
        self._workers = built.job.data.workers
        self._processes: LoaderProcesses | None = None
        self._has_loaded = False
        self._forecast: Iterator[MicroBatchSpec] = iter(())
        self._prefetched: deque[tuple[MicroBatchSpec, Reply]] = deque()

    def describe(self, split: str, pinned: Sequence[SourceInfo]) -> SplitFacts:
        return SplitFacts(length=len(self._built.datasets[split]))

    def batcher(self, split: str) -> Batcher:
        job = self._built.job
        return make_batcher(
            job.batching,
            seed=job.seed,
            length=len(self._built.datasets[split]),
            splits=self._splits,
            sample_lengths=partial(self._lengths, split),
            weights=self._built.sample_weights if split == "train" else None,
        )

    def steps(self, batcher: Batcher, share: Share, pinned: Sequence[SourceInfo]) -> Steps:
        return batcher

    def in_order(self, split: str, pinned: Sequence[SourceInfo]) -> Iterator[MicroBatch]:
        return self.batcher(split).in_order()

    def load(self, spec: MicroBatchSpec, forecast: Forecast) -> Any:
        self._has_loaded = True
        if self._workers:
            batch, caveat = self._take_prefetched(spec, forecast)
        else:
            with one_thread():
                batch, caveat = self._reader.read(spec)
        if caveat:
            self._monitor.caveat(caveat)
        return batch

    def try_samples(self, spec: MicroBatchSpec) -> list[str | None]:
        """Returns why each sample cannot be loaded, or None if it can. Any other error is raised."""
        if not self._workers:
            with one_thread():
                return self._reader.try_samples(spec, self._monitor.progress)
        failures: list[str | None] = self._submit(_TrialRequest(spec)).result(self._monitor.progress)
        return failures

    def close(self) -> None:
        processes, self._processes, self._forecast = self._processes, None, iter(())
        self._prefetched.clear()
        if processes:
            processes.close()

    def _take_prefetched(self, spec: MicroBatchSpec, forecast: Forecast) -> Loaded:
        if not self._prefetched or self._prefetched[0][0] != spec:
            self._prefetched.clear()
            self._forecast = iter(forecast())
        for ahead in islice(
            self._forecast, _REQUESTS_PER_PROCESS * self._workers + 1 - len(self._prefetched)
        ):
            self._prefetched.append((ahead, self._submit(ahead)))
        loaded: Loaded = self._prefetched.popleft()[1].result()
        return loaded

    def _lengths(self, split: str, epoch: int, indices: Iterable[int]) -> Generator[Any, None, None]:
        if self._workers:
            yield from self._lengths_from_processes(split, epoch, iter(indices))
            return
        for index in indices:
            length = self._reader.length(split, epoch, index)
            self._monitor.progress()
            yield length

    def _lengths_from_processes(self, split: str, epoch: int, indices: Iterator[int]) -> Iterator[Any]:
        """Yields the samples' lengths from the loader processes.

        The caller may stop at any sample, so the processes never run far ahead of what it has taken.
        """
        replies: deque[Reply] = deque()
        taken, most_replies = 0, _REQUESTS_PER_PROCESS * self._workers
        step = self._built.recipe.context.step
        try:
            while True:
                size = min(1 + taken // (4 * most_replies), _MAX_LENGTHS_PER_REQUEST)
                while len(replies) < most_replies and (some := list(islice(indices, size))):
                    replies.append(self._submit(_LengthRequest(split, epoch, step, some)))
                if not replies:
                    return
                lengths = replies.popleft().result(self._monitor.progress)
                self._monitor.progress()
                taken += len(lengths)
                for length in lengths:
                    if isinstance(length, Failure):
                        raise length.exception()
                    yield length
        finally:
            # The plan needs lengths before `setup` has run, but batches must come from processes that were
            # forked after it.
            if not self._has_loaded:
                self.close()

    def _submit(self, request: _Request) -> Reply:
        self._processes = self._processes or LoaderProcesses(self._workers, self._answer)
        return self._processes.submit(request)

    def _answer(self, request: _Request, on_progress: Callable[[], None]) -> Any:
        """Answers a request. This runs in a loader process."""
        if isinstance(request, MicroBatchSpec):
            return self._reader.read(request)
        if isinstance(request, _TrialRequest):
            return self._reader.try_samples(request.spec, on_progress)
        self._built.recipe.context.step = request.step
        lengths = []
        for index in request.indices:
            try:
                lengths.append(self._reader.length(request.split, request.epoch, index))
            except Exception as error:  # The error matters only if the rank gets as far as this sample.
                return [*lengths, Failure.of(error)]
            on_progress()
        return lengths
