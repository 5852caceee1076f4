"""Lays the page out, with all that it needs inside it."""

import base64
import hashlib
import time
from collections.abc import Iterator, Sequence
from importlib import resources

from plotly.offline import get_plotlyjs  # type: ignore[import-untyped]

from orchestrator.reporting.page import curves, tables
from orchestrator.reporting.page.markup import Content, Html, join, tag
from orchestrator.reporting.page.placement import placement
from orchestrator.reporting.page.story import Story, read_stories
from orchestrator.reporting.page.summary import summary
from orchestrator.reporting.page.timeline import timeline
from orchestrator.reporting.page.wording import moment
from orchestrator.runs.folder import RunFolder


def render_page(folders: Sequence[RunFolder]) -> str:
    stories = list(read_stories(folders))
    scripts = [Html(get_plotlyjs()), _asset("page.js")]
    head = [
        Html('<meta charset="utf-8">'),
        Html(f'<meta http-equiv="Content-Security-Policy" content="{_policy(scripts)}">'),
        Html('<meta name="viewport" content="width=device-width, initial-scale=1">'),
        tag("title", ", ".join(story.label for story in stories)),
        Html('<link rel="icon" href="data:,">'),
        tag("style", _asset("page.css")),
    ]
    body = [_header(stories), tag("main", _sections(stories)), (tag("script", each) for each in scripts)]
    return join([Html("<!doctype html>"), tag("html", tag("head", head), tag("body", body), lang="en")])


def _header(stories: Sequence[Story]) -> Html:
    switches = (
        tag("button.run", story.badge, data_run=str(number), aria_pressed="true", title="Show or hide")
        for number, story in enumerate(stories)
    )
    made = tag("span.faint", f"as of {moment(time.time())} UTC")
    return tag("header", tag("h1", "orchestrator"), switches if len(stories) > 1 else None, made)


def _sections(stories: Sequence[Story]) -> Iterator[Content]:
    yield tag("div.pairs", map(summary, stories))
    yield curves.main_curves(stories)
    yield timeline(stories)
    yield tables.differences(stories)
    yield curves.other_curves(stories)
    for story in stories:
        yield tag("h2.run", story.badge)
        yield tag("div.pairs", tables.changes(story), tables.checkpoints(story))
        yield tables.events(story), placement(story)


def _policy(scripts: Sequence[str]) -> str:
    """Nothing is fetched, and no script runs but these. Saving a chart as a picture goes through a blob."""
    hashes = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts)
    allowed = " ".join(f"'sha256-{digest}'" for digest in hashes)
    return (
        f"default-src 'none'; script-src {allowed}; style-src 'unsafe-inline'; img-src data: blob:; "
        "base-uri 'none'; form-action 'none'"
    )


def _asset(name: str) -> Html:
    return Html((resources.files(__package__) / name).read_text(encoding="utf-8"))
