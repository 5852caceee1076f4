"""The exact step. It is a transaction: until the update begins, leaving it changes nothing."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import torch
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from orchestrator.batching import Draw, GradientNorms
from orchestrator.batching.shares import run_of
from orchestrator.checkpoint.manifest import LossScale
from orchestrator.errors import InputError, RunError
from orchestrator.rank.attempt import Attempt
from orchestrator.rank.buffers import Buffers
from orchestrator.rank.building import widen
from orchestrator.rank.loader import Loader, Portion
from orchestrator.rank.replica import Replica, trainable
from orchestrator.rank.scores import Means, Score, read_loss
from orchestrator.rank.seeding import seed_streams
from orchestrator.rank.transfer import list_contents, transfer
from orchestrator.runs.records import Row

_DOUBLE_SCALE_AFTER = 2000  # Steps without an overflow, as in torch's GradScaler.
_LEAST_SCALE = 2.0**-24  # A gradient that overflows at this scale is not finite at any.


@dataclass(frozen=True)
class _Outcome:
    """What all ranks know once the gradients are summed."""

    scores: list[Score]
    squares: list[float]
    buffers: Mapping[str, torch.Tensor]
    word: Any


class Stepper:
    def __init__(self, replica: Replica, loader: Loader, attempt: Attempt) -> None:
        self._replica = replica
        self._loader = loader
        self._attempt = attempt
        self._buffers = Buffers(replica.model)
        self._sum = replica.layout.gradient_sum([], attempt.group)
        self.word: Any = None  # Rank 0's, as of the last step.

    def step(self, draw: Draw, word: Callable[[], Any]) -> Row:
        """`word` is called on rank 0, and its answer rides along to every rank."""
        replica = self._replica
        self._follow_freezing()
        self._buffers.mark()
        replica.model.zero_grad()
        try:
            outcome = self._sum_gradients(draw, word)
        finally:
            self._buffers.rewind()
        self.word = outcome.word
        return self._update(draw, outcome)

    def _sum_gradients(self, draw: Draw, word: Callable[[], Any]) -> _Outcome:
        group, done = self._attempt.group, self._replica.progress.step
        scores: list[Score] = []
        squares, used, buffers = [], set(), {}
        for portion in self._portions(draw, done):
            if scores:
                self._buffers.rewind()
            scores.append(
                self._pass(portion, self._loader.load(portion, partial(self._forecast, draw, portion)))
            )
            if self._replica.batcher.wants_norms:
                squares.append((float(self._gradient_norm()) / self._scale) ** 2)
            used.update(self._sum.add(portion.number, scores[-1].weight))
            if portion.number == 0:
                buffers = self._buffers.changes()

        self._attempt.reach("reduce", done + 1)
        unused = [place for place in range(len(self._sum.parameters)) if place not in used]
        lead = (list_contents(buffers), word()) if group.rank == 0 else None
        reports = group.gather((scores, squares, unused, lead))
        scores = [Score(*score) for report in reports for score in report[0]]
        _refuse_non_finite_loss(scores, draw, done + 1)
        idle = set(unused).intersection(*(report[2] for report in reports))
        self._sum.finish(
            len(scores),
            (math.fsum(score.weight for score in scores) or 1.0) * self._scale,
            [place for place in range(len(self._sum.parameters)) if place not in idle],
        )
        contents, said = reports[0][3]
        squares = [square for report in reports for square in report[1]]
        return _Outcome(scores, squares, transfer(group, 0, contents, buffers), said)

    def _pass(self, portion: Portion, batch: Any) -> Score:
        replica = self._replica
        seed_streams(replica.job.seed, "pass", portion.step, portion.number)
        with replica.autocast():
            mean, score = read_loss(replica.recipe.loss(replica.runner, batch), len(portion.indices), "loss")
        self._attempt.reach("forward", portion.step + 1)
        if score.weight:  # A fully masked mean is NaN, and NaN times zero is NaN.
            if not getattr(mean, "requires_grad", False):
                raise InputError(
                    f"At step {portion.step + 1} the loss depends on no trainable parameter. Return it "
                    "without detach() or item(), or as Loss(mean, weight=0) to drop the micro-batch.",
                    setting="recipe",
                )
            (mean if self._scale == 1 else mean.float() * self._scale).backward()
        self._attempt.link.progress(warm=portion.number > 0 or self.word is not None)
        self._attempt.link.check()
        return score

    def _update(self, draw: Draw, outcome: _Outcome) -> Row:
        """Nothing in here waits for a peer, so no order can come between the update and the step count."""
        replica, job, before = self._replica, self._replica.job, self._replica.progress
        step, scale, norm = before.step + 1, self._scale, self._gradient_norm()
        overflowed = not math.isfinite(norm)
        if overflowed and (job.precision != "fp16" or scale <= _LEAST_SCALE):
            samples = _name_samples([index for indices in draw.micro_batches for index in indices])
            raise RunError(f"The gradient is not finite at step {step}, on {samples}. {_NO_HARM}")
        weights = [score.weight for score in outcome.scores]
        position = draw.after
        if replica.batcher.wants_norms:
            position = replica.batcher.observe(
                draw, GradientNorms(weights, outcome.squares, float(norm) ** 2)
            )

        self._buffers.apply(outcome.buffers)
        seed_streams(job.seed, "update", step)
        scheduled = replica.schedule.lr_at(before.step) if replica.schedule else None
        with replica.optimizers.at_lr(scheduled, draw.growth) as lr:
            if any(weights) and not overflowed:
                if job.optimizer.clip_norm:
                    clip_grads_with_norm_(self._sum.parameters, job.optimizer.clip_norm, norm)
                replica.optimizers.step()
            self._attempt.reach("update", step)
            loss_scale = (
                _rescaled(before.loss_scale, overflowed) if job.precision == "fp16" else before.loss_scale
            )
            replica.advance(step=step, position=position, loss_scale=loss_scale)
            replica.after_step()
        replica.model.zero_grad()

        means = Means(outcome.scores).result()
        row: Row = {
            "step": step,
            "loss": means["loss"],
            "lr": lr,
            "grad_norm": None if overflowed else float(norm),
        }
        row |= {
            "epoch": draw.epoch,
            "samples": sum(map(len, draw.micro_batches)),
            "weight": math.fsum(weights),
        }
        row |= {"loss_scale": scale} if job.precision == "fp16" else {}
        row |= {"noise_scale": position.noise_scale} if replica.batcher.wants_norms else {}
        return row | means

    @property
    def _scale(self) -> float:
        return self._replica.progress.loss_scale.scale if self._replica.job.precision == "fp16" else 1.0

    def _gradient_norm(self) -> torch.Tensor:
        return get_total_norm([p.grad.to_dense() for p in self._sum.parameters if p.grad is not None])

    def _follow_freezing(self) -> None:
        replica = self._replica
        parameters = trainable(replica.parameters)
        if list(map(id, parameters)) != list(map(id, self._sum.parameters)):
            widen(replica.model, replica.job)
            self._sum = replica.layout.gradient_sum(parameters, self._attempt.group)

    def _portions(self, draw: Draw, done: int) -> list[Portion]:
        group = self._attempt.group
        numbers = run_of(group.rank, group.size, len(draw.micro_batches))
        return [Portion("train", draw.epoch, done, number, draw.micro_batches[number]) for number in numbers]

    def _forecast(self, draw: Draw, first: Portion) -> Iterator[Portion]:
        yield from (portion for portion in self._portions(draw, first.step) if portion.number >= first.number)
        with contextlib.suppress(InputError):  # It is raised again when its step comes, if that does.
            for done in count(first.step + 1):
                draw = self._replica.batcher.draw(draw.after)
                if not (portions := self._portions(draw, done)):
                    return
                yield from portions


_NO_HARM = "No update was made from it, and no checkpoint is spoiled. Check those samples, or lower the LR."


def _refuse_non_finite_loss(scores: Sequence[Score], draw: Draw, step: int) -> None:
    for score, indices in zip(scores, draw.micro_batches, strict=True):
        if score.weight and not math.isfinite(loss := score.values["loss"]):
            raise RunError(f"The loss is {loss} at step {step}, on {_name_samples(indices)}. {_NO_HARM}")


def _name_samples(indices: Sequence[int]) -> str:
    more = f" and {len(indices) - 64} more" if len(indices) > 64 else ""
    return f"sample{'s' * (len(indices) > 1)} {', '.join(map(str, indices[:64]))}{more}"


def _rescaled(before: LossScale, overflowed: bool) -> LossScale:
    if overflowed:
        return LossScale(scale=before.scale / 2)
    if before.clean_steps + 1 == _DOUBLE_SCALE_AFTER:
        return LossScale(scale=before.scale * 2)
    return LossScale(scale=before.scale, clean_steps=before.clean_steps + 1)
