"""The passes of the exact sharded layout. The ranks run them in rounds, one micro-batch for each rank."""

import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import fsum
from typing import Any, NoReturn

import torch
from torch import nn

from orchestrator.batching import Batcher, MicroBatchSpec, StepBatch
from orchestrator.comm.attempt import Attempt
from orchestrator.comm.checksum import Checksum
from orchestrator.comm.group import GroupBroken
from orchestrator.comm.norm import gradient_norm
from orchestrator.comm.reducer import total_norm
from orchestrator.comm.shard_reducer import Exchange, ShardSum
from orchestrator.comm.transfer import describe_contents, transfer
from orchestrator.data.feeder import BatchFeeder, MicroBatchSlot
from orchestrator.data.loader import Loader
from orchestrator.errors import InputError
from orchestrator.layouts.interface import ForwardTask, GradientResult
from orchestrator.layouts.mesh_passes import ParallelModel, refuse_narrow
from orchestrator.layouts.sharded_model import ShardedModel
from orchestrator.layouts.sharding import BlockOrderCheck, reshard
from orchestrator.model.determinism import Determinism
from orchestrator.model.losses import LossValues, refuse_detached
from orchestrator.model.runner import ModelRunner, PassFunction
from orchestrator.model.whole_tensors import own_part
from orchestrator.protocol.client import ControlClient
from orchestrator.protocol.messages import Caveat

# What a worker has learned of the model's kernels must outlast the attempt in which it learned it.
_DETERMINISM: weakref.WeakKeyDictionary[ControlClient, Determinism] = weakref.WeakKeyDictionary()


@dataclass
class _Sums:
    """What a rank has gathered so far in one call of `sum_gradients`."""

    units: Mapping[str, ShardSum]
    function: PassFunction
    in_flight: deque[tuple[ShardSum, Exchange]] = field(default_factory=deque)
    numbers: range = range(0)  # The micro-batches of the present round.
    weight: float = 0  # The weight of the present pass. It is 0 for a spare one.
    norms: dict[str, torch.Tensor] = field(default_factory=dict)  # Those of the present pass's gradients.
    checksum: Checksum = field(default_factory=Checksum)  # That of the present pass's gradients.
    losses: dict[int, LossValues] = field(default_factory=dict)
    squares: dict[int, float] = field(default_factory=dict)
    checksums: dict[int, Checksum] = field(default_factory=dict)
    order_hash: int = 0  # It covers the units in the order in which their gradients were sent.
    used: set[str] = field(default_factory=set)
    buffers: Mapping[str, torch.Tensor] = field(default_factory=dict)


