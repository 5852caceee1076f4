"""A store on a file system."""

import contextlib
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import BinaryIO, Self

from orchestrator.store.interface import Chunks, refuse_outside
from orchestrator.store.nfs import is_deleted_but_open, reporting_outages, revalidate, with_revalidation

_WRITEBACK_BYTES = 2**24
_STALE_DRAFT_S = 3600.0


class LocalStore:
    """A folder on a local or shared file system."""

    is_remote = False

    def __init__(self, root: Path) -> None:
        self._root = root
        revalidate(root)  # Another node may have moved a run aside, and started a new one in its place.

    @property
    def url(self) -> str:
        return str(self._root)

    def fail_fast(self) -> Self:
        return self

    @reporting_outages()
    def put(self, key: str, data: bytes | Chunks, *, durable: bool = True) -> None:
        path = self._path(key)
        with self._draft(path, [data] if isinstance(data, bytes) else data, durable) as draft:
            draft.replace(path)

    @reporting_outages()
    def put_if_absent(self, key: str, data: bytes) -> bool:
        path = self._path(key)
        with self._draft(path, [data], durable=True) as draft:
            try:
                os.link(draft, path)
            except FileExistsError:
                # NFS repeats a request whose answer was lost, and the second try then meets our own link.
                return with_revalidation(path, lambda: path.samefile(draft))
        return True

    @reporting_outages()
    def overwrite(self, key: str, offset: int, data: bytes) -> None:
        """Changes bytes of an existing value in place. This is not atomic, and needs no free space."""
        path = self._path(key)

        def write() -> None:
            with path.open("r+b") as file:
                file.seek(offset)
                file.write(data)

        with_revalidation(path, write)

    @reporting_outages()
    def get(self, key: str) -> bytes:
        path = self._path(key)
        return with_revalidation(path, path.read_bytes)

    @reporting_outages()
    def get_range(self, key: str, start: int, stop: int) -> bytes:
        path = self._path(key)

        def read() -> bytes:
            with path.open("rb") as file:
                file.seek(start)
                return file.read(stop - start)

        return with_revalidation(path, read)

    @reporting_outages()
    def list(self, folder: str) -> dict[str, int]:
        path = self._path(folder)
        return dict(sorted(_sizes_below(path, "".join(f"{name}/" for name in Path(folder).parts))))

    @reporting_outages()
    def folders(self, folder: str = "") -> Iterable[str]:
        return sorted(entry.name for entry in _entries(self._path(folder)) if entry.is_dir())

    @reporting_outages()
    def delete(self, key: str) -> None:
        path = self._path(key)
        with contextlib.suppress(FileNotFoundError):
            with_revalidation(path, path.unlink)
        with contextlib.suppress(OSError):  # A folder is deleted with its last key.
            path.parent.rmdir()

    @reporting_outages()
    def delete_folder(self, folder: str) -> None:
        path = self._path(folder)
        if path.parent.resolve() != path.parent:  # It lies behind a link.
            return
        if path.is_symlink():
            path.unlink()
        elif path.is_dir():
            shutil.rmtree(path)
        if folder:
            for parent in path.parents[: len(Path(folder).parts)]:
                with contextlib.suppress(OSError):  # As in `delete`, a folder goes with its last key.
                    parent.rmdir()

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._root).free

    @reporting_outages()
    def copy_to(self, url: str, sizes: Mapping[str, int]) -> None:
        """Makes hard links. That is safe because `put` replaces a file, and never writes into it."""
        target, folders = LocalStore(Path(url)), set[Path]()
        for key in sizes:
            source, path = self._path(key).resolve(), target._path(key)
            path.parent.mkdir(parents=True, exist_ok=True)
            folders.update(path.parents[: len(Path(key).parts)])
            try:
                with_revalidation(source, partial(os.link, source, path))
            except OSError:  # The file may be another user's, or on another file system.
                with source.open("rb") as file:
                    target.put(key, iter(partial(file.read, _WRITEBACK_BYTES), b""))
        for folder in folders:
            _sync_folder(folder)

    def move_to(self, url: str) -> None:
        self._root.rename(url)

    def _path(self, key: str) -> Path:
        refuse_outside(key, self.url)
        return self._root / key

    @contextlib.contextmanager
    def _draft(self, path: Path, chunks: Chunks, durable: bool) -> Iterator[Path]:
        """Writes a complete temporary file beside `path`, and yields it for the caller to rename."""
        new_folders = with_revalidation(path, lambda: [each for each in path.parents if not each.exists()])
        draft = path.with_name(f"{path.name}.{uuid.uuid4().hex}.draft")

        def create() -> BinaryIO:
            path.parent.mkdir(parents=True, exist_ok=True)
            return draft.open("wb")

        file = with_revalidation(path, create)
        try:
            with file:
                _write_through(file, chunks)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            yield draft
        finally:
            draft.unlink(missing_ok=True)
        if durable:  # A file's name is stored in its folder, so the folders must be synced too.
            for named in (path, *new_folders):
                _sync_folder(named.parent)


def delete_stale_drafts(folder: Path, name_pattern: str) -> None:
    """Deletes the drafts that a killed process left of files whose names match the pattern.

    A draft that is still being written is kept.
    """
    own = re.compile(rf"(?:{name_pattern})\.[0-9a-f]{{32}}\.draft")
    with contextlib.suppress(OSError):
        for path in folder.iterdir():
            if own.fullmatch(path.name) and path.stat().st_mtime < time.time() - _STALE_DRAFT_S:
                path.unlink()


def _write_through(file: BinaryIO, chunks: Chunks) -> None:
    """Writes the chunks, and regularly asks the kernel to start writing back and to free the written pages.

    So the disk works while we copy, and a checkpoint does not push the dataset out of the page cache.
    """
    unadvised = 0
    for chunk in chunks:
        for start in range(0, len(chunk), _WRITEBACK_BYTES):
            unadvised += file.write(memoryview(chunk)[start : start + _WRITEBACK_BYTES])
            if unadvised >= _WRITEBACK_BYTES and hasattr(os, "posix_fadvise"):
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                unadvised = 0


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    """Returns nothing for a missing folder. One that cannot be read raises, and so is not taken for empty."""
    try:
        return with_revalidation(folder, lambda: list(os.scandir(folder)))
    except (FileNotFoundError, NotADirectoryError):
        return []


def _sizes_below(folder: Path, prefix: str) -> Iterator[tuple[str, int]]:
    for entry in _entries(folder):
        path = folder / entry.name
        if entry.is_dir():
            if not entry.is_symlink():
                yield from _sizes_below(path, f"{prefix}{entry.name}/")
        elif not is_deleted_but_open(entry.name):
            with contextlib.suppress(FileNotFoundError):  # The file was deleted during the listing.
                yield prefix + entry.name, with_revalidation(path, path.stat).st_size


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
