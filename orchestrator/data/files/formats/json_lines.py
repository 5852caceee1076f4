"""JSON Lines. A line belongs to the range in which it begins."""

import codecs
import itertools
import json
import math
from collections.abc import Iterator, Sequence

from orchestrator.data.files.formats.interface import LONGEST_LINE_BYTES, BadRecord, Reader, Record, lacking

# A line's number takes a read of all that lies before it, which an error is not worth beyond this size.
COUNTED_BYTES = 2**30
_REMEDY = "Each line must be one JSON object, in UTF-8."


class JsonLinesReader(Reader):
    def records(self, columns: Sequence[str] | None, skip: int) -> Iterator[Record | BadRecord]:
        for index, offset, line in itertools.islice(self._lines(), skip, None):
            try:
                record = json.loads(line.decode())
            except (ValueError, RecursionError) as error:
                problem = f"{_excerpt(line)} cannot be read ({_reason(error)}). {_REMEDY}"
                yield self._bad_record(self._place(index, offset), problem)
                continue
            if not isinstance(record, dict):
                problem = f"{_excerpt(line)} is not an object. {_REMEDY}"
                yield self._bad_record(self._place(index, offset), problem)
            elif complaint := lacking(columns, record):
                yield self._bad_record(self._place(index, offset), complaint)
            else:
                yield record if columns is None else {name: record[name] for name in columns}

    def locate(self, number: int) -> str:
        index, offset, _ = next(itertools.islice(self._lines(), number, None))
        return self._place(index, offset)

    def _lines(self) -> Iterator[tuple[int, int, bytes]]:
        """Yields each line that is not blank, after its index among all the range's lines and its offset."""
        offset = max(self.start - 1, 0)
        stop = math.inf if self.compression else self.stop
        with self._open(offset, self.stop) as stream:
            if self.start:  # The line that holds the byte before the range belongs to an earlier range.
                offset += len(stream.readline(self.stop - offset))
            for index in itertools.count():
                if offset >= stop or not (line := stream.readline(LONGEST_LINE_BYTES)):
                    return
                if len(line) == LONGEST_LINE_BYTES:
                    raise self._bad(self._place(index, offset), f"it has over {len(line):,} bytes. {_REMEDY}")
                # Files that were joined with `cat` have byte order marks on later lines too.
                if (text := line.removeprefix(codecs.BOM_UTF8)) and not text.isspace():
                    yield index, offset, text
                offset += len(line)

    def _place(self, index: int, offset: int) -> str:
        if not self.start:
            return f"line {index + 1}"
        if offset > COUNTED_BYTES or self.yields_bad_records:  # A run may leave out many lines in each epoch.
            return f"the line at byte {offset}"
        with self._open(0, offset) as stream:
            sizes = (min(2**20, offset - at) for at in range(0, offset, 2**20))
            before = sum(stream.read(size).count(b"\n") for size in sizes)
        return f"line {before + 1}"


def _excerpt(line: bytes) -> str:
    text = line[:200].decode(errors="replace").strip()
    return repr(text if len(text) <= 40 else f"{text[:40]}...")


def _reason(error: Exception) -> str:
    # The error's own text would speak of "line 1".
    return (
        f"{error.msg}: character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else str(error)
    )
