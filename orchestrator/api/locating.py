"""From what the user typed to a run's folder."""

import contextlib
import difflib
import os
import time
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records import Status
from orchestrator.spec import JobFile
from orchestrator.store import is_url, open_store, patiently

Place = str | os.PathLike[str]

_RENEWING_S = 15.0


def folder_for(file: JobFile, storage: Place | None) -> RunFolder:
    """A `storage` given here starts from the working directory, and the job's own from its file."""
    root = file.job.storage if storage is None else os.fspath(storage)
    if storage is None and not is_url(root):
        root = str(file.folder / Path(root).expanduser())
    return RunFolder(open_store(f"{root}/{file.job.name}"))


def find_run(run: Place, storage: Place) -> tuple[RunFolder, Status]:
    """`run` is a run's folder or URL, or its name under `storage`."""
    run, storage = os.fspath(run), os.fspath(storage)
    places = [f"{storage}/{unicodedata.normalize('NFC', run)}", run]
    with readable():
        if is_url(run):
            places = [run]
        elif is_url(storage) and "/" in run:  # No name has a slash.
            places, storage = [run], "runs"
        for place in places:
            folder = RunFolder(open_store(place))
            if status := folder.status():
                return folder, status
        if is_url(run):
            raise InputError(f"There is no run at {run}. {_suggest_url(open_store(run).url)}")
        near = difflib.get_close_matches(run, open_store(storage).folders(), n=1)
    if Path(run).is_file():
        raise InputError(f"{run} is a file. Give the run's folder, which is <storage>/<name>.")
    remedy = "A job keeps its run in runs/ beside its file: give that run's folder, or --storage."
    raise InputError(
        f"There is no run {run}, as a folder or under {storage}. "
        + (f"Did you mean {near[0]}?" if near and near[0] != run else remedy)
    )


def look_twice(folder: RunFolder) -> Status | None:
    """Just after an outage of the store, a live run reads as lost until its controller gets through again."""
    deadline = time.monotonic() + (_RENEWING_S if folder.store.is_remote else 0)
    while (status := patiently(folder.status)) and status.state == "lost" and time.monotonic() < deadline:
        time.sleep(1)
    return status


def _suggest_url(url: str) -> str:
    parent, _, name = url.rpartition("/")
    near = difflib.get_close_matches(name, open_store(parent).folders(), n=1) if is_url(parent) else []
    if near and near[0] != name:
        return f"Did you mean {parent}/{near[0]}?"
    return "A run's URL is <storage>/<name>, and `orchestrator list --storage URL` shows the names."


def write_whole(file: Place, chunks: Iterable[bytes]) -> Path:
    """The file appears only once it is complete."""
    path = Path(file).expanduser().resolve()
    if is_url(name := os.fspath(file)) or name.endswith("/") or (path.exists() and not path.is_file()):
        raise InputError(f"{name} is not a plain file. Name one on this machine.")
    try:
        open_store(path.parent).put(path.name, chunks)
    except OSError as error:
        raise InputError(f"{name} cannot be written: {error.strerror}. Name another file.") from None
    return path


@contextlib.contextmanager
def readable() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.filename} cannot be used: {error.strerror}.") from None


@contextlib.contextmanager
def located(file: JobFile) -> Iterator[None]:
    """Puts the file and the line in front of an error that names a setting."""
    try:
        yield
    except InputError as error:
        raise file.locate(error) from None
