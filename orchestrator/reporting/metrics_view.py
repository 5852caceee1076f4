"""A run's metrics as a table, as lines that come one by one, or as CSV."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence

from orchestrator.reporting.figures import format_number
from orchestrator.reporting.status_view import describe_numbers, tabulate
from orchestrator.runs.records import Row
from orchestrator.runs.skips import Skip


def as_table(rows: Sequence[Row]) -> Iterator[str]:
    names = _names(rows)
    return tabulate([names, *([format_number(row.get(name)) for name in names] for row in rows)])


def as_lines(rows: Iterable[Row]) -> Iterator[str]:
    return (f"step {row['step']}  {describe_numbers(row)}" for row in rows)


def as_csv(rows: Sequence[Row]) -> Iterator[str]:
    yield _csv_line(names := _names(rows) or ["step", "loss", "lr"])
    yield from (_csv_line(map(row.get, names)) for row in rows)


def as_long_csv(rows: Iterable[Row]) -> Iterator[str]:
    """Yields CSV with one line for each value. It suits a live run, whose columns are not known yet."""
    yield "step,metric,value"
    for row in rows:
        yield from (_csv_line((row["step"], *cell)) for cell in row.items() if cell[0] != "step")


def skips_as_csv(skips: Iterable[Skip]) -> Iterator[str]:
    yield _csv_line(Skip.model_fields)
    yield from (_csv_line(dict(skip).values()) for skip in skips)


def _names(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def _csv_line(cells: Iterable[object]) -> str:
    """Returns one line of CSV.

    Text that a spreadsheet would take for a formula gets an apostrophe in front.
    """
    line = io.StringIO()
    csv.writer(line).writerow(
        f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell
        for cell in cells
    )
    return line.getvalue().removesuffix("\r\n")
