"""Reads a lane's records a window at a time, in a thread that stays one window ahead.

The thread runs none of the user's code and draws no random numbers, so its timing changes no sample.
"""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

from orchestrator.data.files import BadRecord
from orchestrator.data.stream.interface import Monitor
from orchestrator.data.stream.sublane import Origin, PartStart, Sublane

_POLL_S = 0.1
_CLOSE_WAIT_S = 1.0

WindowStart = str
"""The start of each sublane's part, as in "0 25 9,1 0 8". It is text because each cursor begins with it."""

FIRST_WINDOW: WindowStart = ""


class Window(NamedTuple):
    start: WindowStart  # It has the parts' lengths.
    records: list[tuple[Origin, dict[str, Any] | BadRecord]]
    following: WindowStart | None  # It is None at the lane's end.


class WindowReader:
    """Reads any of one lane's windows, and is fastest if each follows the one before."""

    def __init__(self, sublanes: Sequence[Sublane]) -> None:
        self._sublanes = sublanes
        self._start = FIRST_WINDOW  # Of the window that was last asked for.
        self._window: Future[Window] | None = None

    def read_ahead(self, start: WindowStart) -> Future[Window]:
        if self._window is None or start != self._start:
            arguments = self._window, (future := Future[Window]()), start
            self._start, self._window = start, future
            threading.Thread(target=self._fill, args=arguments, name="stream window", daemon=True).start()
        return self._window

    def take(self, start: WindowStart, monitor: Monitor) -> Window:
        future = self.read_ahead(start)
        if not future.done():
            monitor.wait_for_store(lambda: bool(wait([future], _POLL_S).done))
        self._window = None  # The lane keeps the window, and after an error it is read anew.
        return future.result()

    def abandon(self) -> None:
        for sublane in self._sublanes:
            sublane.is_abandoned = True

    def join(self) -> None:
        """Gives an abandoned thread a moment to end, since native code may crash if the process exits."""
        if self._window:
            wait([self._window], _CLOSE_WAIT_S)

    def _fill(self, earlier: Future[Window] | None, future: Future[Window], start: WindowStart) -> None:
        try:
            # This waits for the earlier thread, which uses the same sublanes. It may have read this window
            # before another rank told its lengths.
            if earlier and not earlier.exception() and earlier.result().start == start:
                future.set_result(earlier.result())
            else:
                future.set_result(self._read_window(start))
        except BaseException as error:
            future.set_exception(error)

    def _read_window(self, start: WindowStart) -> Window:
        starts = [PartStart()] * len(self._sublanes)
        if start != FIRST_WINDOW:
            starts = [PartStart(*map(int, part.split())) for part in start.split(",")]
        parts = [sublane.read_part(at) for sublane, at in zip(self._sublanes, starts, strict=True)]
        following = [part.following for part in parts]
        return Window(
            _as_text([part.start for part in parts]),
            [record for part in parts for record in part.records],
            None if all(map(Sublane.has_ended, self._sublanes, following)) else _as_text(following),
        )


def _as_text(starts: Sequence[PartStart]) -> WindowStart:
    return ",".join(f"{block} {record} {length}" for block, record, length in starts)
