"""Reads one sequence of blocks, which gives one part of each of its lane's windows."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

from orchestrator.batching.blocks import Block, SourceFile
from orchestrator.data.files import BadRecord, DataFile, locate_record, name_record
from orchestrator.errors import InputError

_Record = dict[str, Any] | BadRecord


class Origin(NamedTuple):
    """Where a record lies."""

    file: DataFile
    block: Block
    number: int  # It counts within the block.

    def __str__(self) -> str:
        within = f" from byte {self.block.start:,}" if self.block.start else ""
        return f"{self.file.path} (record {self.number + 1}{within})"

    def name(self, record: _Record) -> str:
        """Names the record that lies here, in the same way in every epoch and on every rank."""
        return name_record(self.file, self.block.start, self.block.stop, self.number, record)

    def locate(self) -> str:
        """Names the line or row in the whole file, which may take another reading of it."""
        try:
            return locate_record(self.file, self.block.start, self.block.stop, self.number)
        except (InputError, OSError):  # That must not hide the error for which the place is wanted.
            return str(self)


class PartStart(NamedTuple):
    block: int = 0  # It counts within the sublane.
    record: int = 0  # It counts within the block.
    # How many records to ask for, or 0 before the part is first read. The window's shuffle depends on it, so
    # it must stay as it is if a resume changes the records' size, as other `columns` do.
    length: int = 0


class Part(NamedTuple):
    start: PartStart  # It has the length.
    records: list[tuple[Origin, _Record]]
    following: PartStart  # After the sublane's last record, it may name a block that does not exist.


class PartSize(NamedTuple):
    """A part ends at whichever of these limits comes first, but not before it has a record."""

    records: float
    nbytes: float

    def share(self, weight: int, total: int) -> "PartSize":
        # A part ends once it has reached the limit, so taking a half off rounds to the nearest record.
        return PartSize(self.records * weight / total - 0.5, self.nbytes * weight / total)


class _Abandoned(BaseException):
    """Ends a thread whose records are no longer wanted."""


class Sublane:
    """`block_at` returns the sublane's block of a number, and `read` is `read_records` with its options."""

    def __init__(
        self,
        files: Sequence[SourceFile],
        block_at: Callable[[int], Block | None],
        read: Callable[..., Iterator[tuple[int, _Record]]],
        size: PartSize,
    ) -> None:
        self._files, self._block_at, self._read, self._size = files, block_at, read, size
        self._records: Iterator[tuple[int, Origin, _Record]] = iter(())
        self._next: PartStart | None = None  # The place from which `_records` goes on.
        self.is_abandoned = False

    def read_part(self, start: PartStart) -> Part:
        """It is fastest if `start` is where the last part ended, or later in the same block."""
        if not (self._next and self._next.block == start.block and self._next.record <= start.record):
            self._records = self._read_from(start)
        self._next = None  # An error ends the generator.
        most_records, most_bytes = PartSize(start.length, math.inf) if start.length else self._size
        records, nbytes, block = [], 0, start.block
        for block, origin, record in self._records:
            if block == start.block and origin.number < start.record:  # Another rank has used it.
                continue
            records.append((origin, record))
            nbytes += _memory_of(record)
            if len(records) >= most_records or nbytes >= most_bytes:
                self._next = PartStart(block, origin.number + 1)
                return Part(start._replace(length=len(records)), records, self._next)
        self._next = PartStart(next(number for number in count(block) if self._block_at(number) is None))
        # With a length of one more, a rank that reads this part again comes to the sublane's end too.
        return Part(start._replace(length=len(records) + 1), records, self._next)

    def has_ended(self, start: PartStart) -> bool:
        return self._block_at(start.block) is None

    def _read_from(self, start: PartStart) -> Iterator[tuple[int, Origin, _Record]]:
        for place in count(start.block):
            if (block := self._block_at(place)) is None:
                return
            file, skip = DataFile(*self._files[block.file][:3]), start.record if place == start.block else 0
            for number, record in self._read(file, *block[1:], skip=skip, on_wait=self._end_if_abandoned):
                self._end_if_abandoned()
                yield place, Origin(file, block, number), record

    def _end_if_abandoned(self) -> None:
        if self.is_abandoned:
            raise _Abandoned


def _memory_of(value: Any) -> int:
    """Estimates the bytes that a value takes. Windows end by it, so no Python version may change it."""
    kind = type(value)
    if kind is str or kind is bytes:
        return 64 + len(value)
    if kind is dict:
        return 256 + sum(map(_memory_of, value.values()))
    if kind is list and value:
        return 64 + (32 * len(value) if type(value[0]) in (int, float) else sum(map(_memory_of, value)))
    return 32 + int(getattr(value, "nbytes", 0))
