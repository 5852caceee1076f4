"""Recipes with samples or records that cannot be loaded."""

import os
from pathlib import Path

import streamed
import torch
import toys

from orchestrator import Stream


class Damaged(toys.Points):
    """The `bad` samples always fail. Each of the `flaky` fails as many times as it is listed."""

    def __init__(self, length, bad, flaky, augment, error):
        super().__init__(length, 0, augment)
        self.bad, self.flaky, self.error = bad, list(flaky), error

    def __getitem__(self, index):
        if Path("reads").exists():
            with Path("reads").open("a") as file:
                file.write(f"{index} {os.getpid()}\n")
        if index in self.flaky:
            self.flaky.remove(index)
            raise ValueError("a passing error")
        if index in self.bad:
            cause = ConnectionResetError() if self.error == "outage" else None
            raise ValueError(f"cannot decode {object()!r}") from cause
        return super().__getitem__(index)


class Plain(toys.Plain):
    augments = False

    def __init__(self, bad=(), flaky=(), error="lasting", only_on_rank=None):
        super().__init__()
        self.bad, self.flaky, self.error, self.only_on_rank = bad, flaky, error, only_on_rank

    def dataset(self, split):
        if split != "train":
            return super().dataset(split)
        bad = self.bad if self.only_on_rank in (None, self.context.rank) else ()
        return Damaged(self.samples, bad, self.flaky, self.augments, self.error)

    def sample_length(self, sample):
        return 1 + sample["index"] % 7


class Noisy(Plain):
    augments = True

    def model(self):
        return torch.nn.Sequential(torch.nn.Linear(6, 16), torch.nn.Dropout(0.2), torch.nn.Linear(16, 2))


class Spiking(Noisy):
    def loss(self, model, batch):
        return super().loss(model, batch).mean * (1000 if self.context.step == 8 else 1)


class TwoPasses(Noisy):
    def train_step(self, model, step):
        inputs = step.gather(lambda model, batch: batch["inputs"][:, :2])
        step.backward(lambda model, batch, rows: (model(batch["inputs"]) - rows).square().mean(), inputs)
        step.update()
        step.backward(self.loss)
        step.update()


class Together(Plain):
    def dataset(self, split):
        class ReadsTogether(torch.utils.data.Subset):
            def __getitems__(self, indices):
                return [self.dataset[index] for index in indices]

        dataset = super().dataset(split)
        return ReadsTogether(dataset, range(len(dataset)))


class Unbatched(Plain):
    def loss(self, model, batch):
        return (model(batch["inputs"]) - batch["targets"]).square().mean()


class Weighted(Unbatched):
    """It draws only the samples 0 to 3."""

    def sample_weights(self):
        return [1] * 4 + [0] * 96


class BadCollate(Plain):
    def collate(self, samples):
        raise ValueError("cannot collate")


class Records(streamed.Records):
    """Its function fails for the `bad` ids, and its filter drops the `filtered` ones."""

    def __init__(self, bad=(), filtered=()):
        super().__init__()
        self.bad, self.filtered = bad, filtered

    def dataset(self, split):
        def decode(record):
            if record["id"] in self.bad:
                raise ValueError(f"cannot decode {record['id']}")
            return record | {"x": torch.rand(1)}

        stream = Stream(self.files[split], columns=["id"])
        return stream.filter(lambda record: record["id"] not in self.filtered).map(decode)
