"""The verbs that only read a run's folder. They load neither Ray nor torch."""

import os
from collections import deque
from collections.abc import Iterator

from orchestrator.api.locating import Place, find_run, readable
from orchestrator.checkpoint.catalog import Checkpoint, describe_history
from orchestrator.errors import InputError, RunError
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records import LogLine, Row, Status
from orchestrator.store import open_store


def status(run: Place, *, storage: Place = "runs") -> Status:
    return find_run(run, storage)[1]


def list_runs(*, storage: Place = "runs") -> list[Status]:
    """The runs under `storage`, by name."""
    with readable():
        root = open_store(os.fspath(storage))
        found = [_status_in(RunFolder(open_store(f"{root.url}/{name}"))) for name in root.folders()]
    return [status for status in found if status]


def metrics(run: Place, *, storage: Place = "runs") -> list[Row]:
    """One row for each step, with the LR that it used and any evaluation that followed it."""
    return find_run(run, storage)[0].metrics()


def logs(
    run: Place, *, rank: int | None = None, tail: int | None = None, storage: Place = "runs"
) -> Iterator[LogLine]:
    """What the ranks printed and the controller noted, in order of time."""
    lines = (line for line in find_run(run, storage)[0].logs() if rank in (None, line.rank))
    return lines if tail is None else iter(deque(lines, tail))


def checkpoints(run: Place, *, verify: bool = False, storage: Place = "runs") -> list[Checkpoint]:
    """Oldest first. With `verify`, every byte is checked against its hash."""
    return describe_history(find_run(run, storage)[0], verify=verify)


def _status_in(folder: RunFolder) -> Status | None:
    try:
        return folder.status()
    except PermissionError:  # Such as lost+found.
        return None
    except (InputError, RunError) as error:  # One unreadable run must not hide the others.
        return Status(name=folder.name, path=folder.store.url, state="lost", reason=str(error))
