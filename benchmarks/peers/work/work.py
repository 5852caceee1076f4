"""The benchmark's models and data as recipes, for orchestrator to train."""

import time
from pathlib import Path

import torch
from models import loss_of, make_model, make_samples
from notes import note
from torch import nn
from torch.utils.data import Dataset

from orchestrator import Recipe


class Work(Recipe):
    def __init__(self, name: str = "mlp", own_dataset: bool = False) -> None:
        self.name, self.own_dataset = name, own_dataset

    def model(self) -> nn.Module:
        return make_model(self.name)

    def dataset(self, split: str) -> Dataset | None:
        return make_samples(self.name, self.own_dataset) if split == "train" else None

    def loss(self, model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        return loss_of(model, batch)

    def after_step(self, model: nn.Module) -> None:
        note(self.context.rank, self.context.step)


class Saving(Work):
    """Saves after each step, and then leaves the cores to the save, as a step on a GPU would."""

    def __init__(self, name: str, run: str) -> None:
        super().__init__(name)
        self.checkpoints = Path(run, "checkpoints")

    def loss(self, model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        rank, step = self.context.rank, self.context.step
        if step:
            note(rank, step, "free")
            while not any(self.checkpoints.glob(f"step-{step:08d}-*/manifest.json")):
                time.sleep(0.005)
            note(rank, step, "durable")
        return super().loss(model, batch)


class Waiting(Work):
    """Sleeps through most of each micro-batch, as a rank does while its GPU computes."""

    def loss(self, model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        time.sleep(0.05)
        return super().loss(model, batch)
