"""The two kinds of metrics row. Both are stored as a flat mapping, in which only a step has a `loss` key."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from orchestrator.runs.media import MediaFile
from orchestrator.runs.records import Row
from orchestrator.runs.skips import Skip

# The names that a step's row has for its own numbers, and that a recipe's metrics therefore cannot have.
BUILT_IN_METRICS = frozenset(
    {"step", "loss", "lr", "grad_norm", "epoch", "samples", "weight", "loss_scale", "noise_scale"}
)
# A step's stored mapping also has these two keys, which are no metrics.
_FINGERPRINT, _SKIPS = "#fingerprint", "#skips"


class RowOrder(NamedTuple):
    """Sorts rows in the order in which they happen: a step comes before its evaluation."""

    step: int
    is_evaluation: bool


@dataclass(frozen=True)
class MetricsRow:
    values: Row
    media: tuple[MediaFile, ...] = ()
    fingerprint: str | None = None  # Only steps have one, and only from format 3 on.
    skips: tuple[Skip, ...] = ()

    def encode(self) -> str:
        """Returns the row's stored line: its mapping, or a list of that and its media if it has any."""
        mapping: dict[str, Any] = dict(self.values)
        if self.fingerprint:
            mapping[_FINGERPRINT] = self.fingerprint
        if self.skips:
            mapping[_SKIPS] = list(map(dict, self.skips))
        return json.dumps([mapping, *map(dict, self.media)] if self.media else mapping)

    @property
    def step(self) -> int:
        return int(self.values["step"] or 0)

    @property
    def order(self) -> RowOrder:
        return RowOrder(self.step, isinstance(self, EvaluationRow))


class StepRow(MetricsRow):
    """The metrics of one training step."""


class EvaluationRow(MetricsRow):
    """The metrics of the evaluation that followed a step."""


def parse_row(
    values: Row,
    media: tuple[MediaFile, ...] = (),
    fingerprint: str | None = None,
    skips: tuple[Skip, ...] = (),
) -> StepRow | EvaluationRow:
    return StepRow(values, media, fingerprint, skips) if "loss" in values else EvaluationRow(values, media)


def decode_row(line: bytes) -> StepRow | EvaluationRow:
    """Raises `ValueError` if the line is not one that `MetricsRow.encode` could have given."""
    values, *media = found if isinstance(found := json.loads(line), list) else [found]
    if not (isinstance(values, dict) and isinstance(values.get("step"), int)):
        raise ValueError("It is not a step's metrics.")
    # A number under one of these keys is a recipe's metric.
    fingerprint = values.pop(_FINGERPRINT) if isinstance(values.get(_FINGERPRINT), str) else None
    skips = values.pop(_SKIPS) if isinstance(values.get(_SKIPS), list) else []
    if not all(value is None or isinstance(value, int | float) for value in values.values()):
        raise ValueError("A metric is not a number.")
    files = tuple(map(MediaFile.model_validate, media))
    return parse_row(values, files, fingerprint, tuple(map(Skip.model_validate, skips)))


def merge_rows(recorded: Iterable[MetricsRow]) -> list[StepRow]:
    """Returns one row for each step, with the step's evaluation in it.

    A step that was redone replaces its earlier row, and all rows that had followed that one.
    """
    steps: list[StepRow] = []
    for row in recorded:
        if isinstance(row, StepRow):
            while steps and steps[-1].step >= row.step:
                steps.pop()
            steps.append(row)
            continue
        for place in reversed(range(len(steps))):
            if (earlier := steps[place]).step == row.step:
                media = {file.name: file for file in (*earlier.media, *row.media)}
                steps[place] = replace(
                    earlier, values=earlier.values | row.values, media=tuple(media.values())
                )
                break
    return steps
