"""Keeps the caches of an NFS client from hiding what other nodes have written.

A client remembers which names a folder has and lacks for as long as it trusts the folder's attributes, which
is up to a minute by default. Opening the folder makes it ask the server at once. See "Data and metadata
coherence" in nfs(5). On other file systems, all this costs a few system calls for each missing file.
"""

import contextlib
import errno
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import psutil

from orchestrator.store.interface import Unreachable

Result = TypeVar("Result")

# A client gives such a name to a file that is deleted while it is open, and removes it on closing.
_DELETED_BUT_OPEN = re.compile(r"\.nfs[0-9a-f]{8,}")
_DEFAULT_CACHE_S = 60
_STALE_TRIES = 5  # A file that its writer replaces often can go stale more than once.
# A network file system gives these while its server is away.
_OUTAGES = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN, errno.EHOSTUNREACH)


@contextlib.contextmanager
def reporting_outages() -> Iterator[None]:
    """Turns the errors that may pass into `Unreachable`, so that the caller can wait them out."""
    try:
        yield
    except OSError as error:
        if error.errno in _OUTAGES:
            raise Unreachable(error.errno, error.strerror, error.filename) from error
        raise


def revalidate(path: Path) -> None:
    """Makes the client check each name in the path with the server."""
    for folder in reversed(path.parents):
        with contextlib.suppress(OSError):
            os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))


def with_revalidation(path: Path, operation: Callable[[], Result]) -> Result:
    """Does an operation on the path, and repeats it if the client's caches may be why it failed.

    ESTALE means that another client deleted or replaced a file, so the next try finds the new file or none.
    If it persists, the server has lost the whole mount, which must not read as a missing file.
    """
    tries = 0
    while True:
        tries += 1
        try:
            return operation()
        except (FileNotFoundError, FileExistsError):
            if tries > 1:
                raise
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
            if tries == _STALE_TRIES:
                raise Unreachable(error.errno, error.strerror, str(path)) from error
        revalidate(path)


def is_deleted_but_open(name: str) -> bool:
    return bool(_DELETED_BUT_OPEN.fullmatch(name))


def longest_cache_s(path: Path) -> int:
    """Returns how long the path's mount may hide another node's file, or 0 if the path is not on NFS.

    That matters where `revalidate` has no effect, as on a mount with the option `nocto`.
    """
    mounts = {Path(mount.mountpoint): mount for mount in psutil.disk_partitions(all=True)}
    mount = next((mounts[place] for place in (path, *path.parents) if place in mounts), None)
    if mount is None or mount.fstype not in ("nfs", "nfs4"):
        return 0
    found = re.search(r"\bacdirmax=(\d+)", mount.opts)
    return int(found[1]) if found else _DEFAULT_CACHE_S