class ShardedPasses:
    def __init__(
        self,
        parallel: ParallelModel,
        model: ShardedModel,
        runner: ModelRunner,
        loader: Loader,
        batcher: Batcher,
        attempt: Attempt,
    ) -> None:
        self._root, self._groups, self._model = parallel.root, parallel.groups, model
        self._runner, self._attempt = runner, attempt
        self._order_check = BlockOrderCheck(parallel.blocks)
        client = weakref.proxy(attempt.client)
        self._determinism = _DETERMINISM.setdefault(
            attempt.client, Determinism(runner.job, lambda reason: client.send(Caveat(reason=reason)))
        )
        self._is_warm = False
        self.feeder = BatchFeeder(loader, batcher, self.slots, attempt.timer)
        self.round_size = attempt.group.size

    def slots(self, count: int, *, in_unison: bool = False) -> list[MicroBatchSlot]:
        rank, size = self._attempt.group.rank, self._attempt.group.size
        if in_unison:
            return [MicroBatchSlot(number, counts=not rank) for number in range(count)]
        slots = [MicroBatchSlot(number) for number in range(rank, count, size)]
        spare = MicroBatchSlot(slots[-1].number if slots else 0, counts=False)
        return slots + [spare] * (-(-count // size) - len(slots))

    def forward(self, tasks: Iterable[ForwardTask]) -> Sequence[Any]:
        results = []
        for run, batch, marker in tasks:
            with marker, self._order_check.checking():
                results.append(self._root(partial(run, batch)))
        reshard(self._root)
        return results

    def abandon(self) -> None:
        self._groups.disconnect()

    def differentiate(self, run: Callable[[], torch.Tensor | None]) -> None:
        kept: dict[str, torch.Tensor] = {}

        def keep(unit: str, gradients: dict[str, torch.Tensor]) -> None:
            for name, gradient in gradients.items():
                kept[name] = own_part(gradient.to_dense(), like=self._runner.parameters[name])

        self._model.differentiate(run, keep)
        for name, gradient in kept.items():
            self._runner.parameters[name].grad = gradient

    def sum_gradients(
        self, step_batch: StepBatch, steps_done: int, function: PassFunction, loss_scale: float
    ) -> GradientResult:
        runner, attempt, group = self._runner, self._attempt, self._attempt.group
        count, step = len(step_batch.micro_batches), steps_done + 1
        trainable = {name: each for name, each in runner.parameters.items() if each.requires_grad}
        refuse_narrow(trainable)
        sums = _Sums(self._new_sums(trainable), function)
        for index, (slot, spec, batch) in enumerate(self.feeder.batches(step_batch, steps_done)):
            sums.numbers = range(count)[index * group.size : (index + 1) * group.size]
            sums.checksum = Checksum()
            runner.buffers.rewind()
            with attempt.timer.micro_batch("train", *slot):
                forward = partial(self._forward, sums, function, slot, spec, batch, loss_scale)
                both = partial(self._model.differentiate, forward, partial(self._send, sums))
                self._determinism.run(both, _leave_attempt)
            if slot.counts and function.wants_checksums:
                sums.checksums[slot.number] = sums.checksum.add(runner.buffers.changes())
            if slot.counts and function.wants_norms:
                norms = [sums.norms.pop(name) for name in trainable if name in sums.norms]
                norm = torch.linalg.vector_norm(torch.stack(norms)) if norms else 0
                sums.squares[slot.number] = (float(norm) / loss_scale) ** 2
            if slot == MicroBatchSlot(0):
                sums.buffers = runner.buffers.changes()
                if count > 1:
                    runner.buffers.warn_of_lost_updates(sums.buffers, attempt.warn)
            attempt.client.progress(warm=index > 0 or self._is_warm)

        attempt.timer.switch("communication")
        attempt.fire_due_faults("reduce", step)
        self._receive(sums, leaving=0)
        own = [
            (number, loss.fetched(), sums.squares.get(number), int(sums.checksums.get(number, 0)))
            for number, loss in sums.losses.items()
        ]
        unused = [index for index, name in enumerate(trainable) if name not in sums.used]
        reports = group.gather((own, unused, describe_contents(sums.buffers), sums.order_hash))
        if any(report[3] != sums.order_hash for report in reports):
            raise InputError(
                f"In step {step}, the ranks ran the backward passes of their blocks in different orders. In "
                "the recipe's cuts(), name only blocks that every loss depends on.",
                setting="recipe",
            )
        passes = sorted((each for report in reports for each in report[0]), key=lambda each: each[0])
        losses = [LossValues(*loss) for _, loss, _, _ in passes]
        attempt.fire_due_faults("exchange", step)
        names = list(trainable)
        unused_everywhere = {names[n] for n in set(unused).intersection(*(each[1] for each in reports))}
        divisor = (fsum(loss.weight for loss in losses) or 1.0) * loss_scale
        for unit in sums.units.values():
            for name, gradient in unit.finish(divisor).items():
                trainable[name].grad = None if name in unused_everywhere else gradient
        norm = gradient_norm((each.grad for each in trainable.values()), runner.arithmetic, group.gather)
        # A new order aborts NCCL, which may have left garbage in the gradients. No weight may get that.
        self._attempt.client.check()
        self._is_warm = True
        squares = [square for _, _, square, _ in passes if function.wants_norms]
        checksums = [checksum for _, _, _, checksum in passes if function.wants_checksums]
        changed = transfer(group, 0, reports[0][2], sums.buffers)
        return GradientResult(losses, norm, changed, squares, checksums)

    def _new_sums(self, trainable: Mapping[str, nn.Parameter]) -> dict[str, ShardSum]:
        is_double = any(each.dtype == torch.float64 for each in trainable.values())
        dtype, group = torch.float64 if is_double else torch.float32, self._groups.mesh.get_group("data")
        return {
            unit: ShardSum(parameters, group, dtype)
            for unit, names in self._model.units.items()
            if (parameters := {name: trainable[name] for name in names if name in trainable})
        }

    def _forward(
        self,
        sums: _Sums,
        function: PassFunction,
        slot: MicroBatchSlot,
        spec: MicroBatchSpec,
        batch: Any,
        loss_scale: float,
    ) -> torch.Tensor:
        with self._order_check.checking():
            mean, loss = self._runner.loss(function, spec, batch)
        self._attempt.fire_due_faults("forward", spec.step + 1)
        refuse_detached(mean, spec.step + 1, ". In this layout, that goes for a weight of 0 too")
        sums.weight = loss.weight if slot.counts else 0
        if slot.counts:
            sums.losses[slot.number] = loss
        return mean if loss_scale == 1 else mean.float() * loss_scale

    def _send(self, sums: _Sums, unit: str, gradients: dict[str, torch.Tensor]) -> None:
        """Starts a unit's exchange, which runs beside the backward pass of the next unit."""
        if unit not in sums.units:
            return
        if not sums.weight:  # The gradients of a fully masked mean are NaN.
            gradients = {}
        sums.used.update(gradients)
        sums.order_hash = zlib.crc32(f"{unit} ".encode(), sums.order_hash)
        if sums.function.wants_checksums:
            sums.checksum.add(gradients)
        if sums.function.wants_norms:
            sums.norms |= {name: total_norm([each.to_dense()]) for name, each in gradients.items()}
        sums.in_flight.append((sums.units[unit], sums.units[unit].send(gradients, sums.weight, sums.numbers)))
        self._receive(sums, leaving=1)

    def _receive(self, sums: _Sums, *, leaving: int) -> None:
        while len(sums.in_flight) > leaving:
            unit, exchange = sums.in_flight.popleft()
            if exchange.work:
                with self._attempt.client.doing("waiting for peers"):
                    exchange.work.wait()
            unit.add(exchange)


def _leave_attempt() -> NoReturn:
    """The peers are in the middle of the pass, so no rank can make it again by itself."""
    raise GroupBroken("A pass must be made again without torch's strict deterministic mode.")
