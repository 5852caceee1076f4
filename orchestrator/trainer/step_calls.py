"""`backward` and `update`, the two calls that every step is made of."""

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from orchestrator.batching import GradientNorms, StepBatch
from orchestrator.batching.batcher import MicroBatch
from orchestrator.checkpoint.tensors import local
from orchestrator.comm.attempt import Attempt
from orchestrator.errors import RunError
from orchestrator.layouts.interface import GradientResult, Passes
from orchestrator.model.losses import NON_FINITE_HINT, find_non_finite_loss, name_samples, step_means
from orchestrator.model.runner import PassFunction
from orchestrator.model.seeding import seed_generators
from orchestrator.runs.fingerprints import Fingerprint
from orchestrator.runs.records import Row
from orchestrator.trainer.guard import UpdateGuard
from orchestrator.trainer.loss_scale import LossScaler
from orchestrator.trainer.state import TrainState
from orchestrator.trainer.step_ranks import Collective, Result, StepRanks


class StepCalls:
    """Makes the calls of one step, and keeps what they measured. `until_end` is closed after the step."""

    def __init__(
        self, state: TrainState, step_batch: StepBatch, ranks: StepRanks, until_end: contextlib.ExitStack
    ) -> None:
        self._state, self._runner, self._step_batch = state, state.runner, step_batch
        self._ranks, self._until_end = ranks, until_end
        self._updates_done = 0
        self._unchecked_calls: list[str] = []
        self._last_norm: torch.Tensor | None = None
        self._skips_updates = not step_batch.micro_batches
        self._non_finite_loss: str | None = None  # It describes such a loss in the last backward pass.
        self.number = state.progress.step + 1
        self.loss_scale = LossScaler(state.progress.loss_scale, is_enabled=state.job.precision == "fp16")
        self.guard = UpdateGuard(state.job.guard, state.progress.guard, self.number)
        self.fingerprint = Fingerprint()
        self.lr: float | None = None
        # The rest describes the step's first backward pass. Later ones only add metrics.
        self.position = step_batch.after
        self.grad_norm, self.weight = math.nan, 0.0
        self.metrics: Row = {}

    def backward(self, fn: Callable[..., Any]) -> object:
        """A gradient that overflows fp16 skips the update, as with torch's GradScaler."""
        result = self._sum_gradients(PassFunction(lambda model, batch, _: fn(model, batch), "loss"))
        self._runner.adapter.share(self._ranks.attempt.group.gather)
        if not (overflowed := self._has_overflowed(result.norm)):
            self._judge(result, "loss")
        self._keep(result, step_means(result.losses))
        self._skips_updates |= overflowed
        return None

    def update(self, *optimizers: Optimizer) -> None:
        state, job, attempt = self._state, self._state.job, self._ranks.attempt
        self._apply_schedule()
        seed_generators(job.seed, "update", self.number, *[self._updates_done] * bool(self._updates_done))
        if not self._skips_updates:
            if job.optimizer.clip_norm:
                _clip(*self._to_clip(optimizers), job.optimizer.clip_norm)
            state.optimizers.step(optimizers)
        self.fingerprint.add_update(self.lr, is_skipped=self._skips_updates)
        self._updates_done += 1
        attempt.fire_due_faults("update", self.number)

    def _to_clip(self, optimizers: Sequence[Optimizer]) -> tuple[Iterable[nn.Parameter], torch.Tensor]:
        """Returns the parameters whose gradients an update clips, and the norm of those gradients."""
        assert self._last_norm is not None
        return self._runner.parameters.values(), self._last_norm

    def _apply_schedule(self) -> None:
        if self.lr is None:
            at_lr = self._state.optimizers.at_lr(self._state.scheduled_lr(), self._step_batch.growth)
            self.lr = self._until_end.enter_context(at_lr)

    def _sum_gradients(self, function: PassFunction) -> GradientResult:
        if self._state.batcher.wants_norms:
            function = function._replace(wants_norms=True)

        def collective(passes: Passes, attempt: Attempt) -> GradientResult:
            self._runner.drop_gradients()
            return passes.sum_gradients(self._step_batch, self.number - 1, function, self.loss_scale.factor())

        result = self._together(collective)
        found = find_non_finite_loss(result.losses, self._step_batch.micro_batches)
        self._note_loss(found, result.non_finite_hint)
        return result

    def _note_loss(self, non_finite: tuple[float, MicroBatch] | None, hint: str = "") -> None:
        """Raises for a loss that is not finite, unless the job skips such steps."""
        self._non_finite_loss = None
        if non_finite:
            loss, samples = non_finite[0], name_samples(non_finite[1])
            if self._state.job.guard.non_finite == "fail":
                problem = f"The loss is {loss} at step {self.number}, on {samples}."
                raise RunError(f"{problem} {NON_FINITE_HINT} {hint}".rstrip())
            self._non_finite_loss = f"the loss is {loss} on {samples}"

    def _together(self, collective: Collective[Result]) -> Result:
        """Runs passes on all ranks, and leaves the model's buffers as they were before."""
        state, buffers = self._state, self._runner.buffers

        def with_buffers_rewound(passes: Passes, attempt: Attempt) -> Result:
            buffers.mark()
            try:
                return collective(passes, attempt)
            finally:
                was_changing, state.is_changing = state.is_changing, True
                buffers.rewind()
                state.is_changing = was_changing

        calls, self._unchecked_calls = self._unchecked_calls, []
        result = self._ranks.run(calls, with_buffers_rewound)
        self._ranks.attempt.timer.switch("update")
        return result

    def _has_overflowed(self, norm: torch.Tensor) -> bool:
        """Lowers the loss scale if the gradient is not finite.

        If that cannot help, it raises, unless the job skips such steps.
        """
        if math.isfinite(norm) or self._non_finite_loss:
            return False
        if self.loss_scale.back_off():
            return True
        if self._state.job.guard.non_finite == "skip":
            self.loss_scale.undo()
            return False
        samples = name_samples([index for indices in self._step_batch.micro_batches for index in indices])
        raise RunError(f"The gradient is not finite at step {self.number}, on {samples}. {NON_FINITE_HINT}")

    def _judge(self, result: GradientResult, name: str) -> None:
        """Lets the guard decide on a backward pass that has not overflowed."""
        if any(loss.weight for loss in result.losses):
            self.guard.check(name, float(result.norm), self._non_finite_loss)

    def _keep(self, result: GradientResult, metrics: Row) -> None:
        """Takes over a backward pass's changes to the buffers, and its measurements."""
        state, weights = self._state, [loss.weight for loss in result.losses]
        if self._last_norm is None:
            self.grad_norm, self.weight = float(result.norm), math.fsum(weights)
            if state.batcher.wants_norms and not self.guard.skip:
                norms = GradientNorms(weights, result.squared_norms, self.grad_norm**2)
                self.position = state.batcher.observe(self._step_batch, norms)
        self.metrics |= {name: value for name, value in metrics.items() if name not in self.metrics}
        losses = [(loss.values["loss"], loss.weight) for loss in result.losses]
        self.fingerprint.add_backward(losses, metrics["loss"], float(result.norm))
        self._last_norm, self._skips_updates = result.norm, not any(weights) or bool(self.guard.skip)
        state.is_changing = True
        self._apply_buffers(result.buffers)

    def _apply_buffers(self, changed: Mapping[str, torch.Tensor]) -> None:
        if not self.guard.skip:  # A bad batch would spoil BatchNorm's statistics too.
            self._runner.buffers.apply(changed)


def _clip(parameters: Iterable[nn.Parameter], norm: torch.Tensor, max_norm: float) -> None:
    """Clips as torch does, but scales only this rank's part of each gradient."""
    factor = torch.clamp(max_norm / (norm + 1e-6), max=1.0)
    for parameter in parameters:
        if parameter.grad is not None:
            local(parameter.grad).mul_(factor)
