"""What users subclass: plain PyTorch, with no distributed code in it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from torch import nn


@dataclass(frozen=True)
class Loss:
    """A micro-batch's mean loss, and how much it counts.

    `weight` is what the mean was taken over, such as the unmasked tokens; it defaults to the number of
    samples. A step's loss and gradient are then those of the whole batch, however it was cut. A weight
    of zero drops the micro-batch, even if its mean is NaN. `metrics` are means under the same weight.
    """

    mean: torch.Tensor
    weight: float | torch.Tensor | None = None
    metrics: Mapping[str, float | torch.Tensor] = field(default_factory=dict)


@dataclass
class Context:
    """Where and when the recipe is running. `rank` and `world_size` change when the run heals or resizes."""

    rank: int
    world_size: int
    device: torch.device
    step: int  # The steps done so far.


class Recipe(ABC):
    """A model, its data and its loss. The job's `params` are the constructor's keyword arguments."""

    context: Context

    @abstractmethod
    def model(self) -> nn.Module:
        """Builds the model on the CPU. The random generators are seeded from the job's seed."""

    @abstractmethod
    def dataset(self, split: str) -> Any:
        """For "train" or "eval": anything with `len()` and indexing, or None if there is no such split."""

    @abstractmethod
    def loss(self, model: Any, batch: Any) -> torch.Tensor | Loss:
        """The mean loss of one micro-batch, which is already on the device."""

    def setup(self, model: Any) -> None:  # noqa: B027
        """Runs once the first weights are in and on the device, before saved state is restored."""

    def optimizer(self, model: Any) -> torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None:
        """One optimizer or several. None, the default, builds the one in the job file.

        The schedule drives the first one's default LR, and every group keeps its ratio to that.
        """
        return None

    def collate(self, samples: list[Any]) -> Any:
        """Makes a micro-batch from its samples."""
        from torch.utils.data import default_collate

        return default_collate(samples)

    def sample_length(self, sample: Any) -> int:
        """The sample's length in tokens, for `dynamic` batching. By default, that of its first field."""
        if isinstance(sample, Mapping):
            return len(sample["input_ids"] if "input_ids" in sample else next(iter(sample.values())))
        return len(sample[0] if isinstance(sample, tuple) else sample)

    def evaluate(self, model: Any, batch: Any) -> torch.Tensor | Loss:
        """Like `loss`, in eval mode and without gradients. Reported as `eval/loss` and `eval/<metric>`."""
        return self.loss(model, batch)

    def predict(self, model: Any, batch: Any) -> Any:
        """One output for each sample: a sequence, a tensor, or a mapping of those. Each must fit in JSON."""
        raise NotImplementedError

    def after_step(self, model: Any) -> None:  # noqa: B027
        """Runs on every rank after each step, which `context.step` already counts."""

    def extra_state(self) -> Mapping[str, Any]:
        """Names the objects, each with `state_dict` and `load_state_dict`, that are saved with the model."""
        return {}

    def export(self, model: Any, directory: Path) -> None:
        """Writes the whole, unwrapped model, in place of the default `model.safetensors`."""
        raise NotImplementedError
