"""Reads all that the page shows about one run from the run's folder."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from orchestrator.checkpoint.catalog import Checkpoint, describe_history
from orchestrator.reporting.history import AttemptSpan, OwnerPeriod, read_owner_periods
from orchestrator.reporting.page.markup import Html, tag
from orchestrator.reporting.page.series import Series, by_metric
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.media import MediaFile
from orchestrator.runs.records import Event, Launch, Pace, Status
from orchestrator.runs.skips import Skip

# Red is kept for failures.
COLOURS = ("#2f7de1", "#e8890c", "#14a37f", "#a463e0", "#d55fa5", "#1fa9c4", "#9a8a1c", "#7c8798")


@dataclass(frozen=True)
class RunData:
    label: str
    colour: str
    status: Status
    metrics: dict[str, Series]
    media: list[tuple[int, MediaFile]]  # Each text and image that the recipe logged, after its step.
    skips: list[Skip]
    folder: RunFolder
    paces: list[Pace]
    periods: list[OwnerPeriod]
    attempts: list[AttemptSpan]
    checkpoints: list[Checkpoint]

    @property
    def launch(self) -> Launch | None:
        return next((period.launch for period in reversed(self.periods) if period.launch), None)

    @property
    def events(self) -> list[Event]:
        return [event for period in self.periods for event in period.events]

    @property
    def badge(self) -> Html:
        return tag("span.badge", tag("i", style=f"background:{self.colour}"), self.label)


def read_run_data(folders: Sequence[RunFolder]) -> Iterator[RunData]:
    urls = [folder.store.url for folder in folders]
    for folder, colour in zip(folders, itertools.cycle(COLOURS)):
        periods, steps = list(read_owner_periods(folder)), folder.steps()
        yield RunData(
            label=_label(folder.store.url, urls),
            colour=colour,
            status=periods[-1].status,
            metrics=by_metric(row.values for row in steps),
            media=[(row.step, file) for row in steps for file in row.media],
            skips=[skip for row in steps for skip in row.skips],
            folder=folder,
            paces=folder.paces(),
            periods=periods,
            attempts=[attempt for period in periods for attempt in period.attempts()],
            checkpoints=describe_history(folder, verify=False),
        )


def _label(url: str, urls: Sequence[str]) -> str:
    """Returns the shortest end of a run's path that no other run shares."""
    parts = url.split("/")
    ends = ("/".join(parts[-length:]) for length in range(1, len(parts)))
    others = [other for other in urls if other != url]
    return next((end for end in ends if not any(other.endswith(f"/{end}") for other in others)), url)
