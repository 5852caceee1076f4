"""The contract between the verbs and the clients that carry them out."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from orchestrator.api.live_updates import Batch, Subject, Tail
from orchestrator.api.lookup import Place
from orchestrator.checkpoint.catalog import Checkpoint
from orchestrator.runs.records import LogLine, Row, Status
from orchestrator.runs.skips import Skip
from orchestrator.runs.summary import RunSummary
from orchestrator.spec import Overrides


class RunClient(Protocol):
    """Reads and controls runs that exist. It starts none.

    `run` and `storage` are as the user gave them, and each client resolves them in its own way. If they name
    no run, or several, the client raises `InputError`. For the same run, all clients give the same results.

    A client holds no connection between calls, so it needs no closing. Ray and torch take seconds to import,
    so a client imports neither unless it cannot reach its cluster without them.
    """

    def status(self, run: Place, storage: Place) -> Status:
        """Returns the run's current status."""

    def list_runs(self, storage: str) -> list[Status]:
        """Returns the status of each run under `storage`, in any order.

        A run whose records cannot be read is listed as lost, with the error as its reason.
        """

    def summaries(self, runs: Sequence[str], metric: str) -> list[RunSummary]:
        """Returns a summary for each of these paths or URLs, which is empty if the run cannot be read."""

    def metrics(self, run: Place, storage: Place) -> list[Row]:
        """Returns one row for each step of the run's lineage, with the step's evaluation merged into it."""

    def skips(self, run: Place, storage: Place) -> list[Skip]:
        """Returns what the steps of the run's lineage have left out, in order."""

    def logs(self, run: Place, storage: Place, rank: int | None, tail: int | None) -> Iterator[LogLine]:
        """Returns the ranks' output and the controller's events so far, in order of time.

        With `rank`, only that rank's lines are returned. With `tail`, only so many of the last lines are.
        """

    def checkpoints(self, run: Place, storage: Place, verify: bool) -> list[Checkpoint]:
        """Returns the run's checkpoints, oldest first. With `verify`, every byte is checked."""

    def follow(
        self, run: Place, storage: Place, subject: Subject, tail: Tail | None = None
    ) -> Iterator[Batch]:
        """Yields the run's status together with its new records of one kind, until the run ends.

        The first batch has all the records so far, or the `tail` of the logs. No record comes twice, and the
        last batch has a status that is not live. Errors may be raised as late as the first batch.
        """

    def stop(self, run: Place, storage: Place, wait: bool) -> Status:
        """Asks a live run to save and end, and leaves any other run as it is.

        With `wait` it returns the run's final status, and otherwise the status from before the request.
        """

    def resize(self, run: Place, storage: Place, ranks: int) -> Status:
        """Asks a live run for another number of ranks, and returns the status from before the request.

        It raises `InputError` if the run is not live, or cannot use that number of ranks.
        """

    def fork(
        self, run: Place, storage: Place, name: str, from_step: int | str | None, overrides: Overrides
    ) -> Status:
        """Makes a stopped run from one of the run's checkpoints, and returns the new run's status."""

    def check_removal(self, run: Place, storage: Place) -> Status:
        """Returns the status of the run that `remove` would delete, or raises `InputError`."""

    def remove(self, run: str) -> None:
        """Deletes the run at a path or URL that `check_removal` gave, unless it has become live."""
