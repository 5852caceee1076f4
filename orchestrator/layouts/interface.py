"""The layout contract: all that training, evaluation and checkpoints may ask of a layout.

A layout builds a rank's part of the model, runs passes, reduces gradients, says which pieces of the state the
rank holds, and finds the state to go on from after a failure. It knows nothing of stops, saves or resizes.
What the controller needs to know of a layout is in `planning.layouts`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch

from orchestrator.batching import Batcher, StepBatch
from orchestrator.checkpoint.manifest import Manifest
from orchestrator.checkpoint.tensorfile import Bytes
from orchestrator.comm.attempt import Attempt
from orchestrator.comm.group import Group
from orchestrator.data.feeder import BatchFeeder, MicroBatchSlot
from orchestrator.data.loader import Loader
from orchestrator.model.builder import BuiltRecipe
from orchestrator.model.losses import LossValues
from orchestrator.model.runner import ModelRunner, PassFunction
from orchestrator.placement import Region
from orchestrator.planning import RankPlan
from orchestrator.protocol.client import ControlClient, OrderSignals

Pass = Callable[[Any], Any]  # It takes a batch, and runs one of the recipe's methods on it.


class ForwardTask(NamedTuple):
    run: Pass
    batch: Any
    marker: AbstractContextManager[None]  # It times the pass itself, and not a trial run that finds shapes.


class OwnedRegion(NamedTuple):
    """The part of one tensor of the state that a rank holds."""

    region: Region
    writes: bool  # Exactly one of the ranks that hold a region writes it to a checkpoint.


@dataclass(frozen=True)
class GradientResult:
    """What every rank knows once a step's gradients are summed."""

    losses: list[LossValues]  # One for each micro-batch, in order.
    norm: torch.Tensor
    buffers: Mapping[str, torch.Tensor]  # The buffers that micro-batch 0 changed, with their new values.
    # These two have one value for each micro-batch, if the function asks for them.
    squared_norms: list[float] = field(default_factory=list)
    checksums: list[int] = field(default_factory=list)  # Each covers the gradients and the changed buffers.
    non_finite_hint: str = ""  # How the layout itself could have made a loss that is not finite.


class StateVersion(NamedTuple):
    """How far a rank's state has come. A newer state compares as greater."""

    is_current: bool  # It is False while the rank has only the first weights.
    step: int
    evaluated_step: int
    has_begun_step: bool = False  # See `Adapter.has_begun_step`.


class PeerState(NamedTuple):
    """The newest state in the memory of any rank."""

    version: StateVersion
    source: int | None  # The rank that must send it. It is None if no rank needs a copy.
    is_needed_here: bool


class StateReader(Protocol):
    """Reads a checkpoint, or the copies that the ranks keep in memory."""

    @property
    def manifest(self) -> Manifest: ...

    def read(self, key: str, region: Region | None = None) -> Bytes: ...


class Passes(Protocol):
    """Runs the model on the ranks of one attempt."""

    @property
    def feeder(self) -> BatchFeeder:
        """Loads the micro-batches of `slots` for a training step."""

    @property
    def round_size(self) -> int:
        """The number of micro-batches that keeps all ranks busy."""

    def slots(self, count: int, *, in_unison: bool = False) -> list[MicroBatchSlot]:
        """Returns this rank's share of `count` micro-batches.

        `in_unison` is for passes whose number of model calls depends on the batch, as in generating text.
        """

    def sum_gradients(
        self, step_batch: StepBatch, steps_done: int, function: PassFunction, loss_scale: float
    ) -> GradientResult:
        """Leaves the mean gradient of `function` in the parameters. It may change nothing else but buffers.

        It must call the group's `gather` after its passes. The trainer's own message travels with that call.
        """

    def forward(self, tasks: Iterable[ForwardTask]) -> Sequence[Any]:
        """Returns each task's result. If several ranks share a pass, only one of them gets the result."""

    def differentiate(self, run: Callable[[], torch.Tensor | None]) -> None:
        """Leaves the gradient of a loss, if `run` returns one, that every rank computes alike and whole."""

    def abandon(self) -> None:
        """Frees any peer that is waiting for this rank in the middle of a pass."""


class Layout(Protocol):
    """One rank's side of a layout. Unless a rank keeps its model, it is made anew for each attempt."""

    def __init__(self, plan: RankPlan, device: torch.device) -> None: ...

    def joined(
        self, client: ControlClient, signals: OrderSignals, group: Group
    ) -> AbstractContextManager[None]:
        """Connects to the other ranks of an attempt, in any way that the layout needs beside `group`."""

    def place(self, built: BuiltRecipe, *, with_first_weights: bool) -> None:
        """Leaves this rank's part of the model on its device.

        The first weights may be left out if `with_first_weights` is False, since a checkpoint replaces them.
        """

    def wrap(self, built: BuiltRecipe) -> Any:
        """Is called after the recipe's `setup`, and returns the model as the recipe's methods receive it."""

    def passes(self, runner: ModelRunner, loader: Loader, batcher: Batcher, attempt: Attempt) -> Passes: ...

    def find_peer_state(self, group: Group, own: StateVersion) -> PeerState:
        """Finds the newest state in memory at the start of an attempt. Every rank calls it."""

    @property
    def describes_state(self) -> bool:
        """Whether a manifest needs this rank's tree of state in addition to that of rank 0."""

    def owned_regions(self, tensors: Mapping[str, torch.Tensor], group: Group) -> dict[str, OwnedRegion]:
        """Gives the region of each tensor that this rank writes in a save, or compares with other ranks."""

    def read(self, checkpoint: StateReader, key: str, own: Mapping[str, torch.Tensor]) -> torch.Tensor | None:
        """Reads this rank's part of a saved tensor, if it has one. `own` are the rank's present tensors."""
