"""The passes of torch's layouts. Ranks communicate inside a pass, so every rank runs equally many."""

import contextlib
import gc
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from math import fsum
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from orchestrator.batching import Batcher, MicroBatchSpec, StepBatch
from orchestrator.batching.shares import micro_batches_of
from orchestrator.comm.attempt import Attempt
from orchestrator.data.feeder import BatchFeeder, MicroBatchSlot
from orchestrator.data.loader import Loader
from orchestrator.errors import InputError
from orchestrator.layouts.interface import ForwardTask, GradientResult, Pass
from orchestrator.layouts.mesh_gradients import GradientHooks, MeshGradients
from orchestrator.layouts.mesh_groups import MeshGroups
from orchestrator.layouts.pipeline import Pipeline
from orchestrator.layouts.sharding import BlockOrderCheck, RootModule, reshard
from orchestrator.layouts.stage import PIPELINE_NAN_HINT, Stage
from orchestrator.model.losses import LossValues, refuse_detached
from orchestrator.model.runner import ModelRunner, PassFunction
from orchestrator.placement import Spread


class ParallelModel(NamedTuple):
    """A model as the layout has cut it."""

    root: RootModule
    blocks: Mapping[str, nn.Module]  # The blocks of this rank's stage.
    stage: Stage | None
    spreads: Mapping[str, Spread]
    groups: MeshGroups


