"""What training, evaluation and checkpoints need of a layout."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch

from orchestrator.batching import Draw
from orchestrator.checkpoint.reading import CheckpointReader
from orchestrator.placement import Region
from orchestrator.planning import RankPlan
from orchestrator.rank.attempt import Attempt
from orchestrator.rank.building import Ingredients
from orchestrator.rank.feed import Turn
from orchestrator.rank.group import Group
from orchestrator.rank.loader import Loader
from orchestrator.rank.scores import Score

if TYPE_CHECKING:
    from orchestrator.rank.replica import Replica

Pass = Callable[[Any], Any]  # Given a batch, runs one of the recipe's methods on it.


class Work(NamedTuple):
    run: Pass
    batch: Any
    marker: AbstractContextManager[None]  # Goes around the pass, and not around a trial of it.


class Share(NamedTuple):
    """What a rank has of one tensor in a snapshot."""

    region: Region
    writes: bool  # Of the ranks that have this region, one does.


@dataclass(frozen=True)
class Outcome:
    """What all ranks know once the gradients are summed."""

    scores: list[Score]
    norm: torch.Tensor
    word: Any
    buffers: Mapping[str, torch.Tensor]  # What micro-batch 0 changed.
    squares: list[float] = field(default_factory=list)  # Each micro-batch's squared norm, if that is wanted.


class Passes(Protocol):
    """How the ranks of one attempt run the model together."""

    @property
    def round_size(self) -> int:
        """How many micro-batches keep all ranks busy."""

    def turns(self, count: int, *, in_unison: bool = False) -> list[Turn]:
        """This rank's, of `count` micro-batches. `in_unison` is for passes whose length varies."""

    def sum_gradients(self, draw: Draw, word: Callable[[], Any]) -> Outcome:
        """Leaves the step's mean gradient in the parameters, and changes nothing else but the buffers.

        `word` is called on rank 0, and its answer rides along to every rank.
        """

    def forward(self, work: Iterable[Work]) -> Sequence[Any]:
        """Each pass's result on its batch. Of the ranks that share a pass, all but one get none."""

    def abandon(self) -> None:
        """Frees any peer that waits for this rank in the middle of a pass."""


class Layout(Protocol):
    def place(self, ingredients: Ingredients, plan: RankPlan) -> None:
        """Leaves the model on its device, with this rank's part of the first weights in it."""

    def wrap(self, ingredients: Ingredients) -> Any:
        """After `setup`: the model as the recipe's `loss` gets it."""

    def passes(self, replica: Replica, loader: Loader, attempt: Attempt) -> Passes: ...

    @property
    def describes_state(self) -> bool:
        """Whether a manifest needs this rank's tree of state, besides rank 0's."""

    def shares(self, tensors: Mapping[str, torch.Tensor], group: Group) -> dict[str, Share]:
        """For each tensor of a snapshot that this rank vouches for."""

    def read(
        self, checkpoint: CheckpointReader, key: str, own: Mapping[str, torch.Tensor]
    ) -> torch.Tensor | None:
        """This rank's part of a saved tensor, if it has one. `own` are the tensors of its snapshot."""
