"""The tables: settings that differ, changes on resume, checkpoints and events."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from orchestrator.reporting.page.formatting import moment, number
from orchestrator.reporting.page.markup import Content, Html, panel, table, tag
from orchestrator.reporting.page.run_data import RunData
from orchestrator.runs.records import Event
from orchestrator.spec import compare_jobs

_MOST_ROWS = 500
_SPEED_SETTINGS = ("backend", "data", "exact", "parallel", "ranks", "resources")


def differences(runs: Sequence[RunData]) -> Html | None:
    """Returns the table of the settings that differ between runs and affect learning or speed."""
    launched = [(run_data, run_data.launch.job) for run_data in runs if run_data.launch]
    settings = dict.fromkeys(
        change.setting
        for _, job in launched[1:]
        for change in compare_jobs(launched[0][1], job)
        if change.setting != "name"
        and (change.effect != "none" or change.setting.split(".")[0] in _SPEED_SETTINGS)
    )
    jobs = [json.loads(job.model_dump_json()) for _, job in launched]
    rows = [[setting, *(tag("code", _value(job, setting)) for job in jobs)] for setting in settings]
    titles = ["Setting", *(run_data.badge for run_data, _ in launched)]
    return panel("Settings that differ", table(titles, rows)) if rows else None


def changes(run_data: RunData) -> Html | None:
    rows: list[Sequence[Content]] = []
    for period in [period for period in run_data.periods if period.launch][1:]:
        made = [tag("div", event.text) for event in period.events if event.kind in ("change", "code")]
        undone = None if period.in_lineage else tag("div.faint", "A later launch went back to before this.")
        rows.append([_time(period.start), f"{period.first_step:,}", [made or "Nothing.", undone]])
    return panel("Changes on resume", _latest(("UTC", "Step", "What changed"), rows)) if rows else None


def checkpoints(run_data: RunData) -> Html:
    goal = run_data.launch and run_data.launch.job.checkpoint.best
    names = [name for name in ("loss", goal.metric if goal else "eval/loss") if name in run_data.metrics]
    rows = [
        [
            [f"{each.step:,} ", tag("span.state.succeeded", "best") if each.best else None],
            *(_metric_at(run_data, name, each.step) for name in names),
            tag("code", each.path.removeprefix(f"{run_data.status.path}/")),
        ]
        for each in run_data.checkpoints
    ]
    return panel(
        "Checkpoints", _latest(("Step", *names, "Folder"), rows) if rows else tag("p.faint", "None.")
    )


def skips(run_data: RunData) -> Html | None:
    rows = [[f"{skip.step:,}", skip.subject, skip.reason, skip.detail] for skip in run_data.skips]
    return panel("Skipped", _latest(("Step", "What", "Reason", "Detail"), rows)) if rows else None


def events(run_data: RunData) -> Html:
    rows = [
        [_time(event.time), tag(f"span.{event.level}", event.kind), _event_text(event)]
        for event in run_data.events
        if event.kind not in ("checkpoint", "attempt ended", "skip")
    ]
    return panel(
        "Events", _latest(("UTC", "Kind", "What happened"), rows) if rows else tag("p.faint", "None.")
    )


def _value(job: Any, setting: str) -> str:
    """Returns a setting's value as text, by its dotted name. A key of `params` may have dots of its own."""
    while isinstance(job, dict) and setting not in job and "." in setting:
        key, setting = setting.split(".", 1)
        job = job.get(key)
    value = job.get(setting) if isinstance(job, dict) else None
    return (
        "-" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    )


def _metric_at(run_data: RunData, name: str, step: int) -> str:
    series = run_data.metrics[name]
    place = series.steps.searchsorted(step)
    return number(series.values[place]) if place < len(series) and series.steps[place] == step else "-"


def _event_text(event: Event) -> Content:
    """Returns an event's text. A text of several lines is collapsed behind its most informative line."""
    first, *rest = event.text.split("\n")
    if not rest:
        return first
    return tag(
        "details", tag("summary", rest[-1] if event.kind == "traceback" else first), tag("pre", event.text)
    )


def _time(time: float) -> Html:
    return tag("time.faint", moment(time))


def _latest(titles: Sequence[str], rows: Sequence[Sequence[Content]]) -> Iterator[Html]:
    if len(rows) > _MOST_ROWS:
        yield tag("p.faint", f"The last {_MOST_ROWS} of {len(rows):,}.")
    yield tag("div.prose", table(titles, rows[-_MOST_ROWS:]))
