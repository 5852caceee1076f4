"""How a model is spread over the ranks. All that depends on it goes through `Layout`."""

import heapq
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import nn

from orchestrator.checkpoint.first_weights import load_first_weights
from orchestrator.checkpoint.reading import CheckpointReader
from orchestrator.checkpoint.tensors import from_bytes
from orchestrator.planning import RankPlan
from orchestrator.rank.building import Ingredients, named_tensors
from orchestrator.rank.group import Group
from orchestrator.rank.reduce import GradientSum
from orchestrator.spec import DynamicBatching, NoBatching


class Layout(Protocol):
    def place(self, ingredients: Ingredients, plan: RankPlan) -> None:
        """Leaves the model on its device, with this rank's part of the first weights in it."""

    def wrap(self, ingredients: Ingredients) -> Any:
        """The model as the recipe's `loss` gets it."""

    def gradient_sum(self, parameters: Sequence[nn.Parameter], group: Group) -> GradientSum: ...

    def writers(self, tensors: Mapping[str, torch.Tensor], world_size: int) -> dict[str, int]:
        """The rank that saves each tensor of a snapshot. Every rank must get the same answer."""

    def read(self, checkpoint: CheckpointReader, key: str) -> torch.Tensor:
        """This rank's part of a saved tensor."""


class Replicated:
    """Every rank holds everything, and gradients are summed in one order whatever the number of ranks."""

    def place(self, ingredients: Ingredients, plan: RankPlan) -> None:
        load_first_weights(
            {names[0]: tensor for names, tensor in named_tensors(ingredients.model).items()}, plan
        )
        ingredients.model.to(ingredients.device)

    def wrap(self, ingredients: Ingredients) -> Any:
        if not ingredients.job.compile:
            return ingredients.model
        # A pooled worker's earlier runs would count towards the limit past which a model runs uncompiled.
        torch.compiler.reset()
        # Left to choose, the compiler would specialise on whichever shapes this rank happened to see first.
        return torch.compile(ingredients.model, dynamic=shapes_vary(ingredients))

    def gradient_sum(self, parameters: Sequence[nn.Parameter], group: Group) -> GradientSum:
        return GradientSum(parameters, group)

    def writers(self, tensors: Mapping[str, torch.Tensor], world_size: int) -> dict[str, int]:
        # The recipe's own state could differ between ranks, and it is rank 0's that the manifest describes.
        writers = {key: 0 for key in tensors if not key.startswith(("model/", "optimizers/"))}
        loads = [(0, rank) for rank in range(world_size)]
        for key in sorted(tensors.keys() - writers, key=lambda key: (-tensors[key].nbytes, key)):
            load, writers[key] = loads[0]
            heapq.heapreplace(loads, (load + tensors[key].nbytes, writers[key]))
        return writers

    def read(self, checkpoint: CheckpointReader, key: str) -> torch.Tensor:
        return from_bytes(checkpoint.read(key), checkpoint.manifest.tensors[key])


def shapes_vary(ingredients: Ingredients) -> bool:
    return (
        isinstance(ingredients.job.batching, DynamicBatching | NoBatching) or "collate" in ingredients.hooks
    )
