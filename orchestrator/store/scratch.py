"""Temporary files and folders that do not pile up when processes are killed.

A process holds a lock on each one that it uses, and the kernel drops that lock however the process ends.
Whoever makes a new one first deletes those of the same user that nobody holds.
"""

import contextlib
import fcntl
import os
import re
import secrets
import shutil
import socket
import stat
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Literal

FolderKind = Literal["drill", "outputs", "profile", "ray", "relay", "replay", "upload"]

_OWN_NAME = re.compile(
    r"orchestrator-(?:(?:drill|outputs|profile|ray|relay|replay|upload)-[0-9a-f]{8}|(?P<file>output-[0-9a-f]{16}\.log))"
)
_LOCK_NAME = ".lock"
# A new file is not locked yet, and a controller may still want the output of a worker that has just died.
_GRACE_S = 60.0


@contextlib.contextmanager
def scratch_folder(kind: FolderKind, parent: str | os.PathLike[str] | None = None) -> Iterator[Path]:
    """A private folder in `parent`, by default the system's temporary folder. It is deleted at the end."""
    parent = Path(parent or tempfile.gettempdir()).absolute()
    delete_abandoned(parent)
    folder = parent / f"orchestrator-{kind}-{secrets.token_hex(4)}"
    folder.mkdir(mode=0o700)
    try:
        with (folder / _LOCK_NAME).open("wb", buffering=0) as lock:
            if _try_lock(lock):
                lock.write(socket.gethostname().encode())
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def open_output_file() -> BinaryIO:
    """A new, private file for a worker's output. It is locked while it is open, and the caller deletes it."""
    parent = Path(tempfile.gettempdir())
    delete_abandoned(parent)
    path = parent / f"orchestrator-output-{secrets.token_hex(8)}.log"
    file = open(path, "xb", 0, opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
    _try_lock(file)
    return file


def delete_abandoned(parent: Path) -> None:
    with contextlib.suppress(OSError), os.scandir(parent) as entries:
        for entry in entries:
            if name := _OWN_NAME.fullmatch(entry.name):
                with contextlib.suppress(OSError):
                    _delete_if_abandoned(Path(entry.path), is_file=bool(name["file"]))


def _delete_if_abandoned(path: Path, *, is_file: bool) -> None:
    found = path.lstat()
    is_right_kind = stat.S_ISREG(found.st_mode) if is_file else stat.S_ISDIR(found.st_mode)
    if not is_right_kind or found.st_uid != os.getuid() or found.st_mtime > time.time() - _GRACE_S:
        return
    with (path if is_file else path / _LOCK_NAME).open("r+b") as lock:
        if not _try_lock(lock):
            return
        if is_file:
            path.unlink()
        # Some shared file systems do not show one machine's locks to another.
        elif lock.read() == socket.gethostname().encode():
            shutil.rmtree(path)


def _try_lock(file: BinaryIO) -> bool:
    """False if another process holds the lock, or if the file system has no locks."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
