"""CSV with a header. The file's first rows decide which columns hold numbers, wherever a read starts."""

import codecs
import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from orchestrator.data.files.formats.interface import LONGEST_LINE_BYTES, BadRecord, Reader, Record, lacking

_SAMPLE_ROWS = 100
# A leading zero marks a code, such as 007, which would not survive as a number.
_INTEGER = re.compile(r"\s*[+-]?(0|[1-9][0-9]{0,99})\s*")
_DECIMAL = re.compile(r"\s*[+-]?(((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?|nan|inf)\s*", re.I)


class CsvReader(Reader):
    def records(self, columns: Sequence[str] | None, skip: int) -> Iterator[Record | BadRecord]:
        rows = self._rows()
        line, names = next(rows, (0, []))
        if isinstance(names, BadRecord):
            raise self._bad(names.place, names.problem)
        if not (header := [name.strip() for name in names]):
            return
        if complaint := lacking(columns, header) or _repeated(columns or header, header):
            raise self._bad(f"line {line}", complaint)
        sample = list(itertools.islice(rows, _SAMPLE_ROWS))
        places = {name: header.index(name) for name in (header if columns is None else columns)}
        whole = [row for _, row in sample if isinstance(row, list) and len(row) == len(header)]
        parsers = [(name, at, _parser_for([row[at] for row in whole])) for name, at in places.items()]
        for line, row in itertools.islice(itertools.chain(sample, rows), skip, None):
            if isinstance(row, BadRecord):
                yield row
            elif len(row) != len(header):
                yield self._bad_record(
                    f"line {line}",
                    f"it has {len(row)} cells, and the header has {len(header)}. The file's first line must "
                    "name the columns, and a cell that holds the separator must be in double quotes.",
                )
            else:
                yield {name: parse(row[at]) for name, at, parse in parsers}

    def locate(self, number: int) -> str:
        return f"line {next(itertools.islice(self._rows(), number + 1, None))[0]}"

    def _rows(self) -> Iterator[tuple[int, list[str] | BadRecord]]:
        """Yields each row that is not blank, after the number of its first line."""
        # pyarrow's parser is not used, because it cannot say on which line a row lies.
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE_BYTES))
        with self._open(0, self.stop) as stream:
            problems: list[BadRecord] = []  # Those of the row that is being read.
            lines = self._lines(stream, problems.append)
            first, header = next(((at, text) for at, text in enumerate(lines, 1) if text.strip()), (1, ""))
            separator, line = max(",;\t", key=header.count), first
            rows = csv.reader(itertools.chain([header], lines), delimiter=separator, strict=True)
            while True:
                try:
                    if (row := next(rows, None)) is None:
                        return
                except csv.Error as error:
                    remedy = 'A quoted cell must end in a quote, and a quote within it is written "".'
                    # An open quote may have taken in any number of rows.
                    if first + rows.line_num > line + 1:
                        raise self._bad(f"line {line}", f"{error}. {remedy}") from None
                    problems.append(self._bad_record(f"line {line}", f"{error}. {remedy}"))
                if problems:
                    yield line, problems[0]
                    problems.clear()
                elif row and any(map(str.strip, row)):
                    yield line, row
                line = first + rows.line_num

    def _lines(self, stream: io.BufferedReader, on_problem: Callable[[BadRecord], None]) -> Iterator[str]:
        # Latin-1 keeps each byte as it is, so that the lines are split first and a bad one can be named.
        for number, line in enumerate(io.TextIOWrapper(stream, "latin-1", newline=""), 1):
            try:
                yield line.encode("latin-1").removeprefix(codecs.BOM_UTF8 if number == 1 else b"").decode()
            except UnicodeDecodeError as error:
                on_problem(self._bad_record(f"line {number}", f"{error}. Save the file as UTF-8."))
                yield line  # Its quotes still say where the row ends.


def _repeated(columns: Sequence[str], header: list[str]) -> str | None:
    for name in columns:
        if header.count(name) > 1:
            return f"several columns are named {name!r}. The file's first line must give each its own name."
    return None


def _parser_for(cells: list[str]) -> Callable[[str], Any]:
    filled = [cell for cell in cells if cell.strip()]
    if not filled or not all(map(_DECIMAL.fullmatch, filled)):
        return str
    return _integer if all(map(_INTEGER.fullmatch, filled)) else _decimal


def _integer(cell: str) -> int | float | str | None:
    return int(cell) if _INTEGER.fullmatch(cell) else _decimal(cell)


def _decimal(cell: str) -> float | str | None:
    """A cell that is no number stays text, since a run cannot correct its files but can correct its code."""
    if _DECIMAL.fullmatch(cell):
        return float(cell)
    return cell if cell.strip() else None
