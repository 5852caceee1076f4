"""What a step left out. Each skip is stored with its step's metrics row, and so is recorded once."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal

from orchestrator.runs.records import Row
from orchestrator.value import Value


class Skip(Value):
    """A sample that a step left out, or an update that it did not make."""

    step: int
    reason: Literal["bad_sample", "non_finite", "spike", "skip_steps"]
    sample: str | None = None  # An index into the dataset, or a stream's file and record.
    detail: str

    @property
    def subject(self) -> str:
        return "the update" if self.sample is None else f"sample {self.sample}"

    def __str__(self) -> str:
        return f"Step {self.step} skipped {self.subject}: {self.detail.rstrip('.')}."


def count_skips(skips: Iterable[Skip]) -> Row:
    """Returns the metrics of a step's skips. A step that has none gets no such metric."""
    return dict(Counter(f"skipped/{skip.reason}" for skip in skips))
