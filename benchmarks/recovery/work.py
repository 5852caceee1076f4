"""The work that all three systems do: a 1.3M-parameter MLP under AdamW, with a checkpoint every 50 steps."""

import os
import time
from collections.abc import Callable

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from orchestrator import Recipe

RANKS, BATCH, SAMPLES, SAVE_EVERY = 2, 512, 8192, 50


def make_model() -> nn.Module:
    return nn.Sequential(
        nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)
    )


def make_data() -> tuple[torch.Tensor, torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(SAMPLES, 256, generator=generator), torch.randint(10, (SAMPLES,), generator=generator)


def note_step(rank: int, step: int) -> None:
    """The benchmark sees every system through these lines alone."""
    with open(os.environ["STEPS_FILE"], "a") as file:  # noqa: PTH123
        file.write(f"{time.time()} {os.getpid()} {rank} {step}\n")


def train_with_ddp(saved: dict | None, save: Callable[[dict], None]) -> None:
    """The peers' loop. It runs until it is killed."""
    torch.set_num_threads(1)
    rank, model, (inputs, labels) = torch.distributed.get_rank(), make_model(), make_data()
    optimizer, step = torch.optim.AdamW(model.parameters()), 0
    if saved:
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        step = saved["step"]
    wrapped = DistributedDataParallel(model)
    while True:
        batch = torch.randint(SAMPLES, (BATCH // RANKS,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(wrapped(inputs[batch]), labels[batch]).backward()
        optimizer.step()
        step += 1
        note_step(rank, step)
        if step % SAVE_EVERY == 0:
            save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step})


class Work(Recipe):
    def model(self) -> nn.Module:
        self.inputs, self.labels = make_data()
        return make_model()

    def dataset(self, split: str) -> range | None:
        return range(SAMPLES) if split == "train" else None

    def loss(self, model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(model(self.inputs[batch]), self.labels[batch])

    def after_step(self, model: nn.Module) -> None:
        note_step(self.context.rank, self.context.step)
