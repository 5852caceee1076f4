"""When each of a run's attempts began and ended, as its events tell."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from orchestrator.runs.folder import RunFolder
from orchestrator.spec import StepMarkerLocation


@dataclass(frozen=True)
class AttemptSpan:
    number: int
    ranks: int
    start: float
    end: float
    first_step: int  # The steps done at its start,
    last_step: int  # and at its end.
    marker: StepMarkerLocation


def attempts(folder: RunFolder) -> Iterator[AttemptSpan]:
    """One that is under way, or whose controller died, ends where that was last heard from."""
    for owner in folder.owners():
        if (launch := folder.launch(owner)) is None:
            continue
        begun: list[dict[str, Any]] = []
        ends: dict[Any, tuple[float, Any]] = {}
        for event in folder.events(owner):
            if event.kind == "attempt":
                begun.append(event.facts)
            elif event.kind == "attempt ended":
                ends[event.facts["attempt"]] = event.time, event.facts["step"]
        status = folder.status_under(owner)
        for facts in begun:
            number, start, step = facts["attempt"], facts["launched_at"], facts.get("step", 0)
            end, last_step = ends.get(number, (max(status.updated_at, start), max(status.step, step)))
            yield AttemptSpan(number, facts["ranks"], start, end, step, last_step, launch.job.step_marker)
