"""A loss whose gradient is the sample itself, so that every step can be worked out by hand."""

import torch
from torch import nn

from orchestrator import Loss, Recipe


class Slope(Recipe):
    """The noise scale is 16 * `spread`² / |mean|², and |mean|² is 1."""

    def __init__(self, spread=2.0, samples=20_000, spike=None):
        self.inputs = 0.25 + spread * torch.randn(samples, 16, generator=torch.Generator().manual_seed(0))
        if spike is not None:
            self.inputs[spike] = 1000.0

    def model(self):
        model = nn.Linear(16, 1, bias=False)
        nn.init.zeros_(model.weight)
        return model

    def dataset(self, split):
        return self.inputs if split == "train" else None

    def loss(self, model, batch):
        return model(batch).float().mean()


class Scripted(Slope):
    """Evaluation after step n gives the nth of `scores`."""

    def __init__(self, scores):
        super().__init__(samples=100)
        self.scores = scores

    def dataset(self, split):
        return self.inputs[: 100 if split == "train" else 4]

    def evaluate(self, model, batch):
        score = self.scores[self.context.step - 1]
        return Loss(torch.tensor(float(score)), metrics={"top1": score})
