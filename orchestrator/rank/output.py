"""Gets what a worker prints to its controller, line by line and by way of a file.

Native code writes to the file too, and it outlives a crash, so the controller can fetch the last words.
"""

import contextlib
import io
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from orchestrator.rank.messages import Printed

_FORWARD_EVERY_S = 0.1
_MOST_BYTES_AT_ONCE = 2**20
_LONGEST_LINE = 16_384


def read_spool(spool: Path, offset: int, *, to_end: bool) -> Iterator[Printed]:
    """The lines from `offset` on. An unfinished one waits for its end, unless `to_end`."""
    with contextlib.suppress(FileNotFoundError), spool.open("rb") as file:
        file.seek(offset)
        while data := file.read(_MOST_BYTES_AT_ONCE):
            whole = data.rfind(b"\n") + 1
            if len(data) == _MOST_BYTES_AT_ONCE:
                whole = whole or len(data)
            elif to_end:
                whole = len(data)
            if not whole:
                return
            offset = file.seek(offset + whole)
            lines = data[:whole].decode(errors="replace").removesuffix("\n").split("\n")
            # Of a progress bar's many states, a terminal would be left showing the last.
            shown = (line.rstrip("\r").rpartition("\r")[2][:_LONGEST_LINE] for line in lines)
            yield Printed(lines=tuple(shown), offset=offset)


def take_rest(spool: Path, offset: int) -> list[Printed]:
    """What a worker that is gone left unsent. The file goes too."""
    rest = list(read_spool(spool, offset, to_end=True))
    spool.unlink(missing_ok=True)
    return rest


class Spool:
    def __init__(self, send: Callable[[Printed], None]) -> None:
        descriptor, name = tempfile.mkstemp(prefix="orchestrator-", suffix=".log")
        os.close(descriptor)
        self.path = Path(name)
        self._send = send
        self._offset = 0

    @contextlib.contextmanager
    def capturing(self, *, own_process: bool) -> Iterator[None]:
        done = threading.Event()

        def keep_forwarding() -> None:
            while not done.wait(_FORWARD_EVERY_S):
                self._forward(to_end=False)

        forwarder = threading.Thread(target=keep_forwarding, name="output", daemon=True)
        forwarder.start()
        try:
            with (
                io.TextIOWrapper(self.path.open("ab", 0), "utf-8", "replace", write_through=True) as file,
                _diverted(file) if own_process else _copied(file),
            ):
                yield
        finally:
            done.set()
            forwarder.join()
            self._forward(to_end=True)
            self.path.unlink(missing_ok=True)

    def _forward(self, *, to_end: bool) -> None:
        for printed in read_spool(self.path, self._offset, to_end=to_end):
            self._send(printed)
            self._offset = printed.offset


@contextlib.contextmanager
def _diverted(file: TextIO) -> Iterator[None]:
    """A pooled worker gets its descriptors back for its next task."""
    kept = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    for descriptor in kept:
        os.dup2(file.fileno(), descriptor)
    try:
        yield
    finally:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        for descriptor, original in kept.items():
            os.dup2(original, descriptor)
            os.close(original)


@contextlib.contextmanager
def _copied(file: TextIO) -> Iterator[None]:
    """In the user's own process the terminal must go on working, for pdb, so the spool gets a copy."""
    stdout: Any = _Tee(sys.stdout, file)
    stderr: Any = _Tee(sys.stderr, file)
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        yield


class _Tee:
    def __init__(self, stream: TextIO, copy: TextIO) -> None:
        self._stream = stream
        self._copy = copy
        self._thread = threading.get_ident()

    def write(self, text: str) -> int:
        if threading.get_ident() == self._thread and not self._copy.closed:
            self._copy.write(text)
        with contextlib.suppress(OSError):  # A closed pipe, as after `| head`, must not fail the recipe.
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
