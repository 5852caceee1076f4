"""Takes one training step, by the recipe's `train_step` or by the default one."""

import contextlib
import math
from collections.abc import Callable

from orchestrator.batching import StepBatch
from orchestrator.checkpoint.tensors import local
from orchestrator.comm.attempt import Attempt
from orchestrator.errors import RunError
from orchestrator.layouts.interface import Passes
from orchestrator.model.determinism import Determinism
from orchestrator.protocol.messages import Caveat
from orchestrator.runs.records import Row
from orchestrator.runs.rows import StepRow
from orchestrator.runs.skips import Skip, count_skips
from orchestrator.trainer.step_calls import StepCalls
from orchestrator.trainer.step_ranks import AttemptRanks, ranks_for_own_step
from orchestrator.trainer.train_step import TrainStep
from orchestrator.trainer.worker_state import WorkerState


class StepRunner:
    def __init__(self, worker: WorkerState, passes: Passes, attempt: Attempt, attempt_number: int) -> None:
        self._worker, self._state = worker, worker.train_state
        self.passes = passes
        self._attempt, self._attempt_number = attempt, attempt_number
        self._determinism = Determinism(
            self._state.job, lambda reason: attempt.client.send(Caveat(reason=reason))
        )
        # The default step calls this when its gradient is summed. It has changed only buffers by then.
        self.before_update: Callable[[], None] = lambda: None
        self._take = self._own_step if self._state.runner.has_train_step else self._default_step

    def step(self, step_batch: StepBatch) -> StepRow:
        state = self._state
        state.is_changing = True
        state.runner.adapter.begin_step(step_batch)
        state.is_changing = False
        with contextlib.ExitStack() as until_end:
            calls = (self._take if step_batch.micro_batches else self._empty_step)(step_batch, until_end)
            if calls.guard.skip:
                self._refuse_non_finite_weights(calls.number)
            if calls.guard.skip or not step_batch.micro_batches:
                state.runner.adapter.skip_step()
            # No rank waits for a peer from here on, so the last update and the count stay together.
            state.advance(
                step=calls.number,
                position=calls.position,
                loss_scale=calls.loss_scale.after_step(),
                guard=calls.guard.after_step(),
            )
            state.runner.after_step(calls.number)
        self._worker.snapshots.check_round_trip()
        state.is_changing = False
        state.runner.drop_gradients()
        for text in state.runner.adapter.take_warnings():
            self._attempt.warn(text)
        return self._row(step_batch, calls)

    def _default_step(self, step_batch: StepBatch, until_end: contextlib.ExitStack) -> StepCalls:
        """This step is a transaction: a rank that leaves it before the update has changed nothing."""
        step = StepCalls(self._state, step_batch, AttemptRanks(self.passes, self._attempt), until_end)
        step.backward(self._state.runner.recipe.loss)
        self.before_update()
        step.update()
        return step

    def _own_step(self, step_batch: StepBatch, until_end: contextlib.ExitStack) -> StepCalls:
        # The ranks load their batches and meet before any of them begins, so a bad sample spoils no state.
        self.passes.feeder.keep(step_batch, self._state.progress.step)
        self._attempt.timer.switch("communication")
        self._attempt.group.gather(None)
        ranks = ranks_for_own_step(self._worker, step_batch, self.passes, self._attempt, self._attempt_number)
        step = TrainStep(self._state, step_batch, ranks, until_end, self._determinism)
        with ranks.in_step():
            step.run(self._state.runner.hooks["train_step"])
        return step

    def _empty_step(self, step_batch: StepBatch, until_end: contextlib.ExitStack) -> StepCalls:
        """A step without samples runs no pass. It still counts, for the schedule and for `after_step`."""
        step = StepCalls(self._state, step_batch, AttemptRanks(self.passes, self._attempt), until_end)
        self.before_update()
        self._state.is_changing = True
        step.update()
        return step

    def _refuse_non_finite_weights(self, step: int) -> None:
        """Skipping cannot mend such weights, so the run fails now, and not only at its next save."""
        parameters = self._state.runner.parameters.items()
        names = [name for name, each in parameters if each.requires_grad and local(each).isnan().any()]
        if self._state.job.parallel.splits_model:
            names = [name for own in self._attempt.group.gather(names[:1]) for name in own]
        if names:
            raise RunError(
                f"At step {step}, {names[0]} holds NaN, so skipping the update does not help. Resume from an "
                "earlier checkpoint, with a lower LR."
            )

    def _skips(self, step_batch: StepBatch, calls: StepCalls) -> tuple[Skip, ...]:
        step = calls.number
        skips = [
            Skip(step=step, reason="bad_sample", sample=name, detail=error)
            for name, error in step_batch.left_out
        ]
        if not step_batch.micro_batches and step in self._state.job.skipped_steps:
            skips.append(Skip(step=step, reason="skip_steps", detail="the job's skip_steps names it"))
        return (*skips, calls.guard.skip) if calls.guard.skip else tuple(skips)

    def _row(self, step_batch: StepBatch, calls: StepCalls) -> StepRow:
        state = self._state
        values: Row = {
            "step": state.progress.step,
            "loss": None,
            "lr": calls.lr,
            "grad_norm": calls.grad_norm if math.isfinite(calls.grad_norm) else None,
            "epoch": step_batch.epoch,
            "samples": sum(map(len, step_batch.micro_batches)),
            "weight": calls.weight,
        }
        if state.job.precision == "fp16":
            values["loss_scale"] = calls.loss_scale.used
        if stream := step_batch.after.stream:
            values |= stream.metrics()
        if state.batcher.wants_norms:
            values["noise_scale"] = state.progress.position.noise_scale
        if skips := self._skips(step_batch, calls):
            values |= count_skips(skips)
        return StepRow(values | calls.metrics, fingerprint=str(calls.fingerprint), skips=skips)
