"""A growing list of JSON lines in a store that cannot append."""

import contextlib
import re
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from orchestrator.store import Store

# The open segment is rewritten at each flush: this trades that cost against the number of files.
_SEGMENT_BYTES = 256 * 1024


class SegmentWriter:
    """One thread may add while others flush."""

    def __init__(self, store: Store, folder: str, on_close: Callable[[str, int], None] | None = None) -> None:
        self._store = store
        self._on_close = on_close  # Gets each finished segment's key and size.
        self._folder = folder
        self._added: deque[bytes] = deque()
        self._flushing = threading.Lock()
        self._number = 1
        self._lines = bytearray()
        self._written = 0
        self._in_doubt = False

    def add(self, line: str) -> None:
        self._added.append(line.encode() + b"\n")

    def flush(self, *, durable: bool = False) -> None:
        """If the store fails, the lines stay here for the next flush."""
        with self._flushing:
            # A write that went unanswered may yet land, at any time. So that segment never changes again.
            if self._in_doubt:
                self._write(closing=True)
            for _ in range(len(self._added)):
                self._lines += self._added.popleft()
                if len(self._lines) >= _SEGMENT_BYTES:
                    self._write(closing=True)
            # A durable segment is closed: replacing it with an unsynced one could lose both in a power cut.
            if len(self._lines) > (0 if durable else self._written):
                self._write(closing=durable)

    def _write(self, *, closing: bool) -> None:
        self._in_doubt = True
        key, size = f"{self._folder}/{self._number:08d}.jsonl", len(self._lines)
        self._store.put(key, bytes(self._lines), durable=closing)
        self._in_doubt = False
        if closing:
            self._number += 1
            self._lines.clear()
        self._written = len(self._lines)
        if closing and self._on_close:
            self._on_close(key, size)


class Allowance:
    """Keeps a stream to a size by deleting its oldest segments, those of earlier owners first."""

    def __init__(self, store: Store, earlier_folders: Iterable[str], most_bytes: int) -> None:
        self._store = store
        self._unlisted = list(earlier_folders)
        self._most_bytes = most_bytes
        self._kept: deque[tuple[str, int]] = deque()
        self._bytes = 0

    def add(self, key: str, size: int) -> None:
        self._kept.append((key, size))
        self._bytes += size
        while self._unlisted:
            earlier = _list_segments(self._store, self._unlisted[-1])
            self._kept.extendleft(reversed(earlier.items()))
            self._bytes += sum(earlier.values())
            self._unlisted.pop()
        while self._bytes > self._most_bytes and len(self._kept) > 1:
            self._store.delete(self._kept[0][0])
            self._bytes -= self._kept.popleft()[1]


def read_segments(store: Store, folder: str, read: dict[str, int] | None = None) -> Iterator[bytes]:
    """`read` has the bytes already seen of each segment. They are skipped, and it is moved on."""
    read = {} if read is None else read
    for key, size in _list_segments(store, folder).items():
        if size > (start := read.get(key, 0)):
            with contextlib.suppress(FileNotFoundError):  # An allowance has just run out.
                *lines, cut_off = (data := store.get(key)[start:]).split(b"\n")
                read[key] = start + len(data) - len(cut_off)
                yield from lines


def _list_segments(store: Store, folder: str) -> dict[str, int]:
    """Any other file there, such as somebody's copy of a segment, is neither read nor deleted."""
    own = re.compile(rf"{re.escape(folder)}/[0-9]{{8,}}\.jsonl")
    return {key: size for key, size in store.list(folder).items() if own.fullmatch(key)}
