"""A run's position in its data, which is all that a checkpoint needs to keep about batching."""

from pydantic import Field

from orchestrator.batching.noise import Noise
from orchestrator.batching.stream_position import StreamPosition
from orchestrator.spec import MlBatchingKind
from orchestrator.value import Value

ORDER_VERSION = 2
"""The version of the sample order.

It goes up whenever the same job, seed and position could give other micro-batches.

A run keeps the version that it started with. Version 2 cuts an epoch's short last step evenly, and may read
samples through a dataset's `__getitems__`.
"""


class OpenWindow(Value):
    """Records which samples of a `dynamic` window have been used.

    It marks samples rather than counting micro-batches, so it stays valid under another `max_tokens`.
    """

    size: int
    taken: bytes
    """One bit for each sample, in the epoch's order."""


class Adaptation(Value):
    """What `adaptive` has measured and decided."""

    noise: Noise = Noise()
    grown_size: int | None = None
    """The batch size in samples, or None while it equals the job's `size`."""
    estimates: int = 0
    """The number of steps that gave an estimate since the batch size last changed."""


class Position(Value):
    """A place in the data between two steps.

    It counts samples, so it stays valid when the batch size changes.
    """

    kind: MlBatchingKind
    order_version: int = ORDER_VERSION
    epoch: int = 0
    """The number of epochs that are complete."""
    offset: int = 0
    """Every sample before this place in the epoch's order has been used. `window`, if set, starts here."""
    window: OpenWindow | None = None
    adaptation: Adaptation | None = None
    stream: StreamPosition | None = Field(None, exclude_if=lambda value: value is None)
    """The lanes' cursors, if the data has no length."""
    bad_samples: tuple[str, ...] = Field((), exclude_if=lambda value: not value)
    """The names of the distinct samples that `guard.bad_samples` has left out so far."""

    @property
    def at_epoch_start(self) -> bool:
        return self.offset == 0 and self.window is None

    @property
    def noise_scale(self) -> float | None:
        """The smoothed gradient noise scale in samples, once `adaptive` has one."""
        return self.adaptation.noise.scale if self.adaptation else None

    def moved_to(self, offset: int, window: OpenWindow | None = None) -> "Position":
        return self.model_copy(update={"offset": offset, "window": window})

    def next_epoch(self) -> "Position":
        stream = self.stream and self.stream.next_epoch()
        return self.model_copy(
            update={"epoch": self.epoch + 1, "offset": 0, "window": None, "stream": stream}
        )
