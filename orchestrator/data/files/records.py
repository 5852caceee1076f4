"""Reads the records that belong to a range of a file's bytes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from orchestrator.data.files.data_file import DataFile
from orchestrator.data.files.formats import format_of
from orchestrator.data.files.formats.interface import BadRecord, Reader
from orchestrator.data.files.ranged_file import PIECE_BYTES


def can_split(file: DataFile) -> bool:
    """Whether a range of the file can be read without reading what lies before it."""
    return format_of(file.path).can_split


def cut_points(file: DataFile) -> list[int] | None:
    """Returns the offsets of a Parquet file's row groups, ascending. For other formats it opens nothing."""
    return _reader(file, 0, file.size, lambda: None).cut_points()


def least_range_bytes(file: DataFile) -> int:
    """Returns the size of the smallest range that is worth reading alone, such as that of a row group."""
    return _reader(file, 0, file.size, lambda: None).least_range_bytes() if can_split(file) else file.size


def read_records(
    file: DataFile,
    start: int,
    stop: int,
    *,
    columns: Sequence[str] | None = None,
    skip: int = 0,
    piece_bytes: int = PIECE_BYTES,
    on_wait: Callable[[], None] = lambda: None,
    yields_bad_records: bool = False,
) -> Iterator[tuple[int, dict[str, Any] | BadRecord]]:
    """Yields the records that belong to the bytes from `start` up to `stop`, each after its number.

    The range's first record has the number 0, and those below `skip` are left out. Ranges that tile a file
    give each record once. In a file that cannot be split, all records belong to byte 0. `on_wait` is called,
    in the caller's thread, several times a second while the store keeps the reader waiting. The file is
    fetched in pieces of `piece_bytes`, and two of them are held at a time.

    Raises `InputError` for a bad record or a file that changed, and `Unreachable` after a long outage. With
    `yields_bad_records`, a record after which the reader can go on is yielded as a `BadRecord` instead.
    """
    if start < min(stop, file.size) and (start == 0 or can_split(file)):
        reader = _reader(file, start, stop, on_wait, piece_bytes)
        reader = replace(reader, yields_bad_records=yields_bad_records)
        yield from enumerate(reader.records(columns, skip), skip)


def locate_record(
    file: DataFile, start: int, stop: int, number: int, *, on_wait: Callable[[], None] = lambda: None
) -> str:
    """Says where a record of `read_records` lies, as in "a.jsonl, line 17". It may read the file again."""
    return f"{file.path}, {_reader(file, start, stop, on_wait).locate(number)}"


def name_record(
    file: DataFile, start: int, stop: int, number: int, record: dict[str, Any] | BadRecord
) -> str:
    """Names a record of `read_records`. Unlike `locate_record`, it reads no records."""
    if isinstance(record, BadRecord):
        return f"{file.path}, {record.place}"
    return f"{file.path}, {_reader(file, start, stop, lambda: None).name(number, record)}"


def _reader(
    file: DataFile, start: int, stop: int, on_wait: Callable[[], None], piece_bytes: int = PIECE_BYTES
) -> Reader:
    format = format_of(file.path)
    stop = min(stop, file.size) if format.can_split else file.size
    return format.reader(file, start, stop, format.compression, on_wait, piece_bytes)
