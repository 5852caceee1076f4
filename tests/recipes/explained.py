"""Recipes for `replay` and `diff`."""

import json
import math
from pathlib import Path

import torch
from own_steps import InfoNce
from torch import nn
from toys import Noisy, Plain, Points


class Editable(Noisy):
    """`edits.json`, if there is one, maps the index of a training sample to its new first input."""

    def dataset(self, split):
        points = super().dataset(split)
        if split == "train" and (file := Path("edits.json")).exists():
            for index, value in json.loads(file.read_text()).items():
                points.inputs[int(index), 0] = value
        return points


class Writing(Editable):
    """It writes to its folder and logs in every step, and needs what it wrote before."""

    def after_step(self, model):
        file = self.context.output_dir / "steps.txt"
        assert self.context.step == 1 or file.exists()
        with file.open("a") as lines:
            lines.write(f"{self.context.step}\n")
        self.context.log("text", f"step {self.context.step}")


class Unreadable(Plain):
    class Samples(Points):
        def __getitem__(self, index):
            if index in (52, 53, 54, 55, 57):
                raise OSError("unreadable")
            return super().__getitem__(index)

    def dataset(self, split):
        return self.Samples(100, 0) if split == "train" else None


class Mask(nn.Module):
    def forward(self, scores):
        return scores.masked_fill(torch.arange(scores.shape[1]) == 0, -math.inf)


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


class Masked(nn.Module):
    """`mask` gives -inf in every pass. `root` gives NaN for a negative `shift`."""

    def __init__(self):
        super().__init__()
        self.first, self.mask, self.softmax = nn.Linear(6, 4), Mask(), nn.Softmax(1)
        self.root, self.last = Root(), nn.Linear(4, 2)

    def forward(self, inputs, shift):
        return self.last(self.root(self.softmax(self.mask(self.first(inputs))) + shift[:, None]))


class Flawed(Plain):
    """The samples in `at` have the flaw."""

    def __init__(self, flaw, at=(57,)):
        super().__init__()
        self.flaw, self.at = flaw, torch.tensor(at)

    def model(self):
        return Masked()

    def dataset(self, split):
        points = super().dataset(split)
        if self.flaw == "input" and split == "train":
            points.inputs[self.at, 0] = math.nan
        return points

    def loss(self, model, batch):
        is_flawed = torch.isin(batch["index"], self.at)
        shift = 1.0 - 5 * (is_flawed & (self.flaw == "module"))
        loss = nn.functional.mse_loss(model(batch["inputs"], shift), batch["targets"])
        if is_flawed.any() and self.flaw == "loss":
            return loss / 0
        if is_flawed.any() and self.flaw == "gradient":
            return loss + (model.last.bias * 0).sqrt().sum()
        return loss


class FlawedAndUnreadable(Flawed):
    dataset = Unreadable.dataset
    Samples = Unreadable.Samples


class FlawedWhole(InfoNce):
    def encode(self, model, batch):
        batch["targets"][batch["index"] == 57] = math.nan
        return super().encode(model, batch)


class Stopping(Plain):
    def loss(self, model, batch):
        if Path("debug").exists() and 57 in batch["index"]:
            breakpoint()
        return super().loss(model, batch)
