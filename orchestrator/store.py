"""Where runs live. The interface has no append and no rename of a key, because object stores have none."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Protocol

from orchestrator.errors import InputError

Chunks = Iterable[bytes | memoryview]


class Store(Protocol):
    """Keys are relative paths with `/`. A missing key is a `FileNotFoundError`, other trouble `OSError`."""

    @property
    def url(self) -> str:
        """What `open_store` takes to reach the same place from anywhere."""

    def put(self, key: str, data: bytes | Chunks, *, durable: bool = True) -> None:
        """Readers see the old value or the whole new one. A durable value survives a power cut."""

    def put_if_absent(self, key: str, data: bytes) -> bool:
        """Of several callers at once, exactly one gets True."""

    def get(self, key: str) -> bytes: ...

    def get_range(self, key: str, start: int, stop: int) -> bytes:
        """Fewer bytes come back if the value ends early."""

    def list(self, folder: str) -> dict[str, int]:
        """The size of every key below `folder`, at any depth, in the order of the keys."""

    def folders(self, folder: str = "") -> Iterable[str]:
        """The names of the folders directly inside, sorted."""

    def delete(self, key: str) -> None:
        """Deleting a missing key is no error."""

    def free_bytes(self) -> int | None:
        """None where there is no limit to speak of."""

    def move_to(self, url: str) -> None:
        """Moves everything. Only for a store that nobody is writing to."""


def open_store(url: str | Path) -> Store:
    if "://" in str(url):
        raise InputError(f"{url} is a URL, and runs live on a file system. Give a folder.")
    return LocalStore(Path(url).expanduser().resolve())


class LocalStore:
    """A folder on a local or shared file system."""

    def __init__(self, root: Path) -> None:
        self._root = root

    @property
    def url(self) -> str:
        return str(self._root)

    def put(self, key: str, data: bytes | Chunks, *, durable: bool = True) -> None:
        path = self._path(key)
        with self._draft(path, [data] if isinstance(data, bytes) else data, durable) as draft:
            draft.replace(path)

    def put_if_absent(self, key: str, data: bytes) -> bool:
        path = self._path(key)
        with self._draft(path, [data], durable=True) as draft:
            try:
                os.link(draft, path)
            except FileExistsError:
                return False
        return True

    def get(self, key: str) -> bytes:
        return self._path(key).read_bytes()

    def get_range(self, key: str, start: int, stop: int) -> bytes:
        with self._path(key).open("rb") as file:
            file.seek(start)
            return file.read(stop - start)

    def list(self, folder: str) -> dict[str, int]:
        sizes = {}
        for parent, _, names in os.walk(self._path(folder)):
            prefix = Path(parent).relative_to(self._root).as_posix()
            for name in names:
                with contextlib.suppress(FileNotFoundError):  # Deleted while we looked.
                    sizes[f"{prefix}/{name}"] = Path(parent, name).stat().st_size
        return dict(sorted(sizes.items()))

    def folders(self, folder: str = "") -> Iterable[str]:
        path = self._path(folder)
        return sorted(child.name for child in path.iterdir() if child.is_dir()) if path.is_dir() else []

    def delete(self, key: str) -> None:
        path = self._path(key)
        path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # A folder goes with its last key.
            path.parent.rmdir()

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._root).free

    def move_to(self, url: str) -> None:
        self._root.rename(url)

    def _path(self, key: str) -> Path:
        if key.startswith("/") or ".." in key.split("/"):
            raise PermissionError(f"{key} points outside {self._root}")
        return self._root / key

    @contextlib.contextmanager
    def _draft(self, path: Path, chunks: Chunks, durable: bool) -> Iterator[Path]:
        """A complete file beside `path`, for the caller to give its real name."""
        new_folders = [folder for folder in path.parents if not folder.exists()]
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.{uuid.uuid4().hex}.draft")
        try:
            with draft.open("wb") as file:
                file.writelines(chunks)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            yield draft
        finally:
            draft.unlink(missing_ok=True)
        if durable:  # A name is kept by the folder that holds it.
            for named in (path, *new_folders):
                _sync_folder(named.parent)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
