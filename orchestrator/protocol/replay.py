"""What the ranks of a replay are asked to do, and what they found."""

from typing import Literal

from orchestrator.checkpoint.manifest import SaveId
from orchestrator.runs.skips import Skip
from orchestrator.value import Value


class Handover(Value):
    """A temporary checkpoint that takes the state from one launch's settings and code to the next one's."""

    url: str
    save: SaveId
    evaluates_first: bool  # Whether the launch evaluated its last step.


class ReplayTask(Value):
    last_step: int
    checkpoint_url: str | None = None  # The place of the checkpoint to start from, if it is a handover.
    handover: Handover | None = None  # Without one, the ranks explain the last step.


class ReplayedStep(Value):
    step: int
    loss: float | None
    fingerprint: str | None
    micro_batches: int
    skips: tuple[Skip, ...]


class MicroBatch(Value):
    samples: tuple[int | str, ...]  # Indices into the dataset, or for a stream the files and records.
    loss: float | None  # It is None if the loss is that of the whole step, as in `backward_whole`.
    weight: float
    grad_norm: float | None  # It is None in the layouts where torch adds up the gradients.


class ParameterGradient(Value):
    parameter: str
    norm: float


class BackwardCall(Value):
    function: str
    micro_batches: tuple[MicroBatch, ...]
    largest_gradients: tuple[ParameterGradient, ...]


class NonFinite(Value):
    """Where a step first had a value that was not finite."""

    micro_batch: int | None
    source: Literal["input", "module", "loss", "gradient", "unknown"]
    module: str | None  # The first module whose output was not finite. The model itself has the name "".
    text: str


class ReplayReport(Value):
    steps: tuple[ReplayedStep, ...]
    error: str | None = None  # Why the step after the last of `steps` was refused as not finite.
    # The rest describes the last step of the task.
    calls: tuple[BackwardCall, ...] = ()
    non_finite: NonFinite | None = None
