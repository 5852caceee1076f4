"""Recipes with a bad step, and with ranks that compute wrongly."""

import itertools
import os
import random
from pathlib import Path

import own_steps
import torch
import toys


def flipped(gradient, bit):
    copy = gradient.clone()
    copy.view(-1).view(torch.int32)[0] ^= 1 << bit
    return copy


class BadSteps:
    """In the steps named, the loss is huge or NaN, or only its gradient is NaN."""

    def __init__(self, spike=(), nan=(), nan_gradient=(), **rest):
        super().__init__(**rest)
        self.spike, self.nan, self.nan_gradient = spike, nan, nan_gradient

    def spoil(self, loss):
        step = self.context.step + 1
        if step in self.nan_gradient:
            loss.register_hook(lambda gradient: gradient * torch.nan)
        return loss * (1000 if step in self.spike else torch.nan if step in self.nan else 1)


class Noisy(BadSteps, toys.Noisy):
    def loss(self, model, batch):
        return self.spoil(super().loss(model, batch).mean)


class Plain(BadSteps, toys.Plain):
    def loss(self, model, batch):
        return self.spoil(super().loss(model, batch).mean)


class Gan(BadSteps, own_steps.Gan):
    def generator_loss(self, model, batch):
        return self.spoil(super().generator_loss(model, batch))


class Lbfgs(BadSteps, own_steps.Lbfgs):
    def error(self, model, batch):
        return self.spoil(super().error(model, batch))


class StepsItself(BadSteps, own_steps.Base):
    def error(self, model, batch):
        return self.spoil(super().error(model, batch))

    def train_step(self, model, step):
        step.backward(self.error)
        step.optimizers[0].step()


class Sam(BadSteps, own_steps.Sam):
    """It divides by the gradient's norm, and so makes NaN of a gradient of zero."""

    def error(self, model, batch):
        return self.spoil(super().error(model, batch))


class InfoNce(BadSteps, own_steps.InfoNce):
    def contrast(self, model, encoded):
        return self.spoil(super().contrast(model, encoded).mean)


class Ranked(BadSteps, own_steps.Ranked):
    def errors(self, model, batch):
        return super().errors(model, batch | {"inputs": self.spoil(batch["inputs"])})


class Faulty:
    """The first process to be `rank` in step 4 flips a bit of a gradient, in its `nth` pass of that step.

    If the fault `lasts`, it does so in every later pass too.
    """

    def __init__(self, rank=1, nth=1, lasts=False, **rest):
        super().__init__(**rest)
        self.faulty_rank, self.lasts = rank, lasts
        self.passes = itertools.count(1 - nth)

    def errs_now(self):
        is_due = (self.context.step, self.context.rank) == (3, self.faulty_rank) and next(self.passes) == 0
        if is_due and not Path("faulty").exists():
            Path("faulty").write_text(str(os.getpid()))
            return True
        return self.lasts and Path("faulty").exists() and Path("faulty").read_text() == str(os.getpid())


class FlipsLowestBit(Faulty, toys.Noisy):
    def setup(self, model):
        model[4].weight.register_hook(lambda each: flipped(each, 0) if self.errs_now() else each)


class Flips(Faulty, toys.Noisy):
    def loss(self, model, batch):
        loss = super().loss(model, batch)
        if self.errs_now():
            loss.mean.register_hook(lambda gradient: flipped(gradient, 20))
        return loss


class FlippingGan(Faulty, own_steps.Gan):
    def generator_loss(self, model, batch):
        loss = super().generator_loss(model, batch)
        if self.errs_now():
            loss.register_hook(lambda gradient: flipped(gradient, 20))
        return loss


class WrongBuffer(Faulty, toys.Noisy):
    def loss(self, model, batch):
        loss = super().loss(model, batch)
        model[1].running_mean.data[0] += self.errs_now()
        return loss


class WrongRows(Faulty, own_steps.InfoNce):
    def encode(self, model, batch):
        return super().encode(model, batch | {"inputs": batch["inputs"] + self.errs_now()})


class WrongWeights(toys.Noisy):
    def after_step(self, model):
        if (self.context.step, self.context.rank) == (7, 0) and not Path("faulty").exists():
            Path("faulty").touch()
            for parameter in model.parameters():
                parameter.data.copy_(flipped(parameter.data, 20))


class Unseeded(toys.Plain):
    def loss(self, model, batch):
        return super().loss(model, batch).mean * random.SystemRandom().uniform(1, 2)
