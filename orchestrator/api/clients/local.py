"""The client that reads a run's folder, and writes requests into it, from this process."""

import time
from collections.abc import Iterable, Iterator, Sequence

from orchestrator.api import live_updates, removal
from orchestrator.api.live_updates import Batch, Subject, Tail
from orchestrator.api.lookup import (
    DEFAULT_STORAGE,
    Place,
    confirmed_status,
    find_run,
    find_single_run,
    open_run,
    readable,
)
from orchestrator.checkpoint.catalog import Checkpoint, describe_history
from orchestrator.errors import InputError, RunError
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.lock import describe_lock
from orchestrator.runs.nearby import nearby_runs
from orchestrator.runs.records import LogLine, Request, Row, Status
from orchestrator.runs.skips import Skip
from orchestrator.runs.summary import RunSummary, summarize
from orchestrator.spec import Overrides
from orchestrator.store import open_store, with_retries

_POLL_EVERY_S = 0.1
_POLL_REMOTELY_EVERY_S = 1.0


class LocalClient:
    """A `RunClient` for any store that this machine can reach, S3 included. `find_run` resolves the names."""

    def status(self, run: Place, storage: Place) -> Status:
        return find_run(run, storage)[1]

    def list_runs(self, storage: str) -> list[Status]:
        """With the default `storage`, it also lists the runs of the projects below the working directory."""
        with readable():
            root = open_store(storage)
            places = [f"{root.url}/{name}" for name in root.folders()]
            if storage == DEFAULT_STORAGE:
                places += map(str, nearby_runs())
            return list({status.path: status for status in self.statuses(places)}.values())

    def statuses(self, runs: Iterable[str]) -> list[Status]:
        """Returns the status of the run at each of these paths or URLs, and skips those that hold no run."""
        return [status for run in runs if (status := _status_in(open_run(run)))]

    def summaries(self, runs: Sequence[str], metric: str) -> list[RunSummary]:
        with readable():
            return [_summary_of(run, metric) for run in runs]

    def metrics(self, run: Place, storage: Place) -> list[Row]:
        return find_single_run(run, storage)[0].metrics()

    def skips(self, run: Place, storage: Place) -> list[Skip]:
        return find_single_run(run, storage)[0].skips()

    def logs(self, run: Place, storage: Place, rank: int | None, tail: int | None) -> Iterator[LogLine]:
        folder = find_run(run, storage)[0]
        lines = folder.logs() if tail is None else folder.last_logs(tail, rank, {})
        return (line for line in lines if rank in (None, line.rank))

    def checkpoints(self, run: Place, storage: Place, verify: bool) -> list[Checkpoint]:
        return describe_history(find_single_run(run, storage)[0], verify=verify)

    def follow(
        self, run: Place, storage: Place, subject: Subject, tail: Tail | None = None
    ) -> Iterator[Batch]:
        return live_updates.poll_run(subject, find_run(run, storage)[0], {}, tail)

    def stop(self, run: Place, storage: Place, wait: bool) -> Status:
        folder, status = find_run(run, storage)
        if (status := confirmed_status(folder) or status).is_live:
            with readable():
                owner = folder.request(Request(action="stop"))
            while wait and (status := with_retries(lambda: folder.status_under(owner))).is_live:
                time.sleep(_POLL_REMOTELY_EVERY_S if folder.store.is_remote else _POLL_EVERY_S)
        return status

    def resize(self, run: Place, storage: Place, ranks: int) -> Status:
        folder, status = find_single_run(run, storage)
        status = confirmed_status(folder) or status
        if ranks < 1:
            raise InputError(f"A run cannot have {ranks} ranks. Give 1 or more, or use `orchestrator stop`.")
        if not status.is_live:
            raise InputError(
                f"{status.name} is not running: it is {status.state}. "
                f"To go on at another size, use `orchestrator resume` with --set ranks={ranks}."
            )
        if status.most_ranks is not None and ranks > status.most_ranks:
            raise InputError(
                f"{status.name} has work for at most {status.most_ranks}, not {ranks} ranks: a rank needs "
                "a micro-batch of each step. To cut steps finer, stop the run and resume it with other "
                "batching."
            )
        with readable():
            launch = folder.launch(owner) if (owner := folder.last_launched_owner()) else None
            if launch and ranks % (copy := launch.job.parallel.ranks_per_copy):
                raise InputError(
                    f"{status.name} spreads each copy of its model over {copy} ranks. "
                    "Give a multiple of that."
                )
            folder.request(Request(action="resize", ranks=ranks))
        return status

    def fork(
        self, run: Place, storage: Place, name: str, from_step: int | str | None, overrides: Overrides
    ) -> Status:
        from orchestrator.api.forking import make_fork  # It loads much that the quick verbs do not need.

        return make_fork(find_single_run(run, storage)[0], name, from_step, overrides)

    def check_removal(self, run: Place, storage: Place) -> Status:
        return removal.check_removal(run, storage)

    def remove(self, run: str) -> None:
        removal.remove(run)


def _summary_of(run: str, metric: str) -> RunSummary:
    try:
        return summarize(open_store(run), metric)
    except (InputError, RunError):  # The run's status has the error.
        return RunSummary()


def _status_in(folder: RunFolder) -> Status | None:
    try:
        if not (status := folder.status()) and (lock := describe_lock(folder.store)):
            folder.warn(lock)
        return status
    except PermissionError:  # Such as lost+found.
        return None
    except (InputError, RunError) as error:  # One unreadable run must not hide the others.
        return Status(name=folder.name, path=folder.store.url, state="lost", reason=str(error))
