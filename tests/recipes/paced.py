"""Recipes that spend their time in a known place, or say something before they die."""

import ctypes
import os
import time

from quirks import once
from toys import Plain, Points

from orchestrator import Loss


class SlowPoints(Points):
    def __getitem__(self, index):
        time.sleep(0.002)
        return super().__getitem__(index)


class Starved(Plain):
    def dataset(self, split):
        return SlowPoints(100, 0) if split == "train" else None


class Straggling(Plain):
    def loss(self, model, batch):
        time.sleep(0.04 * (self.context.rank == 1))
        return super().loss(model, batch)


class SlowState:
    def state_dict(self):
        time.sleep(0.3)
        return {}

    def load_state_dict(self, state):
        pass


class Sleepy(Plain):
    """At least 0.05 s for a step, 0.2 s for an evaluation and 0.3 s for a save. A sample is 3 tokens."""

    def loss(self, model, batch):
        return Loss(super().loss(model, batch).mean, weight=3 * len(batch["index"]))

    def after_step(self, model):
        time.sleep(0.05)

    def evaluate(self, model, batch):
        time.sleep(0.2 * (0 in batch["index"]))
        return self.loss(model, batch)

    def extra_state(self):
        return {"slow": SlowState()}


class Crashing(Plain):
    def after_step(self, model):
        print(f"rank {self.context.rank} did step {self.context.step}")
        if (self.context.rank, self.context.step) == (1, 5) and once("crashed"):
            os.write(2, b"straight to the descriptor\n")
            ctypes.CDLL(None).printf(b"from C, with no newline")
            ctypes.string_at(0)


class Named(Plain):
    def loss(self, model, batch):
        names = ("=1+1", 'a, "b"', "[red]\x1b]0;title\x07")
        return Loss(super().loss(model, batch).mean, metrics=dict.fromkeys(names, 1 / 3))
