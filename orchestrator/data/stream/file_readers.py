"""The two ways for a rank to read a stream's lanes: by itself, or ahead of time in loader processes."""

import mmap
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestrator.batching.stream_position import Cursor
from orchestrator.data.loader_processes import Failure, LoaderProcesses, Reply
from orchestrator.data.stream.file_source import FileSource
from orchestrator.data.stream.interface import Monitor, Read, Request
from orchestrator.data.stream.lane import Item
from orchestrator.data.stream.packing import whole_sample
from orchestrator.data.stream.samples import copy_sample

_REQUESTS_AHEAD = 4  # A lane is read ahead by as many samples as this many of its requests ask for.
# With more answers outstanding, the sockets between a rank and a process could fill up in both directions.
_MAX_OUTSTANDING = 128
_WAIT_MARK_S = 0.5  # A process that waits for the store renews its mark sooner than this.


def _as_read(request: Request, items: Sequence[Item]) -> Read:
    cursor = items[-1].cursor if items else request.cursor
    left_out = [bad for item in items for bad in item.left_out]
    if items and items[-1].is_end:
        items = items[:-1]
    return Read([item.sample for item in items], [item.origin for item in items], cursor, cursor, left_out)


class DirectReader:
    def __init__(self, sources: Mapping[str, FileSource], monitor: Monitor) -> None:
        self._sources, self._monitor = sources, monitor

    def read(self, requests: Sequence[Request]) -> list[Read]:
        for request in requests:
            self._sources[request.source].expect(request, self._monitor)
        return list(map(self._read, requests))

    def _read(self, request: Request) -> Read:
        self._monitor.progress()
        return _as_read(request, list(self._sources[request.source].items(request, self._monitor)))

    def close(self) -> None:
        for source in self._sources.values():
            source.close()


class _Answer(NamedTuple):
    items: list[Item]
    is_last: bool
    failure: Failure | None  # It follows the items, and matters only if the rank gets that far.
    caveats: list[str]


@dataclass(eq=False)
class _Ahead:
    """The samples that follow `cursor` in one lane, as far as they have been read."""

    process: int
    epoch: int
    cursor: Cursor
    items: deque[Item] = field(default_factory=deque)
    reply: Reply | None = None
    has_ended: bool = False
    failure: Failure | None = None


