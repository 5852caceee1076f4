"""A growing list of JSON lines in a store that cannot append."""

import threading
from collections import deque
from collections.abc import Iterator

from orchestrator.store import Store

# The open segment is rewritten at each flush: this trades that cost against the number of files.
_SEGMENT_BYTES = 256 * 1024


class SegmentWriter:
    """One thread may add while others flush."""

    def __init__(self, store: Store, folder: str) -> None:
        self._store = store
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
        self._store.put(f"{self._folder}/{self._number:08d}.jsonl", bytes(self._lines), durable=closing)
        self._in_doubt = False
        if closing:
            self._number += 1
            self._lines.clear()
        self._written = len(self._lines)


def read_segments(store: Store, folder: str) -> Iterator[bytes]:
    for key in store.list(folder):
        if key.endswith(".jsonl"):
            yield from store.get(key).split(b"\n")[:-1]  # What follows the last newline was cut off.
