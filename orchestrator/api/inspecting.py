"""The verbs that only read a run's folder. They load neither Ray nor torch.

Given a Jobs server's `address` or a `cluster` file, they have that cluster read it.
"""

import itertools
import os
import time
from collections import deque
from collections.abc import Iterable, Iterator

from orchestrator.api.asking import ask, asking, means_the_same_anywhere
from orchestrator.api.locating import Place, find_run, look_twice, readable
from orchestrator.checkpoint.catalog import Checkpoint, describe_history
from orchestrator.errors import InputError, RunError
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records import LogLine, Row, Status
from orchestrator.store import open_store, patiently

_LOOK_EVERY_S = 0.5
_LOOK_REMOTELY_EVERY_S = 2.0


def status(
    run: Place, *, storage: Place = "runs", address: str | None = None, cluster: Place | None = None
) -> Status:
    if address or cluster:
        return Status.model_validate(ask("status", run, storage, address, cluster))
    return find_run(run, storage)[1]


def list_runs(
    *, storage: Place = "runs", address: str | None = None, cluster: Place | None = None
) -> list[Status]:
    """The runs under `storage`, by name. On a cluster, a relative one means all that were submitted there."""
    storage = os.fspath(storage)
    if address or cluster:
        with asking(address, cluster) as asker:
            if means_the_same_anywhere(storage):
                found = asker.ask("list", storage=storage)
            else:
                found = asker.ask("statuses", runs=asker.runs)
        return sorted(map(Status.model_validate, found), key=lambda status: status.name)
    with readable():
        root = open_store(storage)
        return statuses(f"{root.url}/{name}" for name in root.folders())


def metrics(
    run: Place, *, storage: Place = "runs", address: str | None = None, cluster: Place | None = None
) -> list[Row]:
    """One row for each step, with the LR that it used and any evaluation that followed it."""
    if address or cluster:
        return list(ask("metrics", run, storage, address, cluster))
    return find_run(run, storage)[0].metrics()


def logs(
    run: Place,
    *,
    rank: int | None = None,
    tail: int | None = None,
    follow: bool = False,
    storage: Place = "runs",
    address: str | None = None,
    cluster: Place | None = None,
) -> Iterator[LogLine]:
    """What the ranks printed and the controller noted, in order of time. `follow` stays to the end."""
    batches: Iterator[Iterable[LogLine]]
    if (address or cluster) and not follow:
        return map(LogLine.model_validate, ask("logs", run, storage, address, cluster, rank=rank, tail=tail))
    if address or cluster:
        batches = _new_lines_there(run, storage, address, cluster)
    elif follow:
        batches = (lines for lines, _ in new_lines(find_run(run, storage)[0], {}))
    else:
        batches = iter([find_run(run, storage)[0].logs()])
    so_far = (line for line in next(batches) if rank in (None, line.rank))
    to_come = (line for lines in batches for line in lines if rank in (None, line.rank))
    return itertools.chain(so_far if tail is None else deque(so_far, tail), to_come)


def checkpoints(
    run: Place,
    *,
    verify: bool = False,
    storage: Place = "runs",
    address: str | None = None,
    cluster: Place | None = None,
) -> list[Checkpoint]:
    """Oldest first. With `verify`, every byte is checked against its hash."""
    if address or cluster:
        found = ask("checkpoints", run, storage, address, cluster, verify=verify)
        return list(map(Checkpoint.model_validate, found))
    return describe_history(find_run(run, storage)[0], verify=verify)


def statuses(runs: Iterable[str]) -> list[Status]:
    return [status for run in runs if (status := _status_in(RunFolder(open_store(run))))]


def new_lines(folder: RunFolder, read: dict[str, int]) -> Iterator[tuple[list[LogLine], bool]]:
    """Batch after batch, each with whether more may come."""
    while True:
        with readable():
            status = look_twice(folder)  # Read first, so that the last lines are not missed.
            is_live, lines = bool(status and status.is_live), patiently(lambda: folder.logs_after(read))
        yield lines, is_live
        if not is_live:
            return
        time.sleep(_LOOK_REMOTELY_EVERY_S if folder.store.is_remote else _LOOK_EVERY_S)


def _new_lines_there(
    run: Place, storage: Place, address: str | None, cluster: Place | None
) -> Iterator[list[LogLine]]:
    with asking(address, cluster) as asker:
        place, batch = asker.locate(run, storage), {"read": {}, "is_live": True}
        while batch["is_live"]:
            for news in asker.stream("follow", run=place, read=batch["read"]):
                batch = news
                yield list(map(LogLine.model_validate, news["lines"]))


def _status_in(folder: RunFolder) -> Status | None:
    try:
        return folder.status()
    except PermissionError:  # Such as lost+found.
        return None
    except (InputError, RunError) as error:  # One unreadable run must not hide the others.
        return Status(name=folder.name, path=folder.store.url, state="lost", reason=str(error))
