"""Wraps a layout's passes, to see the micro-batches and the gradients of one step."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from orchestrator.batching import StepBatch
from orchestrator.checkpoint.tensors import local
from orchestrator.comm.group import Group
from orchestrator.data.feeder import BatchFeeder, MicroBatchSlot
from orchestrator.layouts.interface import ForwardTask, GradientResult, Passes
from orchestrator.model.runner import PassFunction
from orchestrator.protocol.replay import BackwardCall, MicroBatch, NonFinite, ParameterGradient
from orchestrator.trainer.replay.causes import explain_call, explain_whole_loss
from orchestrator.trainer.replay.tracer import Tracer
from orchestrator.trainer.worker_state import WorkerState

_LARGEST_GRADIENTS = 5


class ObservedPasses:
    """Follows `Passes`. It only passes the calls on until `observe` is called, and it never changes a bit."""

    def __init__(self, passes: Passes, worker: WorkerState, group: Group) -> None:
        self._passes, self._group = passes, group
        self._layout, self._runner = worker.layout, worker.train_state.runner
        self._samples: list[tuple[int | str, ...]] = []  # Those of each micro-batch of the observed step.
        self._calls: dict[int, BackwardCall] = {}  # A call that fp16 repeats replaces its earlier try.
        self._last_forward: list[ForwardTask] = []
        # It is set between the two passes of `backward_whole`, and has the gradients of the loss itself.
        self._direct_gradients: dict[str, torch.Tensor] | None = None
        self._whole_loss_cause: NonFinite | None = None  # It too is set only between those passes.
        self._non_finite: dict[int, NonFinite] = {}

    @property
    def calls(self) -> tuple[BackwardCall, ...]:
        if not self._whole_loss_cause:
            return tuple(self._calls.values())
        # The step was refused before the second passes, so only the samples are known.
        known = (
            MicroBatch(samples=each, loss=None, weight=len(each), grad_norm=None) for each in self._samples
        )
        last = BackwardCall(function="backward_whole", micro_batches=tuple(known), largest_gradients=())
        return (*self._calls.values(), last)

    @property
    def non_finite(self) -> NonFinite | None:
        return next(iter(self._non_finite.values()), self._whole_loss_cause)

    def observe(self, step_batch: StepBatch) -> None:
        """Each rank names its own samples, since only it has read them from a stream."""
        micro_batches = step_batch.micro_batches
        own = [
            (number, list(map(_name_sample, micro_batches[number])))
            for number, counts in self.slots(len(micro_batches))
            if counts
        ]
        named = dict(pair for pairs in self._group.gather(own) for pair in pairs)
        self._samples = [tuple(named[number]) for number in range(len(micro_batches))]

    @property
    def feeder(self) -> BatchFeeder:
        return self._passes.feeder

    @property
    def round_size(self) -> int:
        return self._passes.round_size

    def slots(self, count: int, *, in_unison: bool = False) -> list[MicroBatchSlot]:
        return self._passes.slots(count, in_unison=in_unison)

    def abandon(self) -> None:
        self._passes.abandon()

    def forward(self, tasks: Iterable[ForwardTask]) -> Sequence[Any]:
        if self._samples:
            tasks = self._last_forward = list(tasks)
        return self._passes.forward(tasks)

    def differentiate(self, run: Callable[[], torch.Tensor | None]) -> None:
        if not self._samples:
            return self._passes.differentiate(run)
        has_gradient = False

        def observed() -> torch.Tensor | None:
            nonlocal has_gradient
            has_gradient = (loss := run()) is not None
            return loss

        self._passes.differentiate(observed)
        self._direct_gradients = {name: each.clone() for name, each in self._own_gradients().items()}
        self._whole_loss_cause = None if has_gradient else self._explain_whole_loss()
        return None

    def sum_gradients(
        self, step_batch: StepBatch, steps_done: int, function: PassFunction, loss_scale: float
    ) -> GradientResult:
        if not self._samples:
            return self._passes.sum_gradients(step_batch, steps_done, function, loss_scale)
        result = self._passes.sum_gradients(
            step_batch, steps_done, function._replace(wants_norms=True), loss_scale
        )
        direct, self._direct_gradients = self._direct_gradients, None
        norms = self._parameter_norms({name: each / loss_scale for name, each in (direct or {}).items()})
        call = self._calls[function.call] = BackwardCall(
            function=function.name,
            micro_batches=self._describe(result, has_losses=direct is None),
            largest_gradients=_largest(norms),
        )
        self._non_finite.pop(function.call, None)
        losses = [loss.values["loss"] for loss in result.losses if loss.weight]
        cause, self._whole_loss_cause = self._whole_loss_cause, None
        if cause and losses:  # A loss of weight zero has no gradient either, and needs no explanation.
            self._non_finite[function.call] = cause
        elif not all(map(math.isfinite, (float(result.norm), *losses))):
            # The hooks get passes of their own, since they could change which kernels a pass runs.
            self._runner.drop_gradients()
            self._runner.buffers.rewind()
            with Tracer(self._runner, self._group) as tracer:
                traced = function._replace(run=tracer.around(function.run, batch_at=1))
                self._passes.sum_gradients(step_batch, steps_done, traced, loss_scale)
            self._non_finite[function.call] = explain_call(call, tracer.gather(), norms, loss_scale)
        return result

    def _explain_whole_loss(self) -> NonFinite:
        """Encodes the micro-batches of `backward_whole` again, since its loss has no gradient."""
        with Tracer(self._runner, self._group) as tracer:
            self._passes.forward(
                ForwardTask(tracer.around(run, batch_at=0), batch, contextlib.nullcontext())
                for run, batch, _ in self._last_forward
            )
        self._runner.buffers.rewind()
        return explain_whole_loss(tracer.gather())

    def _describe(self, result: GradientResult, *, has_losses: bool) -> tuple[MicroBatch, ...]:
        return tuple(
            MicroBatch(
                samples=self._samples[number],
                loss=loss.values["loss"] if has_losses else None,
                weight=loss.weight,
                grad_norm=math.sqrt(result.squared_norms[number]) if result.squared_norms else None,
            )
            for number, loss in enumerate(result.losses)
        )

    def _own_gradients(self) -> dict[str, torch.Tensor]:
        """Returns the parts of the gradients that this rank counts. Each part belongs to exactly one rank."""
        parameters = self._runner.parameters
        keyed = {f"model/{name}": parameter for name, parameter in parameters.items()}
        regions = self._layout.owned_regions(keyed, self._group)
        return {
            name: local(parameter.grad).to_dense()
            for name, parameter in parameters.items()
            if parameter.grad is not None and (owned := regions.get(f"model/{name}")) and owned.writes
        }

    def _parameter_norms(self, added: Mapping[str, torch.Tensor]) -> dict[str, float]:
        """Returns the norm of each parameter's gradient, in the order of the model's parameters."""
        own, squares = self._own_gradients(), defaultdict[str, float](float)
        own |= {name: gradient + own.get(name, 0) for name, gradient in added.items()}
        for part in self._group.gather({name: _squared_norm(gradient) for name, gradient in own.items()}):
            for name, square in part.items():
                squares[name] += square
        in_order = dict.fromkeys([*self._runner.parameters, *squares])
        return {name: math.sqrt(squares[name]) for name in in_order if name in squares}


def _name_sample(sample: object) -> int | str:
    """Returns an index or a place in an iterable as a number, and a stream's file and record as text."""
    return int(name) if (name := str(sample)).isdecimal() else name


def _squared_norm(tensor: torch.Tensor) -> float:
    wide = torch.promote_types(tensor.dtype, torch.float64)
    norm = float(torch.linalg.vector_norm(tensor, dtype=wide))
    return norm * norm


def _largest(norms: Mapping[str, float]) -> tuple[ParameterGradient, ...]:
    names = sorted(norms, key=lambda name: -math.inf if math.isnan(norms[name]) else -norms[name])
    return tuple(ParameterGradient(parameter=name, norm=norms[name]) for name in names[:_LARGEST_GRADIENTS])
