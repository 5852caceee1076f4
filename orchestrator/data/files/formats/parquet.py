"""Parquet. A row group belongs to the range in which it begins."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from orchestrator.data.files.data_file import DataFile
from orchestrator.data.files.formats.interface import BadRecord, Reader, Record, lacking
from orchestrator.data.files.ranged_file import Span
from orchestrator.errors import InputError
from orchestrator.planning.sources import repair_advice
from orchestrator.store import Unreachable

# These are small because hundreds of ranges are open at once.
_BATCH_BYTES = 2**17
_MOST_BATCH_ROWS = 1024
_COLUMN_BUFFER_BYTES = 2**16
_KEPT_FOOTER_BYTES = 8 * 2**20  # A parsed footer takes several times its size in the file.


class _Group(NamedTuple):
    number: int
    offset: int
    first_row: int
    rows: int


class _Footer(NamedTuple):
    size: int
    metadata: Any
    groups: list[_Group]


_footers: dict[DataFile, _Footer] = {}  # The most recently used is last.


class ParquetReader(Reader):
    def records(self, columns: Sequence[str] | None, skip: int) -> Iterator[Record | BadRecord]:
        import pyarrow.parquet

        footer = self._footer()
        if complaint := lacking(columns, footer.metadata.schema.to_arrow_schema().names):
            raise InputError(f"{self.file.path}: {complaint} {repair_advice(self.file.path)}")
        groups = self._groups(footer)
        while groups and skip >= groups[0].rows:
            skip -= groups.pop(0).rows
        spans = [
            span for group in groups for span in _spans(footer.metadata.row_group(group.number), columns)
        ]
        with self._ranged(spans) as ranged:
            # With a buffer, pyarrow reads a column page by page, however large its row group is.
            parquet = pyarrow.parquet.ParquetFile(
                ranged,
                metadata=footer.metadata,
                buffer_size=_COLUMN_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            for group in groups:
                row, first_wanted, skip = group.first_row, group.first_row + skip, 0
                for batch in self._batches(parquet, group, columns):
                    if row + len(batch) > first_wanted:
                        skipped = max(first_wanted - row, 0)
                        yield from self._convert(batch.slice(skipped), row + skipped)
                    row += len(batch)

    def locate(self, number: int) -> str:
        for group in self._groups(self._footer()):
            if number < group.rows:
                return f"row {group.first_row + number + 1}"
            number -= group.rows
        raise IndexError("The range has no such record.")

    def name(self, number: int, record: Record) -> str:
        return self.locate(number)

    def cut_points(self) -> list[int]:
        return sorted(group.offset for group in self._footer().groups) if self.file.size else []

    def least_range_bytes(self) -> int:
        return self.file.size // max(len(self.cut_points()), 1)

    def _groups(self, footer: _Footer) -> list[_Group]:
        return [group for group in footer.groups if self.start <= group.offset < self.stop]

    def _batches(self, parquet: Any, group: _Group, columns: Sequence[str] | None) -> Iterator[Any]:
        row_bytes = parquet.metadata.row_group(group.number).total_byte_size // group.rows + 1
        rows = min(_BATCH_BYTES // row_bytes + 1, _MOST_BATCH_ROWS)
        with self._decoding(f"rows {group.first_row + 1} to {group.first_row + group.rows}: "):
            yield from parquet.iter_batches(rows, [group.number], columns, use_threads=False)

    def _convert(self, batch: Any, first_row: int) -> Iterator[Record | BadRecord]:
        """Yields the rows before a bad one too, so that what is read does not depend on the batches."""
        try:
            records = batch.to_pylist()
        except (ValueError, OverflowError) as error:
            if len(batch) == 1:
                yield self._bad_record(f"row {first_row + 1}", f"a value cannot be read ({error}).")
                return
            records = (
                r for at in range(len(batch)) for r in self._convert(batch.slice(at, 1), first_row + at)
            )
        yield from records

    def _footer(self) -> _Footer:
        """Keeps the footers of recent files, since a huge file has a huge footer and many ranges."""
        # Threads share the dict without a lock, which a fork could leave locked. Each operation is atomic.
        footer = _footers.pop(self.file, None) or self._read_footer()
        kept_bytes = footer.size
        for file, kept in reversed(_footers.copy().items()):
            kept_bytes += kept.size
            if kept_bytes > _KEPT_FOOTER_BYTES:
                _footers.pop(file, None)
        _footers[self.file] = footer
        return footer

    def _read_footer(self) -> _Footer:
        import pyarrow.parquet

        end = self._read(max(self.file.size - 8, 0), self.file.size)
        size = int.from_bytes(end[:4], "little") + len(end)
        if not end.endswith(b"PAR1") or size > self.file.size:
            raise self._damaged("Parquet", "it does not end as one does")
        data = self._read(self.file.size - size, self.file.size)
        with self._decoding(""):
            metadata = pyarrow.parquet.read_metadata(pyarrow.BufferReader(data))
        described = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        first_rows = itertools.accumulate((group.num_rows for group in described), initial=0)
        groups = [
            _Group(index, _span(group.column(0))[0], first_row, group.num_rows)
            for index, (group, first_row) in enumerate(zip(described, first_rows, strict=False))
            if group.num_rows
        ]
        if any(not 0 <= group.offset < self.file.size - size for group in groups):
            raise self._damaged("Parquet", "its footer places rows outside it")
        return _Footer(max(size, 2**14), metadata, groups)

    def _read(self, start: int, stop: int) -> bytes:
        with self._ranged([(start, stop)]) as ranged:
            ranged.seek(start)
            return ranged.read(stop - start)

    @contextlib.contextmanager
    def _decoding(self, place: str) -> Iterator[None]:
        import pyarrow

        try:
            yield
        except (Unreachable, MemoryError):
            raise
        except (OSError, pyarrow.ArrowException) as error:
            raise self._damaged("Parquet", f"{place}{error}") from error


def _spans(group: Any, columns: Sequence[str] | None) -> Iterator[Span]:
    for chunk in map(group.column, range(group.num_columns)):
        if columns is None or any(f"{chunk.path_in_schema}.".startswith(f"{name}.") for name in columns):
            yield _span(chunk)


def _span(chunk: Any) -> Span:
    start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    return start, start + chunk.total_compressed_size
