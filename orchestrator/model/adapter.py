"""What the trainer tells a recipe that runs another framework's code, beyond what `Recipe` is told.

This interface is private. `orchestrator.lightning` implements it.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from orchestrator.batching import MicroBatchSpec, StepBatch
from orchestrator.recipe import Recipe
from orchestrator.spec import Job


class Adapter:
    """An ordinary recipe has an instance of this class itself, which does nothing."""

    micro_batch: MicroBatchSpec
    """The trainer sets this before each call of one of the recipe's functions on a micro-batch."""

    internal_hooks: tuple[str, ...] = ()
    """Hooks that the adapter defines for its own use. The trainer calls them, but no plan lists them."""

    @property
    def has_begun_step(self) -> bool:
        """Whether `begin_step` has changed the state for a step that is not done. That state is newer."""
        return False

    def set_length(self, steps_per_epoch: Callable[[], int], horizon: int) -> None:
        """Runs before the recipe's `setup`. `horizon` is the run's length in steps at its first launch."""

    def begin_step(self, step_batch: StepBatch) -> None:
        """Runs on every rank before each try at a step. It may change state, after seeding the generators."""

    def share(self, gather: Callable[[Any], Sequence[Any]]) -> None:
        """Runs on every rank between the default step's passes and its update. It changes no state.

        `gather` takes a JSON value, and returns every rank's.
        """

    def skip_step(self) -> None:
        """Runs on every rank before the recipe's `after_step`, if the step has skipped an update."""

    def begin_split(self, split: str, *, predicts: bool) -> None:
        """Runs on every rank inside the recipe's `evaluating`, in eval mode, before a split's passes."""

    def abandon_evaluation(self) -> None:
        """Runs before the recipe's `evaluating` is left, if the evaluation was cut short."""

    def take_warnings(self) -> list[str]:
        """Returns what the user has not been told yet. Every rank has the same warnings."""
        return []


class AdaptedRecipe(Recipe):
    @abstractmethod
    def _make_adapter(self, job: Job) -> Adapter:
        """Runs just before `model`."""
