"""The base class of the formats' readers."""

import abc
import contextlib
import io
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.data.files.data_file import DataFile
from orchestrator.data.files.ranged_file import RangedFile, Span
from orchestrator.errors import InputError
from orchestrator.planning.sources import repair_advice
from orchestrator.store import Unreachable

Record = dict[str, Any]

LONGEST_LINE_BYTES = 2**28
_BUFFER_BYTES = 2**16


@dataclass(frozen=True)
class BadRecord:
    """Takes the place of a record that cannot be parsed, so that the records after it keep their numbers."""

    place: str
    problem: str


@dataclass(frozen=True)
class Reader(abc.ABC):
    """Reads one range of a file. The range is not empty, and is the whole file if that cannot be split."""

    file: DataFile
    start: int
    stop: int
    compression: str | None
    on_wait: Callable[[], None]
    piece_bytes: int
    yields_bad_records: bool = False  # If False, a record that cannot be parsed is an error.

    @abc.abstractmethod
    def records(self, columns: Sequence[str] | None, skip: int) -> Iterator[Record | BadRecord]:
        """Yields the range's records after the first `skip`, with only those columns if any are given."""

    @abc.abstractmethod
    def locate(self, number: int) -> str:
        """Says where the range's record of that number lies in the file, as a user would count."""

    def name(self, number: int, record: Record) -> str:
        """Is like `locate`, but reads no records, and so may count from the start of the range."""
        return f"record {number + 1} from byte {self.start}" if self.start else f"record {number + 1}"

    def cut_points(self) -> list[int] | None:
        """Returns the offsets at which the file's groups of records begin, if its format has such groups."""
        return None

    def least_range_bytes(self) -> int:
        """Returns the size below which a range of this file costs much more than its own bytes."""
        return 0

    def _ranged(self, spans: Sequence[Span]) -> RangedFile:
        return RangedFile(self.file, spans, self.on_wait, self.piece_bytes)

    @contextlib.contextmanager
    def _open(self, start: int, stop: int) -> Iterator[io.BufferedReader]:
        """Yields the file's bytes from `start` on, decompressed. Those up to `stop` are read ahead."""
        with self._ranged([(start, stop)]) as ranged:
            ranged.seek(start)
            if self.compression is None:
                yield io.BufferedReader(ranged, _BUFFER_BYTES)
                return
            import pyarrow

            try:
                with pyarrow.CompressedInputStream(ranged, self.compression) as decompressed:
                    yield io.BufferedReader(decompressed, _BUFFER_BYTES)
            except Unreachable:
                raise
            except OSError as error:
                raise self._damaged(self.compression, error) from error

    def _damaged(self, kind: str, reason: object) -> InputError:
        why = " ".join(str(reason).split()).rstrip(".")
        return InputError(
            f"{self.file.path} is damaged, cut short or not a {kind} file ({why}). Copy or write it again. "
            f"{repair_advice(self.file.path)}"
        )

    def _bad_record(self, place: str, problem: str) -> BadRecord:
        """Is for a problem of one record, after which the reader can go on."""
        if not self.yields_bad_records:
            hint = "To leave out such records in training, set guard.bad_samples."
            raise self._bad(place, f"{problem} {hint}") from None
        return BadRecord(place, problem)

    def _bad(self, place: str, problem: str) -> InputError:
        return InputError(f"{self.file.path}, {place}: {problem} {repair_advice(self.file.path)}")


def lacking(columns: Sequence[str] | None, present: Collection[str]) -> str | None:
    """Returns the complaint if one of `columns` is not present."""
    for name in columns or ():
        if name not in present:
            return f"there is no column {name!r}, only {sorted(present)}. Correct the stream's `columns`."
    return None
