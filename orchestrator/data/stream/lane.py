"""Makes one lane's samples: it shuffles each window of records, applies the transforms, and packs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, NoReturn

from orchestrator.batching import BadSample
from orchestrator.batching.permutation import permute
from orchestrator.batching.stream_position import LANE_START, Cursor
from orchestrator.data.files import BadRecord
from orchestrator.data.sample_errors import GUARD_HINT, describe_failure, is_fault_of_sample
from orchestrator.data.stream.bad_records import BadRecords
from orchestrator.data.stream.definition import SourceSpec, Transform
from orchestrator.data.stream.interface import Monitor
from orchestrator.data.stream.packing import PackedSample, Packer
from orchestrator.data.stream.samples import copy_sample
from orchestrator.data.stream.sublane import Origin
from orchestrator.data.stream.windows import FIRST_WINDOW, Window, WindowReader, WindowStart
from orchestrator.errors import InputError
from orchestrator.model.seeding import seed_generators

Place = tuple[WindowStart, int, int, int, int]
"""What a cursor stands for. From it, a lane goes on after reading only one window again.

After the window, it counts what is used up: the window's records, the next record's outputs (`flat_map` gives
several), the next output's tokens, and the outputs of the next packed sample. It is a plain tuple because one
is made for every sample.
"""
_OutputPlace = tuple[WindowStart, int, int]
_END: Place = ("end", 0, 0, 0, 0)  # No request starts here.


def _place_of(cursor: Cursor) -> Place:
    if cursor == LANE_START:
        return FIRST_WINDOW, 0, 0, 0, 0
    window, used, outputs, tokens, samples = cursor.split(";")
    return window, int(used), int(outputs), int(tokens), int(samples)


class Item(NamedTuple):
    """A sample. If bad records follow a lane's last sample, one more item with no sample brings them."""

    sample: Any
    origin: Origin | None  # A packed sample has the origin of the record with which it begins.
    after: Place
    left_out: tuple[BadSample, ...] = ()  # The bad records since the item before.

    @property
    def is_end(self) -> bool:
        return self.after == _END

    @property
    def cursor(self) -> Cursor:
        return "{};{};{};{};{}".format(*self.after)


