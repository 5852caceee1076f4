"""Reads handwritten digits: the UCI set by E. Alpaydin and C. Kaynak that comes with scikit-learn."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from orchestrator import InputError, Loss, Recipe

try:
    from sklearn.datasets import load_digits
except ModuleNotFoundError as error:
    raise InputError(f"{error}. This example needs the digits extra: pip install scikit-learn") from None


class Digits(Recipe):
    def __init__(self, width: int = 32) -> None:
        self.width = width

    def model(self) -> nn.Module:
        return nn.Sequential(
            nn.Conv2d(1, self.width, 3, padding=1),
            nn.BatchNorm2d(self.width),
            nn.ReLU(),
            nn.Conv2d(self.width, self.width, 3, padding=1),
            nn.BatchNorm2d(self.width),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Dropout(0.25),
            nn.Linear(16 * self.width, 10),
        )

    def dataset(self, split: str) -> TensorDataset:
        pixels, labels = map(torch.as_tensor, load_digits(return_X_y=True))
        held_out = torch.arange(len(labels)) % 5 == 0
        chosen = ~held_out if split == "train" else held_out
        return TensorDataset(pixels[chosen].float().view(-1, 1, 8, 8) / 16, labels[chosen])

    def loss(self, model: nn.Module, batch: list[torch.Tensor]) -> Loss:
        images, labels = batch
        if model.training:
            images = images + 0.1 * torch.randn_like(images)
        logits = model(images)
        top1 = (logits.argmax(dim=1) == labels).float().mean()
        return Loss(nn.functional.cross_entropy(logits, labels), metrics={"top1": top1})

    def predict(self, model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        return model(batch[0]).argmax(dim=1)
