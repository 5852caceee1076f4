"""What the drawing of steps needs from a source of samples, and what a source may tell its rank."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from orchestrator.batching import BadSample
from orchestrator.batching.stream_position import Cursor


class Request(NamedTuple):
    """Asks a lane for its next `samples` samples after `cursor`. The answer depends on nothing else."""

    source: str
    epoch: int
    lane: int
    cursor: Cursor
    samples: int


class Read(NamedTuple):
    """The answer to a request. It has fewer samples than were asked for only if the lane has run out."""

    samples: list[Any]
    origins: Sequence[object]  # Each one's `str` tells the user where its sample comes from.
    cursor: Cursor  # The lane's place after these samples.
    check: str = ""  # All ranks that make the same request should find the same value here.
    # The bad records before and among these samples, and after them too if the lane has run out.
    left_out: Sequence[BadSample] = ()


class Source(Protocol):
    """Samples in one or more lanes. Each lane gives a fixed sequence of samples in each epoch."""

    @property
    def label(self) -> str:
        """Names the source in a message."""

    @property
    def weight(self) -> float | None:
        """The weight in the mixture, or None outside a mixture."""

    @property
    def identity(self) -> str:
        """Differs between two sources whose cursors do not mean the same."""

    def lane_weights(self, epoch: int) -> Sequence[int]:
        """Returns a positive weight for each lane, in proportion to how much it holds."""


class Reader(Protocol):
    """Answers requests on a rank. It is fastest if each request goes on where the lane's last one ended."""

    def read(self, requests: Sequence[Request]) -> list[Read]:
        """Answers requests to different lanes, which can wait for the store at the same time."""

    def close(self) -> None: ...


class Monitor(Protocol):
    """Tells the controller what a reader is doing. The first two methods raise to end the reader's work."""

    def progress(self) -> None:
        """Says that the reader is not stuck."""

    def wait_for_store(self, is_done: Callable[[], bool]) -> None:
        """Calls `is_done`, which blocks for a moment, until it is true. That time is no stall."""

    def caveat(self, reason: str) -> None: ...
