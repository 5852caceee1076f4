"""The passes of the replicated layout. A rank that leaves them before the update has changed nothing."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from math import fsum
from typing import Any, NamedTuple

import torch

from orchestrator.batching import Batcher, MicroBatchSpec, StepBatch
from orchestrator.batching.shares import micro_batches_of
from orchestrator.comm.attempt import Attempt
from orchestrator.comm.checksum import Checksum
from orchestrator.comm.norm import gradient_norm
from orchestrator.comm.overlap import BackwardHistory, Overlap
from orchestrator.comm.reducer import GradientReducer, total_norm
from orchestrator.comm.transfer import Contents, describe_contents, transfer
from orchestrator.data.feeder import BatchFeeder, MicroBatchSlot
from orchestrator.data.loader import Loader
from orchestrator.layouts.interface import ForwardTask, GradientResult
from orchestrator.model.builder import upcast_to_fp32
from orchestrator.model.determinism import Determinism
from orchestrator.model.losses import LossValues, refuse_detached
from orchestrator.model.runner import ModelRunner, PassFunction
from orchestrator.protocol.messages import Caveat


class _Report(NamedTuple):
    """What a rank tells the others after its passes."""

    losses: list[LossValues]
    squared_norms: list[float]
    checksums: list[int]
    unused: list[int]  # The indices of the parameters that got no gradient.
    buffers: Contents  # The buffers that micro-batch 0 changed. That is always rank 0's.
    is_spoiled: bool  # Whether it sent a gradient that was not yet final.


class ReplicatedPasses:
    def __init__(self, runner: ModelRunner, loader: Loader, batcher: Batcher, attempt: Attempt) -> None:
        self._runner = runner
        self._loader = loader
        self._attempt = attempt
        self.feeder = BatchFeeder(loader, batcher, self.slots, attempt.timer)
        self._reducer = GradientReducer([], attempt.group)
        self._histories: dict[tuple[str, int], BackwardHistory] = defaultdict(BackwardHistory)
        self._is_warm = False
        self._determinism = Determinism(runner.job, lambda reason: attempt.client.send(Caveat(reason=reason)))
        self.round_size = attempt.group.size

    def slots(self, count: int, *, in_unison: bool = False) -> list[MicroBatchSlot]:
        group = self._attempt.group
        return [MicroBatchSlot(number) for number in micro_batches_of(group.rank, group.working_size, count)]

    def forward(self, tasks: Iterable[ForwardTask]) -> list[Any]:
        results = []
        for run, batch, marker in tasks:
            with marker:
                results.append(run(batch))
        return results

    def abandon(self) -> None:
        """Does nothing, since no pass of this layout waits for a peer."""

    def differentiate(self, run: Callable[[], torch.Tensor | None]) -> None:
        if (loss := run()) is not None:
            loss.backward()

    def sum_gradients(
        self, step_batch: StepBatch, steps_done: int, function: PassFunction, loss_scale: float
    ) -> GradientResult:
        runner, group, step = self._runner, self._attempt.group, steps_done + 1
        self._track_trainable_parameters()
        run_passes = partial(self._run_passes, step_batch, steps_done, function, loss_scale)
        reports, buffers = run_passes(sends_early=True)
        if any(report.is_spoiled for report in reports):
            self._histories[function.name, function.call].has_been_wrong = True
            self._reducer = GradientReducer(self._reducer.parameters, group)
            runner.buffers.rewind()
            reports, buffers = run_passes(sends_early=False)
        losses = [LossValues(*loss) for report in reports for loss in report.losses]
        unused = set.intersection(*(set(report.unused) for report in reports))
        self._attempt.fire_due_faults("exchange", step)
        self._reducer.finish(
            len(losses),
            (fsum(loss.weight for loss in losses) or 1.0) * loss_scale,
            [index for index in range(len(self._reducer.parameters)) if index not in unused],
        )
        if runner.has_train_step:  # It may keep a gradient while it computes the next.
            self._reducer.release()
        squares = [square for report in reports for square in report.squared_norms]
        checksums = [checksum for report in reports for checksum in report.checksums]
        self._is_warm = True
        norm = gradient_norm((p.grad for p in self._reducer.parameters), runner.arithmetic, group.gather)
        changed = transfer(group, 0, reports[0].buffers, buffers)
        return GradientResult(losses, norm, changed, squares, checksums)

    def _run_passes(
        self,
        step_batch: StepBatch,
        steps_done: int,
        function: PassFunction,
        loss_scale: float,
        *,
        sends_early: bool,
    ) -> tuple[list[_Report], dict[str, torch.Tensor]]:
        """Runs this rank's passes. Returns all ranks' reports, and on rank 0 the changed buffers."""
        runner, group, reducer = self._runner, self._attempt.group, self._reducer
        count, overlap = len(step_batch.micro_batches), None
        last = micro_batches_of(group.rank, group.working_size, count).stop - 1
        losses: list[LossValues] = []
        squares, checksums, used, buffers = [], [], set(), {}
        for slot, spec, batch in self.feeder.batches(step_batch, steps_done):
            if losses:
                runner.buffers.rewind()
            if reducer.early_buckets and slot.number == last:
                history = self._histories[function.name, function.call]
                overlap = Overlap(reducer, history, slot.number, count, sends=sends_early)
            with self._attempt.timer.micro_batch("train", spec.number):
                first = partial(self._pass, function, spec, batch, loss_scale, overlap)
                again = partial(self._pass_again, function, spec, loss_scale)
                losses.append(self._determinism.run(first, again))
            if function.wants_norms:
                squares.append((float(self._gradient_norm()) / loss_scale) ** 2)
            if function.wants_checksums:
                gradients = {name: each.grad for name, each in runner.parameters.items()}
                checksums.append(Checksum().add(gradients).add(runner.buffers.changes()))
            used.update(reducer.add(slot.number, losses[-1].weight))
            if slot.number == 0:
                buffers = runner.buffers.changes()
                if buffers and count > 1:
                    runner.buffers.warn_of_lost_updates(buffers, self._attempt.warn)
        reducer.start_exchange(count)
        own = _Report(
            [loss.fetched() for loss in losses],
            squares,
            list(map(int, checksums)),
            [index for index in range(len(reducer.parameters)) if index not in used],
            describe_contents(buffers),
            overlap is not None and overlap.is_spoiled,
        )
        self._attempt.timer.switch("communication")
        self._attempt.fire_due_faults("reduce", steps_done + 1)
        return [_Report(*report) for report in group.gather(own)], buffers

    def _pass(
        self,
        function: PassFunction,
        spec: MicroBatchSpec,
        batch: Any,
        loss_scale: float,
        overlap: Overlap | None = None,
    ) -> LossValues:
        mean, loss = self._runner.loss(function, spec, batch)
        self._attempt.fire_due_faults("forward", spec.step + 1)
        if loss.weight:  # A fully masked mean is NaN, and NaN times zero is NaN.
            refuse_detached(mean, spec.step + 1, ", or as Loss(mean, weight=0) to drop the micro-batch")
            with overlap.during_backward(loss.weight) if overlap else contextlib.nullcontext():
                (mean if loss_scale == 1 else mean.float() * loss_scale).backward()
        self._attempt.client.progress(warm=spec.number > 0 or self._is_warm)
        self._attempt.client.check()
        return loss

    def _pass_again(self, function: PassFunction, spec: MicroBatchSpec, loss_scale: float) -> LossValues:
        self._runner.drop_gradients()
        self._runner.buffers.rewind()
        # The batch is loaded again, because the first try may have changed it.
        return self._pass(function, spec, self._loader.load(spec, lambda: [spec]), loss_scale)

    def _gradient_norm(self) -> torch.Tensor:
        return total_norm([p.grad.to_dense() for p in self._reducer.parameters if p.grad is not None])

    def _track_trainable_parameters(self) -> None:
        """Adapts to parameters that the recipe has frozen or unfrozen since the last step."""
        runner = self._runner
        parameters = [parameter for parameter in runner.parameters.values() if parameter.requires_grad]
        if list(map(id, parameters)) != list(map(id, self._reducer.parameters)):
            upcast_to_fp32(runner.model, runner.job)
            self._reducer = GradientReducer(parameters, self._attempt.group)
