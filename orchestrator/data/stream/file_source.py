"""A source of a `Stream`: its files, dealt to lanes. The same code runs in a rank and in a loader process."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from orchestrator.batching.blocks import Block, Blocks
from orchestrator.batching.deal import Deal
from orchestrator.data.files import PIECE_BYTES, read_records
from orchestrator.data.own_generators import GeneratorTracker, describe_own_generator
from orchestrator.data.stream.definition import SourceSpec
from orchestrator.data.stream.interface import Monitor, Request
from orchestrator.data.stream.lane import Item, Lane
from orchestrator.data.stream.sublane import PartSize, Sublane
from orchestrator.data.stream.windows import WindowReader
from orchestrator.planning.sources import SourceInfo

# Unless the job gives data.shuffle_buffer, a source's lanes share this much memory for their windows.
_SHUFFLE_BYTES = 64 * 2**20
_MIN_WINDOW_BYTES = 2 * 2**20
_MIN_PIECE_BYTES = 2**18  # Smaller requests to a store would be slow.
_WATCHED_READS = 3  # A process looks for the transforms' own generators in this many reads, and then no more.


class _PinnedBlocks(Blocks):
    """The blocks as they were first cut, since the cursors count them. A file's repair moves only its end."""

    def __init__(self, info: SourceInfo) -> None:
        files = info.files()
        self._ends = {(number, size): max(files[number].size, size) for number, size in info.first_sizes}
        for number, size in info.first_sizes:
            files[number] = files[number]._replace(size=size)
        super().__init__(files, info.block_bytes)

    def __getitem__(self, number: int) -> Block:
        block = super().__getitem__(number)
        return block._replace(stop=self._ends.get((block.file, block.stop), block.stop))


class FileSource:
    """With `in_order`, it has one lane, which gives the records as they lie in the files.

    `bad_samples` is the run's limit on records that are left out. With 0, a bad record is an error.
    """

    def __init__(
        self,
        spec: SourceSpec,
        info: SourceInfo,
        *,
        seed: int,
        shuffle: bool,
        shuffle_buffer: int | None = None,
        in_order: bool = False,
        bad_samples: int = 0,
    ) -> None:
        self.label, self.weight, self.identity = info.label, spec.weight, info.identity
        self._spec, self._files, self._bad_samples = spec, info.files(), bad_samples
        self._seed = seed, "record", f"{info.split} {info.first_name}"
        self._shuffle = shuffle and not in_order
        self._blocks = _PinnedBlocks(info)
        self.lanes = 1 if in_order else info.lanes_in_use
        self._sublanes = max(min(info.sublanes, info.blocks), 1) if self._shuffle else self.lanes
        if not self._shuffle:
            self._window_size = PartSize(math.inf, _MIN_WINDOW_BYTES)
        elif shuffle_buffer:
            self._window_size = PartSize(shuffle_buffer, math.inf)
            self._sublanes = min(self._sublanes, shuffle_buffer * self.lanes)
        else:
            self._window_size = PartSize(math.inf, max(_SHUFFLE_BYTES // self.lanes, _MIN_WINDOW_BYTES))
        self._deals: dict[int, Deal] = {}  # It has the latest epoch's alone.
        self._open: dict[int, tuple[int, Lane]] = {}  # Each lane that this process reads, after its epoch.
        self._watched = 0

    def lane_weights(self, epoch: int) -> Sequence[int]:
        return self._deal(epoch).lane_weights

    def expect(self, request: Request, monitor: Monitor) -> None:
        self._lane(request, monitor).expect(request.cursor)

    def items(self, request: Request, monitor: Monitor) -> Iterator[Item]:
        """Yields the samples one by one, so that those before an error are not lost with it."""
        items = partial(self._lane(request, monitor).items, request.cursor, request.samples)
        if self._watched >= _WATCHED_READS:
            yield from items()
            return
        self._watched += 1
        transforms = (*self._spec.before_pack, *self._spec.after_pack)
        tracker = GeneratorTracker({getattr(fn, "__name__", kind): fn for kind, fn in transforms})
        yield from items()
        if name := tracker.find_history_dependent(lambda: list(items())):
            self._watched = _WATCHED_READS
            monitor.caveat(describe_own_generator(name))

    def close(self) -> None:
        readers = [lane.windows for _, lane in self._open.values()]
        self._open.clear()
        for reader in readers:
            reader.abandon()
        for reader in readers:
            reader.join()

    def _deal(self, epoch: int) -> Deal:
        if epoch not in self._deals:
            key = f"blocks {self._seed} {epoch}" if self._shuffle else None
            self._deals = {epoch: Deal(self._blocks, self.lanes, self._sublanes, key)}
        return self._deals[epoch]

    def _lane(self, request: Request, monitor: Monitor) -> Lane:
        epoch, lane = self._open.get(request.lane, (None, None))
        if lane is None or epoch != request.epoch:
            if lane:
                lane.windows.abandon()
            epoch, deal = request.epoch, self._deal(request.epoch)
            key = deal.key and f"{deal.key} lane {request.lane}"
            windows = self._windows(deal, request.lane)
            lane = Lane(self._spec, (*self._seed, epoch), key, windows, monitor, self._bad_samples)
            self._open[request.lane] = epoch, lane
        return lane

    def _windows(self, deal: Deal, lane: int) -> WindowReader:
        weights = deal.sublane_weights[lane]
        total, piece_bytes = sum(weights.values()), max(PIECE_BYTES // len(weights), _MIN_PIECE_BYTES)
        read = partial(
            read_records,
            columns=self._spec.columns,
            piece_bytes=piece_bytes,
            yields_bad_records=bool(self._bad_samples),
        )
        return WindowReader(
            [
                Sublane(
                    self._files, partial(deal.block, number), read, self._window_size.share(weight, total)
                )
                for number, weight in weights.items()
            ]
        )
