"""A temporary place for runs or checkpoints, on a disk or in a remote store."""

import contextlib
import uuid
from collections.abc import Iterator

from orchestrator.api.lookup import Place
from orchestrator.errors import InputError
from orchestrator.store import open_store
from orchestrator.store.scratch import FolderKind, scratch_folder

_REMEDIES = {"drill": "Give another.", "replay": "Make it writable, or replay with --in-process."}


@contextlib.contextmanager
def scratch_place(kind: FolderKind, storage: Place | None) -> Iterator[str]:
    """Yields a new place under `storage`, by default the system's temporary folder, and then deletes it."""
    with contextlib.ExitStack() as stack:
        if isinstance(storage, str) and "://" in storage:
            place = stack.enter_context(_in_remote_store(kind, storage))
        else:
            try:
                place = str(stack.enter_context(scratch_folder(kind, storage)))
            except OSError as error:
                raise InputError(
                    f"No folder can be made in {storage}: {error.strerror}. {_REMEDIES[kind]}"
                ) from None
        yield place


@contextlib.contextmanager
def _in_remote_store(kind: FolderKind, url: str) -> Iterator[str]:
    store, name = open_store(url), f"{kind}-{uuid.uuid4().hex[:8]}"
    try:
        yield f"{store.url}/{name}"
    finally:
        with contextlib.suppress(OSError):
            for key in store.list(name):
                store.delete(key)
