"""Every rank holds everything, and gradients are summed in one order whatever the number of ranks."""

import heapq
from collections.abc import Mapping
from typing import Any

import torch

from orchestrator.checkpoint.reading import CheckpointReader
from orchestrator.checkpoint.tensors import from_bytes
from orchestrator.placement import Region
from orchestrator.planning import RankPlan
from orchestrator.rank.attempt import Attempt
from orchestrator.rank.building import Ingredients, widen
from orchestrator.rank.filling import fill, unread_values
from orchestrator.rank.group import Group
from orchestrator.rank.layouts.exact import ExactPasses
from orchestrator.rank.layouts.interface import Share
from orchestrator.rank.loader import Loader
from orchestrator.rank.replica import Replica
from orchestrator.spec import DynamicBatching, NoBatching


class Replicated:
    describes_state = False

    def place(self, ingredients: Ingredients, plan: RankPlan) -> None:
        fill(ingredients, plan, unread_values(ingredients, plan, built_too=False))

    def wrap(self, ingredients: Ingredients) -> Any:
        widen(ingredients.model, ingredients.job)
        if not ingredients.job.compile:
            return ingredients.model
        # A pooled worker's earlier runs would count towards the limit past which a model runs uncompiled.
        torch.compiler.reset()
        # Left to choose, the compiler would specialise on whichever shapes this rank happened to see first.
        return torch.compile(ingredients.model, dynamic=shapes_vary(ingredients))

    def passes(self, replica: Replica, loader: Loader, attempt: Attempt) -> ExactPasses:
        return ExactPasses(replica, loader, attempt)

    def shares(self, tensors: Mapping[str, torch.Tensor], group: Group) -> dict[str, Share]:
        # The recipe's own state could differ between ranks, and it is rank 0's that the manifest describes.
        writers = {key: 0 for key in tensors if not key.startswith(("model/", "optimizers/"))}
        loads = [(0, rank) for rank in range(group.size)]
        for key in sorted(tensors.keys() - writers, key=lambda key: (-tensors[key].nbytes, key)):
            load, writers[key] = loads[0]
            heapq.heapreplace(loads, (load + tensors[key].nbytes, writers[key]))
        return {
            key: Share(Region.whole(each.shape), writers[key] == group.rank) for key, each in tensors.items()
        }

    def read(self, checkpoint: CheckpointReader, key: str, own: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return from_bytes(checkpoint.read(key), checkpoint.manifest.tensors[key])


def shapes_vary(ingredients: Ingredients) -> bool:
    return (
        isinstance(ingredients.job.batching, DynamicBatching | NoBatching) or "collate" in ingredients.hooks
    )