class Lane:
    """One lane in one epoch. What it keeps between two calls only saves time.

    `seed` starts the seed of every record, and `shuffle_key` is None if the records keep their order.
    `bad_samples` is the run's limit on records that are left out.
    """

    def __init__(
        self,
        spec: SourceSpec,
        seed: tuple[int, str, str, int],
        shuffle_key: str | None,
        windows: WindowReader,
        monitor: Monitor,
        bad_samples: int = 0,
    ) -> None:
        self._bad_samples = bad_samples
        self._spec, self._seed, self._shuffle_key = spec, seed, shuffle_key
        self.windows, self._monitor = windows, monitor
        self._window: Window | None = None  # Its records are in shuffled order.
        self._items: Iterator[Item] = iter(())
        self._cursor: Cursor | None = None  # The place from which `_items` goes on.

    def expect(self, cursor: Cursor) -> None:
        if cursor != self._cursor:
            start = _place_of(cursor)[0]
            if not (self._window and self._window.start == start):
                self.windows.read_ahead(start)

    def items(self, cursor: Cursor, count: int) -> Iterator[Item]:
        """Yields the next `count` samples after `cursor`, or fewer if the lane runs out."""
        if cursor != self._cursor:
            self._items = self._samples(_place_of(cursor))
        self._cursor = None  # An error ends the generator.
        item = None
        for item in islice(self._items, count):
            yield item
        self._cursor = item.cursor if item else cursor

    def _samples(self, start: Place) -> Iterator[Item]:
        bad = BadRecords(self._bad_samples)
        if self._spec.pack_length:
            items = self._packed(start, self._spec.pack_length, bad)
        else:
            items = (Item(output, origin, after) for output, origin, _, after in self._outputs(start, bad))
        return _with_left_out(items, bad) if self._bad_samples else items

    def _packed(self, start: Place, length: int, bad: BadRecords) -> Iterator[Item]:
        """Yields the packed samples. The last tokens of the lane, too few for a sample, are left out."""
        packer, (token, skipped) = Packer(length), start[3:]
        for output, origin, at, after in self._outputs(start, bad):
            try:
                tokens = packer.begin_record(output)
            except Exception as error:
                _blame(error, origin)
            while token < tokens:
                if packer.room == length:
                    first, first_origin = (*at, token), origin
                stop = min(token + packer.room, tokens)
                packer.add(token, stop)
                token = stop
                if packer.room:
                    break
                end = (*at, token, 0) if token < tokens else after
                if not self._spec.after_pack:
                    yield Item(packer.take(), first_origin, end)
                    continue
                if skipped:  # The bad records within this packed sample came with its first output.
                    bad.take()
                samples = self._apply_after_pack(packer.take(), first_origin, first[2:], bad)
                for done, sample in enumerate(samples[skipped:], skipped + 1):
                    yield Item(sample, first_origin, end if done == len(samples) else (*first, done))
                skipped = 0
            token = 0

    def _outputs(self, start: Place, bad: BadRecords) -> Iterator[tuple[Any, Origin, _OutputPlace, Place]]:
        """Yields what the transforms before `pack` give, each with where it is and the place after it."""
        following: WindowStart | None = start[0]
        first, skipped = start[1:3]
        while following is not None:
            window = self._window_at(following)
            halfway = max(first, (len(window.records) - 1) // 2)
            for used in range(first, len(window.records)):
                if used == halfway and window.following:
                    self.windows.read_ahead(window.following)
                origin, record = window.records[used]
                outputs = self._apply_before_pack(record, origin, bad)
                if not outputs:  # A filter may pass nothing for a long time.
                    self._monitor.progress()
                for number in range(skipped, len(outputs)):
                    after = (used, number + 1) if number + 1 < len(outputs) else (used + 1, 0)
                    yield (
                        outputs[number],
                        origin,
                        (window.start, used, number),
                        (window.start, *after, 0, 0),
                    )
                skipped = 0
            following, first = window.following, 0

    def _window_at(self, start: WindowStart) -> Window:
        if self._window is None or self._window.start != start:
            window = self.windows.take(start, self._monitor)
            if self._shuffle_key is not None:
                key, size = f"{self._shuffle_key} {window.start}", len(window.records)
                window = window._replace(records=[window.records[n] for n in permute(key, size, range(size))])
            self._window = window
        return self._window

    def _apply_before_pack(
        self, record: dict[str, Any] | BadRecord, origin: Origin, bad: BadRecords
    ) -> list[Any]:
        if isinstance(record, BadRecord):
            bad.add(BadSample(origin.name(record), record.problem))
            return []
        try:
            return self._apply(self._spec.before_pack, record, origin)
        except Exception as error:
            again = partial(self._apply, self._spec.before_pack, record, origin)
            failure = self._confirm(error, again, origin)
        bad.add(BadSample(origin.name(record), failure))
        return []

    def _apply_after_pack(
        self, sample: PackedSample, origin: Origin, within: tuple[int, int], bad: BadRecords
    ) -> list[Any]:
        def apply() -> list[Any]:
            return self._apply(self._spec.after_pack, sample.tensors(), origin, *within)

        try:
            return apply()
        except Exception as error:
            failure = self._confirm(error, apply, origin)
        part = f" of part {within[0] + 1}" if within[0] else ""
        bad.add(BadSample(f"{origin.name({})}, the packed sample from token {within[1] + 1}{part}", failure))
        self._monitor.progress()
        return []

    def _confirm(self, error: Exception, again: Callable[[], object], origin: Origin) -> str:
        """Describes the error if its record is to be left out, and raises it otherwise."""
        if not is_fault_of_sample(error):
            _blame(error, origin)
        if not (self._bad_samples and _fails(again)):
            _blame(error, origin, suggests_guard=not self._bad_samples)
        return describe_failure(error)

    def _apply(self, transforms: Sequence[Transform], value: Any, origin: Origin, *within: int) -> list[Any]:
        """Runs transforms on a record or, if `within` says where in the record it begins, a packed sample."""
        if not transforms:
            return [value]
        seed_generators(*self._seed, origin.block.file, origin.block.start, origin.number, *within)
        values = [value if within else copy_sample(value)]  # A window's record may be needed again.
        for transform in transforms:
            values = [output for each in values for output in _run(transform, each)]
        return values


def _with_left_out(items: Iterator[Item], bad: BadRecords) -> Iterator[Item]:
    for item in items:
        yield item._replace(left_out=left_out) if (left_out := bad.take()) else item
    if left_out := bad.take():
        yield Item(None, None, _END, left_out)


def _fails(work: Callable[[], object]) -> bool:
    try:
        work()
    except Exception as error:
        return is_fault_of_sample(error)
    return False


def _run(transform: Transform, value: Any) -> Sequence[Any]:
    result = transform.fn(value)
    if transform.kind == "filter":
        return [value] if result else []
    if result is None or (transform.kind == "flat_map" and isinstance(result, Mapping | str | bytes)):
        wanted = "the new record" if transform.kind == "map" else "a list of records, which may be empty"
        raise InputError(
            f"The function given to {transform.kind}() returned {result!r:.80}. Return {wanted}.",
            setting="recipe",
        )
    return [result] if transform.kind == "map" else list(result)


def _blame(error: Exception, origin: Origin, *, suggests_guard: bool = False) -> NoReturn:
    """Raises the error again, with the file and the row of the record that caused it."""
    if isinstance(error, InputError):
        raise InputError(f"{origin.locate()}: {error}", setting=error.setting) from None
    error.add_note(f"That was in {origin.locate()}.")
    if suggests_guard:
        error.add_note(GUARD_HINT)
    raise error
