"""The first Ctrl-C or SIGTERM asks for a save. The second leaves at once."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from orchestrator.errors import Interrupted


@dataclass
class Interruption:
    signal: int | None = None


@contextlib.contextmanager
def catching_signals(*, defer_first: bool) -> Iterator[Interruption]:
    """Raises `Interrupted` in place of dying, so that what we started is ended too."""
    interruption = Interruption()

    def handle(number: int, _: object) -> None:
        if interruption.signal is not None or not defer_first:
            raise Interrupted(number)
        interruption.signal = number

    previous = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                previous[number] = signal.signal(number, handle)
    try:
        yield interruption
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
