"""The comparison of two runs as plain text."""

from collections.abc import Iterator

from orchestrator.reporting.status_view import tabulate
from orchestrator.runs.comparison import DiffResult
from orchestrator.spec.changes import write_value


def describe_diff(result: DiffResult, names: tuple[str, str]) -> Iterator[str]:
    basis = "fingerprints" if result.compared_by == "fingerprint" else "losses"
    if result.same:
        yield f"The runs have the same {basis} up to step {result.last_compared_step}."
    else:
        yield f"The runs part at step {result.first_step}{', by their losses' * (basis == 'losses')}."
    causes = {
        "setting": result.settings,
        "data": result.data,
        "version": result.versions,
        "hardware": result.hardware,
    }
    rows = [
        (kind, name, *map(write_value, pair))
        for kind, pairs in {"metric": result.metrics, **causes}.items()
        for name, pair in pairs.items()
    ]
    if rows:
        yield from ("", *tabulate([("", "", *names), *rows]), "")
    if result.code:
        yield f"The code differs in {', '.join(result.code)}."
    elif not (result.same or any(causes.values())):
        yield "No setting, file, version or hardware is known to differ. Replay that step in each run."
    yield from (f"Note: {note}" for note in result.notes)
