"""The client that has a cluster read or control a run, for a machine that cannot reach the run's folder."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from orchestrator.api.live_updates import Batch, Subject, Tail
from orchestrator.api.lookup import Place
from orchestrator.api.remote import RemoteCaller, is_absolute_or_url
from orchestrator.checkpoint.catalog import Checkpoint
from orchestrator.cluster.jobs import connect_to_jobs_server
from orchestrator.reporting.terminal import warn
from orchestrator.runs.records import Event, LogLine, Row, Status
from orchestrator.runs.skips import Skip
from orchestrator.runs.summary import RunSummary
from orchestrator.spec import Overrides


class RayJobsClient:
    """A `RunClient` that runs each call as a short Ray job, in which a `LocalClient` does the work.

    The Jobs server is at `address`, or is reached over SSH as the `ray up` file `cluster` describes.
    `cluster_entrypoint.py` is the other end.
    """

    def __init__(self, address: str | None, cluster: Place | None) -> None:
        self._address = address
        self._cluster = cluster

    def status(self, run: Place, storage: Place) -> Status:
        return Status.model_validate(self._call("status", run, storage))

    def list_runs(self, storage: str) -> list[Status]:
        """With a relative `storage`, it lists all the runs that were submitted to the cluster."""
        with self._connect() as caller:
            if is_absolute_or_url(storage):
                found = caller.call("list", storage=storage)
            else:
                found = caller.call("statuses", runs=caller.runs)
        return list(map(Status.model_validate, found))

    def summaries(self, runs: Sequence[str], metric: str) -> list[RunSummary]:
        with self._connect() as caller:
            return list(map(RunSummary.model_validate, caller.call("summaries", runs=runs, metric=metric)))

    def metrics(self, run: Place, storage: Place) -> list[Row]:
        return list(self._call("metrics", run, storage))

    def skips(self, run: Place, storage: Place) -> list[Skip]:
        return list(map(Skip.model_validate, self._call("skips", run, storage)))

    def logs(self, run: Place, storage: Place, rank: int | None, tail: int | None) -> Iterator[LogLine]:
        return map(LogLine.model_validate, self._call("logs", run, storage, rank=rank, tail=tail))

    def checkpoints(self, run: Place, storage: Place, verify: bool) -> list[Checkpoint]:
        return list(map(Checkpoint.model_validate, self._call("checkpoints", run, storage, verify=verify)))

    def follow(
        self, run: Place, storage: Place, subject: Subject, tail: Tail | None = None
    ) -> Iterator[Batch]:
        """Each Ray job follows the run for a limited time, and the next one starts where it left off."""
        parse: Any = {"logs": LogLine.model_validate, "events": Event.model_validate, "rows": dict}[subject]
        with self._connect() as caller:
            place, read, is_live = caller.locate(run, storage), dict[str, int](), True
            while is_live:
                for batch in caller.stream("follow", subject=subject, run=place, read=read, tail=tail):
                    status = Status.model_validate(batch["status"])
                    read, is_live, tail = batch["read"] or read, status.is_live, None
                    yield status, list(map(parse, batch["records"]))

    def stop(self, run: Place, storage: Place, wait: bool) -> Status:
        return Status.model_validate(self._call("stop", run, storage, wait=wait))

    def resize(self, run: Place, storage: Place, ranks: int) -> Status:
        return Status.model_validate(self._call("resize", run, storage, ranks=ranks))

    def fork(
        self, run: Place, storage: Place, name: str, from_step: int | str | None, overrides: Overrides
    ) -> Status:
        made = self._call("fork", run, storage, name=name, from_step=from_step, overrides=overrides)
        return Status.model_validate(made)

    def check_removal(self, run: Place, storage: Place) -> Status:
        return Status.model_validate(self._call("check_removal", run, storage))

    def remove(self, run: str) -> None:
        with self._connect() as caller:
            caller.call("remove", run=run)

    @contextlib.contextmanager
    def _connect(self) -> Iterator[RemoteCaller]:
        with connect_to_jobs_server(self._address, self._cluster, warn) as server:
            yield RemoteCaller(server)

    def _call(self, verb: str, run: Place, storage: Place, **arguments: Any) -> Any:
        with self._connect() as caller:
            place = caller.locate(run, storage)
            return caller.call(verb, run=place, storage=place.rpartition("/")[0], **arguments)
