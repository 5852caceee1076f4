"""Small recipes that many tests share."""

import random
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

from orchestrator import Loss, Recipe


class Points:
    """Sample i is the same wherever it is asked for, apart from the augmentation."""

    def __init__(self, length, seed, augment=False):
        generator = torch.Generator().manual_seed(seed)
        self.inputs = torch.randn(length, 6, generator=generator)
        self.targets = self.inputs[:, :2].sin() + 0.1 * torch.randn(length, 2, generator=generator)
        self.augment = augment

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        inputs = self.inputs[index]
        if self.augment:
            inputs = inputs + 0.05 * (torch.randn(6) + np.random.rand() + random.random())
        return {"inputs": inputs, "targets": self.targets[index], "index": index}


class Plain(Recipe):
    """Nothing in it is random, so a plain loop can be its reference."""

    def __init__(self, samples=100, held_out=10):
        self.samples, self.held_out = samples, held_out

    def model(self):
        return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 2))

    def dataset(self, split):
        return Points(self.samples, 0) if split == "train" else Points(self.held_out, 1)

    def loss(self, model, batch):
        loss = nn.functional.mse_loss(model(batch["inputs"]), batch["targets"])
        # Each sample adds a bit of its own, so a step's metrics tell which it used.
        bits = {
            f"used{n}": sum(1 << i % 25 for i in batch["index"].tolist() if i // 25 == n) for n in range(4)
        }
        return Loss(loss, metrics={name: total / len(batch["index"]) for name, total in bits.items()})

    def predict(self, model, batch):
        return {"index": batch["index"], "outputs": model(batch["inputs"])}

    def after_step(self, model):
        """While the folder has a file called `hold`, the run crawls, so that a test can act on it."""
        if Path("hold").exists():
            time.sleep(min(0.1 + (self.context.step / 60) ** 2, 4))  # About three minutes for 120 steps.


class Noisy(Plain):
    """Dropout, BatchNorm, and augmentation from all three random generators."""

    def model(self):
        return nn.Sequential(
            nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 2)
        )

    def dataset(self, split):
        return Points(self.samples, 0, augment=True) if split == "train" else Points(self.held_out, 1)


def samples_used(row):
    """The indices in one step of `Plain` or `Noisy`."""
    sums = [round(row[f"used{n}"] * row["samples"]) for n in range(4)]
    used = [
        25 * n + bit for n, total in enumerate(sums) for bit in range(total.bit_length()) if total >> bit & 1
    ]
    assert len(used) == row["samples"], "a sample was used twice in one step"
    return used
