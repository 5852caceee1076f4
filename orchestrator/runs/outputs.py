"""The folder that a recipe knows as `context.output_dir`."""

import contextlib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Protocol

from orchestrator.errors import RunError
from orchestrator.store import Store, with_retries
from orchestrator.store.interface import refuse_outside
from orchestrator.store.scratch import scratch_folder

_FOLDER = "outputs"
_CHUNK_BYTES = 16 * 2**20

_Version = tuple[int, int]  # A file's size, and the time of its last change.


class OutputFolder(Protocol):
    """A worker's view of the run's output files. It does nothing until the recipe has asked for `path`."""

    def path(self) -> Path:
        """Returns the local folder, with the run's files in it."""

    def upload(self) -> None:
        """Makes sure that the run has what this worker has written."""

    def download(self) -> None:
        """Makes sure that this worker sees what others have uploaded."""

    def close(self) -> None: ...


def open_output_folder(
    store: Store | None, timeout_s: float, on_progress: Callable[[], None], *, is_copy: bool = False
) -> OutputFolder:
    """`store` is that of the run, or None if there is no run. An outage is waited out for `timeout_s`.

    With `is_copy`, nothing that the worker writes reaches the run.
    """
    if store is None:
        return TemporaryFolder()
    if is_copy:
        return _Copy(store, timeout_s, on_progress)
    return _Mirror(store, timeout_s, on_progress) if store.is_remote else _InPlace(Path(store.url, _FOLDER))


class _InPlace:
    """A folder inside the run's own, which every rank sees."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def path(self) -> Path:
        self._path.mkdir(exist_ok=True)
        return self._path

    def upload(self) -> None:
        pass

    def download(self) -> None:
        pass

    def close(self) -> None:
        pass


class TemporaryFolder:
    """A private folder that is deleted at the end."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._cleanup = contextlib.ExitStack()

    def path(self) -> Path:
        if self._path is None:
            self._path = self._cleanup.enter_context(scratch_folder("outputs")) / _FOLDER
            self._path.mkdir()
            self.download()
        return self._path

    def upload(self) -> None:
        pass

    def download(self) -> None:
        pass

    def close(self) -> None:
        self._cleanup.close()


class _Mirror(TemporaryFolder):
    """A private copy of the files in a remote store."""

    def __init__(self, store: Store, timeout_s: float, on_progress: Callable[[], None]) -> None:
        super().__init__()
        self._store = store
        self._timeout_s = timeout_s
        self._on_progress = on_progress
        self._synced: dict[str, _Version] = {}  # By key, each local file as it was last copied either way.

    def upload(self) -> None:
        if self._path:
            self._despite_outage(partial(self._upload, self._path.parent))

    def download(self) -> None:
        if self._path:
            self._despite_outage(partial(self._download, self._path.parent))

    def _upload(self, root: Path) -> None:
        versions = _versions(root)
        for key in self._synced.keys() - versions.keys():
            self._store.delete(key)
            del self._synced[key]
        for key, version in versions.items():
            if self._synced.get(key) != version:
                with (root / key).open("rb") as file:
                    self._store.put(key, iter(partial(file.read, _CHUNK_BYTES), b""))
                self._synced[key] = version
                self._on_progress()

    def _download(self, root: Path) -> None:
        """Fetches every file, because a store's listing does not tell which ones have changed."""
        sizes = self._store.list(_FOLDER)
        for key in self._synced.keys() - sizes.keys():
            (root / key).unlink(missing_ok=True)
            del self._synced[key]
        for key, size in sizes.items():
            refuse_outside(key, self._store.url)
            (path := root / key).parent.mkdir(parents=True, exist_ok=True)
            # The file is written in place, since the recipe may have it open for appending.
            with path.open("wb") as file:
                for start in range(0, size, _CHUNK_BYTES):
                    with contextlib.suppress(FileNotFoundError):  # Another rank has just deleted it.
                        file.write(self._store.get_range(key, start, start + _CHUNK_BYTES))
                    self._on_progress()
            self._synced[key] = _version(path)

    def _despite_outage(self, copy: Callable[[], None]) -> None:
        try:
            with_retries(copy, self._timeout_s, lambda _: self._on_progress())
        except OSError as error:
            raise RunError(
                f"context.output_dir cannot be kept in step with {self._store.url}/{_FOLDER}: "
                f"{error.strerror}. Fix that, then resume."
            ) from None


class _Copy(_Mirror):
    """A private copy of the files, whose changes are dropped."""

    def upload(self) -> None:
        pass


def _versions(root: Path) -> dict[str, _Version]:
    paths = (Path(parent, name) for parent, _, names in os.walk(root / _FOLDER) for name in names)
    return {path.relative_to(root).as_posix(): _version(path) for path in paths if path.is_file()}


def _version(path: Path) -> _Version:
    found = path.stat()
    return found.st_size, found.st_ctime_ns