class PrefetchingReader:
    """Each lane is read by one process, which keeps the lane's window.

    A lane's samples do not depend on the steps that will take them, so no forecast is needed.
    """

    def __init__(self, sources: Mapping[str, FileSource], monitor: Monitor, workers: int) -> None:
        self._sources, self._monitor = sources, monitor
        self._workers = min(workers, sum(source.lanes for source in sources.values()))
        self._processes: LoaderProcesses | None = None
        self._lanes: dict[tuple[str, int], _Ahead] = {}
        self._outstanding: dict[_Ahead, None] = {}  # It is a set that keeps its order.
        # When each process last saw that it waits for the store. The processes share this memory.
        self._waited_at = np.frombuffer(mmap.mmap(-1, 8 * self._workers), np.float64)
        self._process_monitor: _ProcessMonitor | None = None

    def read(self, requests: Sequence[Request]) -> list[Read]:
        for request in requests:
            if len((ahead := self._ahead(request)).items) < request.samples:
                self._ask(ahead, request)
        return list(map(self._read, requests))

    def _read(self, request: Request) -> Read:
        ahead = self._ahead(request)
        while len(ahead.items) < request.samples and not ahead.has_ended:
            self._ask(ahead, request)
            self._receive(ahead)
        if len(ahead.items) < request.samples and ahead.failure:
            del self._lanes[request.source, request.lane]
            raise ahead.failure.exception()
        read = _as_read(
            request, [ahead.items.popleft() for _ in range(min(request.samples, len(ahead.items)))]
        )
        ahead.cursor = read.cursor
        if len(ahead.items) <= request.samples * _REQUESTS_AHEAD // 2:
            self._ask(ahead, request)
        return read

    def close(self) -> None:
        processes, self._processes = self._processes, None
        self._lanes.clear()
        self._outstanding.clear()
        if processes:
            processes.close()

    def _ahead(self, request: Request) -> _Ahead:
        """Returns the lane's samples from the request's cursor on. Another rank may have used some."""
        key = request.source, request.lane
        if (ahead := self._lanes.get(key)) is None:
            process = len(self._lanes) % self._workers
        else:
            process = ahead.process
            while ahead.epoch == request.epoch and (
                ahead.items or ahead.reply or ahead.cursor == request.cursor
            ):
                if ahead.cursor == request.cursor:
                    return ahead
                if ahead.items:
                    ahead.cursor = ahead.items.popleft().cursor
                else:
                    self._receive(ahead)
        ahead = self._lanes[key] = _Ahead(process, request.epoch, request.cursor)
        return ahead

    def _ask(self, ahead: _Ahead, request: Request) -> None:
        if ahead.reply or ahead.has_ended:
            return
        if len(self._outstanding) >= _MAX_OUTSTANDING:
            self._receive(next(iter(self._outstanding)))
        self._processes = self._processes or LoaderProcesses(self._workers, self._answer)
        cursor = ahead.items[-1].cursor if ahead.items else ahead.cursor
        wanted = request._replace(cursor=cursor, samples=request.samples * _REQUESTS_AHEAD)
        ahead.reply = self._processes.submit((ahead.process, wanted), to=ahead.process)
        self._outstanding[ahead] = None

    def _receive(self, ahead: _Ahead) -> None:
        assert ahead.reply is not None
        answer: _Answer = ahead.reply.result(partial(self._on_progress, ahead.process))
        ahead.reply = None
        del self._outstanding[ahead]
        # Tensors that stayed in the answer's memory would each keep a file descriptor open.
        ahead.items.extend(item._replace(sample=copy_sample(item.sample)) for item in answer.items)
        ahead.has_ended, ahead.failure = answer.is_last, answer.failure
        for reason in answer.caveats:
            self._monitor.caveat(reason)
        self._monitor.progress()

    def _on_progress(self, process: int) -> None:
        def has_stopped_waiting() -> bool:
            time.sleep(0.005)
            return bool(time.monotonic() > self._waited_at[process] + _WAIT_MARK_S)

        if time.monotonic() < self._waited_at[process] + _WAIT_MARK_S:
            self._monitor.wait_for_store(has_stopped_waiting)
        self._monitor.progress()

    def _answer(self, message: tuple[int, Request], on_progress: Callable[[], None]) -> _Answer:
        """Answers a request. This runs in a loader process."""
        process, request = message
        monitor = self._process_monitor or _ProcessMonitor(
            on_progress, self._waited_at[process : process + 1]
        )
        self._process_monitor = monitor  # The lanes keep the monitor with which they were opened.
        items, failure = [], None
        try:
            for item in self._sources[request.source].items(request, monitor):
                # A packed sample's pieces would take the whole of their records with them.
                items.append(item._replace(sample=whole_sample(item.sample)))
                on_progress()
        except Exception as error:
            failure = Failure.of(error)
        caveats, monitor.caveats = monitor.caveats, []
        return _Answer(items, len(items) < request.samples or items[-1].is_end, failure, caveats)


class _ProcessMonitor:
    """Passes what happens in a loader process on to its rank."""

    def __init__(self, on_progress: Callable[[], None], waited_at: NDArray[np.float64]) -> None:
        self._on_progress, self._waited_at = on_progress, waited_at
        self.caveats: list[str] = []

    def progress(self) -> None:
        self._on_progress()

    def wait_for_store(self, is_done: Callable[[], bool]) -> None:
        while not is_done():
            self._waited_at[0] = time.monotonic()
            self._on_progress()
        self._waited_at[0] = 0

    def caveat(self, reason: str) -> None:
        self.caveats.append(reason)
