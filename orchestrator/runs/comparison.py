"""Finds where two runs part, and what differs between two launches. It reads nothing."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from pydantic import JsonValue

from orchestrator.batching import most_ranks
from orchestrator.runs.code import Code
from orchestrator.runs.records import Launch
from orchestrator.runs.rows import StepRow
from orchestrator.schedules import LrSchedule
from orchestrator.spec import compare_jobs
from orchestrator.value import Value

Pairs = dict[str, tuple[JsonValue, JsonValue]]  # By name, the value in the first run and that in the second.

_NAMING_SETTINGS = ("name", "storage")


class DiffResult(Value):
    same: bool
    first_step: int | None
    last_compared_step: int  # The first step that differs, or else the last that both runs have recorded.
    compared_by: Literal["fingerprint", "loss"]
    # The rest belongs to the last compared step, and to the launches that took it.
    metrics: Pairs
    settings: Pairs
    code: tuple[str, ...]
    data: Pairs
    versions: Pairs
    hardware: Pairs
    notes: tuple[str, ...]


class Parting(NamedTuple):
    """The rows of the first step that differs, or else those of the last step that both runs have."""

    rows: tuple[StepRow, StepRow]
    differs: bool
    unrecorded: list[int]  # The earlier steps that one run or the other has no row for.
    last_agreed: int

    @property
    def step(self) -> int:
        return self.rows[0].step


def has_fingerprints(one: StepRow, other: StepRow) -> bool:
    return bool(one.fingerprint and other.fingerprint)


def is_same_step(one: StepRow, other: StepRow) -> bool:
    # Only an evaluation shows state that training does not read, such as BatchNorm's statistics.
    if any(re.fullmatch(r"eval/(.+/)?loss", name) for name in differing(one.values, other.values)):
        return False
    return trains_alike(one, other)


def trains_alike(one: StepRow, other: StepRow) -> bool:
    if has_fingerprints(one, other):
        return one.fingerprint == other.fingerprint
    return one.values["loss"] == other.values["loss"]


def find_parting(one: Sequence[StepRow], other: Sequence[StepRow]) -> Parting | None:
    """Returns None if the runs have no step in common."""
    others = {row.step: row for row in other}
    pairs = [(row, others[row.step]) for row in one if row.step in others]
    if not pairs:
        return None
    first = next((pair for pair in pairs if not is_same_step(*pair)), None)
    rows = first or pairs[-1]
    earlier = {row.step for row, _ in pairs if row.step < rows[0].step}
    unrecorded = [step for step in range(1, rows[0].step) if step not in earlier]
    return Parting(rows, first is not None, unrecorded, max(earlier, default=0))


def differing(one: Mapping[str, Any], other: Mapping[str, Any]) -> Pairs:
    """Leaves out what only one side has recorded."""
    return {name: (value, other[name]) for name, value in one.items() if other.get(name, value) != value}


def differing_settings(one: Launch, other: Launch) -> Pairs:
    """Includes the defaults that each run fixed at its first launch, which the jobs do not show."""
    changes = (
        change for change in compare_jobs(one.job, other.job) if change.setting not in _NAMING_SETTINGS
    )
    settings: Pairs = {change.setting: (change.old, change.new) for change in changes}
    return differing(dict(_pinned_defaults(one)), dict(_pinned_defaults(other))) | settings


def _pinned_defaults(launch: Launch) -> Iterator[tuple[str, int]]:
    job, pins = launch.job, launch.pins
    if pins and job.schedule and LrSchedule(job.schedule, pins.horizon).needs_horizon:
        yield "the schedule's length", pins.horizon
    if pins and most_ranks(job.batching, 1) != most_ranks(job.batching, 2):
        yield "batching.splits", pins.splits


def differing_files(one: Code, other: Code) -> tuple[str, ...]:
    return tuple(sorted({*one.changed_since(other), *other.changed_since(one)}))


def data_of(launch: Launch) -> dict[str, Any]:
    facts: dict[str, Any] = {"training samples": launch.train_length or None}
    for source in launch.pins.sources if launch.pins else ():
        facts |= {f"files in {source.label}": source.file_count, f"bytes in {source.label}": source.nbytes}
    return facts


def versions_of(launch: Launch) -> dict[str, Any]:
    versions: dict[str, Any] = dict(launch.versions)
    if launch.platform:
        versions["torch"] = launch.platform.torch
    return versions | ({"arithmetic": launch.pins.arithmetic} if launch.pins else {})


def hardware_of(launch: Launch) -> dict[str, Any]:
    return launch.platform.model_dump(exclude={"torch"}) if launch.platform else {}
