"""Collects the records that a lane leaves out between two of its samples."""

from orchestrator.batching import BadSample
from orchestrator.batching.bad_samples import too_many


class BadRecords:
    """`limit` is the run's `guard.bad_samples`."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._records: list[BadSample] = []

    def add(self, record: BadSample) -> None:
        """Raises once these records alone are too many, or a lane of bad records would be read to its end."""
        self._records.append(record)
        if len(self._records) > self._limit:
            raise too_many(self._records, self._limit)

    def take(self) -> tuple[BadSample, ...]:
        records, self._records = tuple(self._records), []
        return records
