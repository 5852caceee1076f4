"""A growing list of JSON lines in a store that cannot append."""

from collections.abc import Iterator

from orchestrator.store import Store

# The open segment is rewritten at each flush: this trades that cost against the number of files.
_SEGMENT_BYTES = 256 * 1024


class SegmentWriter:
    def __init__(self, store: Store, folder: str) -> None:
        self._store = store
        self._folder = folder
        self._number = 1
        self._lines = bytearray()
        self._written = 0

    def add(self, line: str) -> None:
        self._lines += line.encode() + b"\n"

    def flush(self, *, durable: bool = False) -> None:
        """If the store fails, the lines stay here for the next flush."""
        # A durable segment is closed: replacing it with an unsynced one could lose both in a power cut.
        closing = durable or len(self._lines) >= _SEGMENT_BYTES
        if len(self._lines) > (0 if closing else self._written):
            self._store.put(f"{self._folder}/{self._number:08d}.jsonl", bytes(self._lines), durable=closing)
            if closing:
                self._number += 1
                self._lines.clear()
            self._written = len(self._lines)


def read_segments(store: Store, folder: str) -> Iterator[bytes]:
    for key in store.list(folder):
        if key.endswith(".jsonl"):
            yield from store.get(key).split(b"\n")[:-1]  # What follows the last newline was cut off.
