"""Data files on a disk.

A version is the file's modification time, which a copy changes too. So `add_checksum` appends a hash of the
file's two ends, and that hash decides once the time differs. The end of a Parquet file describes all of its
row groups, and the end of a gzip file has a checksum of all its data.
"""

# pathlib would rewrite the user's paths, and would add seconds for 100,000 files.
# ruff: noqa: PTH111, PTH112, PTH116, PTH123, PTH207

import functools
import glob
import os
import stat
import warnings
from collections.abc import Iterator

import xxhash

from orchestrator.data.files.data_file import DataFile, changed, vanished
from orchestrator.data.files.stores.interface import Checksum
from orchestrator.store.nfs import reporting_outages


class Disk:
    @reporting_outages()
    def find(self, pattern: str) -> list[DataFile]:
        head = pattern.partition("/")[0]
        expanded_head, expanded = os.path.expanduser(head), os.path.expanduser(pattern)
        if os.path.isdir(expanded):
            paths = _walk(expanded)
        else:
            paths = iter([expanded]) if os.path.lexists(expanded) else glob.iglob(expanded, recursive=True)
        return [
            DataFile(
                path if head == expanded_head else head + path.removeprefix(expanded_head), *_facts(status)
            )
            for path in paths
            if stat.S_ISREG((status := os.stat(path)).st_mode)
        ]

    @reporting_outages()
    def add_checksum(self, file: DataFile, budget_bytes: int) -> DataFile:
        return file._replace(version=f"{file.version}:{budget_bytes}:{_checksum(file, budget_bytes)}")

    def checksum_of(self, file: DataFile) -> Checksum | None:
        _, budget_bytes, value = file.version.split(":")
        return Checksum(f"xxh3 of {budget_bytes} bytes", value)

    @reporting_outages()
    def is_unchanged(self, file: DataFile, now: DataFile | None) -> bool:
        if now is None:
            raise vanished(file)
        if now.size != file.size:
            raise changed(file, now.size)
        modified, *checksum = file.version.split(":")
        if modified == now.version.partition(":")[0]:
            return True
        if not checksum:
            return False
        budget_bytes = int(checksum[0])
        if _checksum(file, budget_bytes) != checksum[1]:
            raise changed(file, now.size)
        return file.size <= budget_bytes

    @reporting_outages()
    def read(self, file: DataFile, start: int, stop: int) -> bytes:
        try:
            with open(os.path.expanduser(file.path), "rb") as opened:
                opened.seek(start)
                data = opened.read(stop - start)
                # The check comes second, so that it also sees a write that happened during the read.
                now = DataFile(file.path, *_facts(os.fstat(opened.fileno())))
        except FileNotFoundError:
            raise vanished(file) from None
        _check_once(file, now)
        return data


def _facts(status: os.stat_result) -> tuple[int, str]:
    return status.st_size, str(status.st_mtime_ns)


def _walk(folder: str) -> Iterator[str]:
    """Follows links, and unlike `os.walk` and `glob` raises for a folder that cannot be read."""
    for entry in list(os.scandir(folder)):
        if not entry.name.startswith("."):
            yield from _walk(entry.path) if entry.is_dir() else [entry.path]


def _checksum(file: DataFile, budget_bytes: int) -> str:
    with open(os.path.expanduser(file.path), "rb", buffering=0) as opened:
        if file.size <= budget_bytes:
            return xxhash.xxh3_64_hexdigest(opened.read(file.size))
        half = budget_bytes // 2
        return xxhash.xxh3_64_hexdigest(opened.read(half) + os.pread(opened.fileno(), half, file.size - half))


@functools.lru_cache(maxsize=4096)
def _check_once(file: DataFile, now: DataFile) -> None:
    if not Disk().is_unchanged(file, now):
        warnings.warn(
            f"{file.path} was written again since the run began. It is taken for a copy, since no "
            "difference was found. If its data differs, so will what the run learns.",
            stacklevel=1,
        )
