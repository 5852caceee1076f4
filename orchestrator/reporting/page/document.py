"""Lays out the page as one file, with its styles and scripts inside it."""

import base64
import hashlib
import time
from collections.abc import Iterator, Sequence
from importlib import resources

from plotly.offline import get_plotlyjs  # type: ignore[import-untyped]

from orchestrator.reporting.page import curves, tables
from orchestrator.reporting.page.formatting import moment
from orchestrator.reporting.page.gallery import galleries
from orchestrator.reporting.page.markup import Content, Html, join, tag
from orchestrator.reporting.page.placement import placement
from orchestrator.reporting.page.run_data import RunData, read_run_data
from orchestrator.reporting.page.summary import summary
from orchestrator.reporting.page.sweep import sweep_sections
from orchestrator.reporting.page.timeline import timeline
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records import Status


def render_page(folders: Sequence[RunFolder]) -> str:
    runs = list(read_run_data(folders))
    return _document(", ".join(run_data.label for run_data in runs), _header(runs), _sections(runs))


def render_sweep_page(folder: RunFolder, status: Status) -> str:
    return _document(status.name, _header([]), sweep_sections(folder, status))


def _document(title: str, header: Html, sections: Content) -> str:
    scripts = [Html(get_plotlyjs()), _asset("page.js")]
    head = [
        Html('<meta charset="utf-8">'),
        Html(f'<meta http-equiv="Content-Security-Policy" content="{_policy(scripts)}">'),
        Html('<meta name="viewport" content="width=device-width, initial-scale=1">'),
        tag("title", title),
        Html('<link rel="icon" href="data:,">'),
        tag("style", _asset("page.css")),
    ]
    body = [header, tag("main", sections), (tag("script", each) for each in scripts)]
    return join([Html("<!doctype html>"), tag("html", tag("head", head), tag("body", body), lang="en")])


def _header(runs: Sequence[RunData]) -> Html:
    switches = (
        tag("button.run", run_data.badge, data_run=str(number), aria_pressed="true", title="Show or hide")
        for number, run_data in enumerate(runs)
    )
    made = tag("span.faint", f"as of {moment(time.time())} UTC")
    return tag("header", tag("h1", "orchestrator"), switches if len(runs) > 1 else None, made)


def _sections(runs: Sequence[RunData]) -> Iterator[Content]:
    yield tag("div.pairs", map(summary, runs))
    yield curves.main_curves(runs)
    yield galleries(runs)
    yield timeline(runs)
    yield tables.differences(runs)
    yield curves.other_curves(runs)
    for run_data in runs:
        yield tag("h2.run", run_data.badge)
        yield tag("div.pairs", tables.changes(run_data), tables.checkpoints(run_data))
        yield tables.skips(run_data), tables.events(run_data), placement(run_data)


def _policy(scripts: Sequence[str]) -> str:
    """Returns a Content Security Policy under which nothing is fetched and only `scripts` run.

    Images from blobs are allowed, because saving a chart as a picture uses one.
    """
    hashes = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts)
    allowed = " ".join(f"'sha256-{digest}'" for digest in hashes)
    return (
        f"default-src 'none'; script-src {allowed}; style-src 'unsafe-inline'; img-src data: blob:; "
        "base-uri 'none'; form-action 'none'"
    )


def _asset(name: str) -> Html:
    return Html((resources.files(__package__) / name).read_text(encoding="utf-8"))