class MeshPasses:
    def __init__(
        self, model: ParallelModel, runner: ModelRunner, loader: Loader, batcher: Batcher, attempt: Attempt
    ) -> None:
        self._model, self._runner, self._attempt = model, runner, attempt
        groups, parallel = model.groups, runner.job.parallel
        self.feeder = BatchFeeder(loader, batcher, self.slots, attempt.timer)
        self._hooks = GradientHooks(
            model.root, runner.model, list(model.blocks.values()) if parallel.shard else []
        )
        self._gradients = MeshGradients(
            model.spreads, groups, attempt.group, by_ddp=not parallel.splits_model
        )
        self._order_check = BlockOrderCheck(model.blocks if parallel.shard else {})
        self._pipeline = Pipeline(model.stage, model.root, groups, self._hooks.guard) if model.stage else None
        if model.stage:
            model.stage.hook_first_block()
        self._ddp: DistributedDataParallel | None = None
        self._trainable: dict[str, nn.Parameter] = {}
        self._reports_results = (
            not groups.coordinates.tensor and groups.coordinates.stage == groups.shape.pipeline - 1
        )
        self._losses: list[LossValues] = []
        self._changed_buffers: dict[str, torch.Tensor] = {}
        self._is_warm = False
        self.round_size = groups.shape.data * (2 * groups.shape.pipeline - 1)

    def slots(self, count: int, *, in_unison: bool = False) -> list[MicroBatchSlot]:
        shape, coordinates = self._model.groups.shape, self._model.groups.coordinates
        if in_unison and self._runner.job.parallel.shard:
            slots = [MicroBatchSlot(number, counts=not coordinates.data) for number in range(count)]
            most = count
        else:
            slots = [MicroBatchSlot(n) for n in micro_batches_of(coordinates.data, shape.data, count)]
            most = -(-count // shape.data)
        spare = MicroBatchSlot(slots[-1].number if slots else 0, counts=False)
        return slots + [spare] * (max(most, shape.pipeline) - len(slots))

    def forward(self, tasks: Iterable[ForwardTask]) -> Sequence[Any]:
        checked = [each._replace(run=partial(self._with_order_check, each.run)) for each in tasks]
        if self._pipeline:
            results = self._pipeline.run(checked, backward=False)
        else:
            results = []
            for run, batch, marker in checked:
                with marker:
                    results.append(self._model.root(partial(run, batch)))
        reshard(self._model.root)
        return results if self._reports_results else []

    def abandon(self) -> None:
        self._model.groups.disconnect()

    def differentiate(self, run: Callable[[], torch.Tensor | None]) -> None:
        raise AssertionError("Only a train_step calls this, and the builder refuses one in this layout.")

    def sum_gradients(
        self, step_batch: StepBatch, steps_done: int, function: PassFunction, loss_scale: float
    ) -> GradientResult:
        group, groups, step = self._attempt.group, self._model.groups, steps_done + 1
        self._track_trainable_parameters()
        self._losses, self._changed_buffers = [], {}
        self._hooks.used.clear()
        self._backward(step_batch, steps_done, function)
        if len(step_batch.micro_batches) > 1:
            self._runner.buffers.warn_of_lost_updates(self._changed_buffers, self._attempt.warn)
        losses = [loss.fetched() for loss in self._losses] if self._reports_results else []

        self._attempt.timer.switch("communication")
        self._attempt.fire_due_faults("reduce", step)
        unused = [name for name in self._trainable if name not in self._hooks.used]
        reports = group.gather((losses, unused, list(self._changed_buffers)))
        losses = [LossValues(*loss) for report in reports for loss in report[0]]
        unused_counts = Counter(name for report in reports for name in report[1])
        used = {}
        for name, parameter in self._trainable.items():
            holders = len(self._model.spreads[name].stages) * groups.shape.data * groups.shape.tensor
            if unused_counts[name] < holders:
                used[name] = parameter
            else:
                parameter.grad = None
        # This is the rank that ran micro-batch 0 for this rank's part of the model.
        first = group.rank - groups.coordinates.data * groups.shape.tensor
        buffers = self._share_buffers(reports[first][2], first)
        # This comes last because it ends in a gather of our own group. A rank that fails in the next step
        # shuts torch's groups down, and by then no slower peer needs them to complete this step.
        norm = self._gradients.finish(used, fsum(loss.weight for loss in losses))
        # A new order aborts NCCL, which may have left garbage in the gradients. No weight may get that.
        self._attempt.client.check()
        hint = PIPELINE_NAN_HINT if self._pipeline and not self._is_warm else ""
        self._is_warm = True
        return GradientResult(losses, norm, buffers, non_finite_hint=hint)

    def _backward(self, step_batch: StepBatch, steps_done: int, function: PassFunction) -> None:
        batches = self.feeder.batches(step_batch, steps_done)
        tasks = (
            ForwardTask(
                partial(self._train, function, slot, spec),
                batch,
                self._attempt.timer.micro_batch("train", *slot),
            )
            for slot, spec, batch in batches
        )
        if self._pipeline:
            self._pipeline.run(list(tasks), backward=True)
        else:
            last = len(self.slots(len(step_batch.micro_batches))) - 1
            for index, (run, batch, marker) in enumerate(tasks):
                with marker, self._ddp.no_sync() if self._ddp and index < last else contextlib.nullcontext():
                    (self._ddp or self._model.root)(partial(run, batch)).backward()
        reshard(self._model.root)

    def _train(
        self, function: PassFunction, slot: MicroBatchSlot, spec: MicroBatchSpec, batch: Any
    ) -> torch.Tensor:
        runner, attempt = self._runner, self._attempt
        attempt.client.progress(warm=self._is_warm)
        attempt.fire_due_faults("forward", spec.step + 1)
        runner.buffers.rewind()
        try:
            with self._order_check.checking():
                mean, loss = runner.loss(function, spec, batch, self._model.groups.coordinates.stage)
        finally:  # On all stages but the last, the pass ends early.
            if slot == MicroBatchSlot(0):
                self._changed_buffers = runner.buffers.changes()
        refuse_detached(mean, spec.step + 1, ". In this layout, that goes for a weight of 0 too")
        self._losses += [loss] * slot.counts
        return self._hooks.weighted(mean, loss.weight * slot.counts)

    def _with_order_check(self, run: Pass, batch: Any) -> Any:
        with self._order_check.checking():
            return run(batch)

    def _share_buffers(self, names: Sequence[str], source: int) -> dict[str, torch.Tensor]:
        groups, buffers = self._model.groups, self._runner.buffers
        values = (
            self._changed_buffers
            if not groups.coordinates.data
            else {name: buffers.blank(name) for name in names}
        )
        for name in names if groups.shape.data > 1 else ():
            dist.broadcast(values[name], source, groups.mesh.get_group("data"))
        return values

    def _track_trainable_parameters(self) -> None:
        """Adapts to parameters that the recipe has frozen or unfrozen since the last step."""
        trainable = {name: each for name, each in self._runner.parameters.items() if each.requires_grad}
        if trainable.keys() == self._trainable.keys():
            return
        self._trainable = trainable
        refuse_narrow(trainable)
        if not self._runner.job.parallel.splits_model:
            self._ddp = None
            gc.collect()  # The hooks of an earlier DDP wrapper are removed only when it is collected.
            # Finding unused parameters also stops DDP from regrouping its buckets, which a resume would undo.
            # What torch's warning suggests instead would still broadcast the buffers once.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*broadcast_buffers", FutureWarning)
                self._ddp = DistributedDataParallel(
                    self._model.root, broadcast_buffers=False, find_unused_parameters=True
                )


def refuse_narrow(trainable: Mapping[str, nn.Parameter]) -> None:
    for name, parameter in trainable.items():
        if parameter.dtype in (torch.float16, torch.bfloat16):
            raise InputError(
                f"{name} was frozen in 16 bits, and this layout cannot widen it now that it trains. "
                "Build it in fp32.",
                setting="recipe",
            )
