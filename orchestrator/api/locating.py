"""From what the user typed to a run's folder."""

import contextlib
import difflib
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records import Status
from orchestrator.spec import JobFile
from orchestrator.store import open_store

Place = str | os.PathLike[str]


def folder_for(file: JobFile, storage: Place | None) -> RunFolder:
    """A `storage` given here starts from the working directory, and the job's own from its file."""
    root = file.folder / Path(file.job.storage).expanduser() if storage is None else os.fspath(storage)
    return RunFolder(open_store(f"{root}/{file.job.name}"))


def find_run(run: Place, storage: Place) -> tuple[RunFolder, Status]:
    """`run` is a run's folder, or its name under `storage`."""
    run, storage = os.fspath(run), os.fspath(storage)
    with readable():
        for place in (f"{storage}/{unicodedata.normalize('NFC', run)}", run):
            folder = RunFolder(open_store(place))
            if status := folder.status():
                return folder, status
        near = difflib.get_close_matches(run, open_store(storage).folders(), n=1)
    if Path(run).is_file():
        raise InputError(f"{run} is a file. Give the run's folder, which is <storage>/<name>.")
    remedy = "A job keeps its run in runs/ beside its file: give that run's folder, or --storage."
    raise InputError(
        f"There is no run {run}, as a folder or under {storage}. "
        + (f"Did you mean {near[0]}?" if near and near[0] != run else remedy)
    )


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
