"""The `step` that a recipe's `train_step` receives. `recipe.Step` says what each call does."""

import contextlib
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from orchestrator.batching import MicroBatchSpec, StepBatch
from orchestrator.checkpoint.manifest import digest
from orchestrator.checkpoint.tensors import local
from orchestrator.comm.attempt import Attempt
from orchestrator.comm.checksum import Checksum
from orchestrator.comm.norm import gradient_norm
from orchestrator.comm.transfer import describe_contents, transfer
from orchestrator.comm.values import Packed, gather_packed, pack
from orchestrator.data.feeder import MicroBatchSlot
from orchestrator.data.nested import tensors_in
from orchestrator.data.rows import check_rows, join_rows, take_rows
from orchestrator.errors import InputError
from orchestrator.layouts.interface import ForwardTask, GradientResult, Passes
from orchestrator.model.determinism import Determinism
from orchestrator.model.losses import step_means
from orchestrator.model.runner import PassFunction, as_if_whole
from orchestrator.model.seeding import seed_generators
from orchestrator.recipe import Step
from orchestrator.runs.records import Row
from orchestrator.runs.rows import BUILT_IN_METRICS
from orchestrator.trainer.audit import AuditedPasses
from orchestrator.trainer.optimizer_state import parameters_of
from orchestrator.trainer.state import TrainState
from orchestrator.trainer.step_calls import StepCalls
from orchestrator.trainer.step_ranks import StepRanks
from orchestrator.trainer.whole_batch import WholeBatchLoss, encode_detached

# This rank's results by micro-batch, and the buffers that micro-batch 0 changed.
_Collected = tuple[dict[int, Packed], Mapping[str, torch.Tensor]]


class TrainStep(StepCalls):
    """Adds what a recipe's own code needs between the calls.

    That code must see the same gradients, buffers and random numbers on every rank. It never sees a gradient
    that overflowed fp16, since such a backward pass is made again at a smaller scale.
    """

    def __init__(
        self,
        state: TrainState,
        step_batch: StepBatch,
        ranks: StepRanks,
        until_end: contextlib.ExitStack,
        determinism: Determinism,
    ) -> None:
        super().__init__(state, step_batch, ranks, until_end)
        self._determinism = determinism
        self._starts = list(accumulate(map(len, step_batch.micro_batches), initial=0))
        self._calls_done = 0
        self._earlier_buffers: dict[str, torch.Tensor] = {}  # As they were at the step's last update.
        self._takes_calls = False
        self._error: BaseException | None = None
        self._between_calls, self._as_if_whole = contextlib.ExitStack(), as_if_whole(state.job)

    def run(self, train_step: Callable[[nn.Module, Step], object]) -> None:
        self._ranks.attempt.timer.switch("update")
        self._state.is_changing = self._takes_calls = True
        self._apply_schedule()
        self._seed_between_calls()
        with self._between_calls:
            self._between_calls.enter_context(self._as_if_whole)
            train_step(self._runner.model, self)
            with self._call("the end"):
                self._together(lambda passes, attempt: None)
        self._takes_calls = False
        self._state.optimizers.has_stepped = True  # The recipe may have stepped an optimizer itself.

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return self._state.optimizers.all

    def backward(self, fn: Callable[..., Any], *given: Any) -> torch.Tensor:
        def run(model: Any, batch: Any, spec: MicroBatchSpec) -> Any:
            return fn(model, batch, *take_rows(given, slice(*self._starts[spec.number : spec.number + 2])))

        with self._passes_of("backward", fn, run) as function:
            for number, value in enumerate(given, start=2):
                _check_given(value, self._starts[-1], f"argument {number} of step.backward({function.name})")
            while self._has_overflowed((result := self._sum_gradients(function)).norm):
                pass
            return self._keep_named(result, step_means(result.losses), function.name)

    def update(self, *optimizers: Optimizer) -> None:
        with self._call(f"update({', '.join(map(str, self._state.optimizers.numbers_of(optimizers)))})"):
            super().update(*optimizers)
            self._earlier_buffers.clear()

    def gather(self, fn: Callable[[Any, Any], Any]) -> Any:
        with self._passes_of("gather", fn, lambda model, batch, _: fn(model, batch)) as function:
            with torch.no_grad():
                parts, buffers = self._together(partial(self._collect, function))
            self._apply_buffers(buffers)
            return join_rows(parts, f"the result of {function.name}()")

    def backward_whole(
        self, encode: Callable[[Any, Any], Any], loss: Callable[[Any, Any], Any]
    ) -> torch.Tensor:
        with self._passes_of("backward_whole", encode, partial(encode_detached, encode)) as first:
            parts, _ = self._together(partial(self._collect, first))
            whole = WholeBatchLoss(self._runner, self._step_batch, parts, first.name)
            # The second passes have the seeds of the first, so they compute the same rows.
            second = first._replace(run=partial(whole.encode_again, encode))
            while True:
                passes, scale = self._ranks.passes, self.loss_scale.factor()
                work = partial(whole.differentiate, passes, loss, _name(loss), first.call, scale)
                row_gradients = self._determinism.run(work, work)
                self._note_loss(whole.non_finite)
                if self._has_overflowed(self._norm(row_gradients)):
                    continue
                self._ranks.attempt.fire_due_faults("backward", self.number)
                result = self._sum_gradients(second)
                self._note_loss(whole.non_finite)
                whole.add_direct_gradients()
                norm = self._norm(each.grad for each in self._runner.parameters.values())
                if not self._has_overflowed(norm):
                    break
            result = replace(result, norm=norm, buffers={**result.buffers, **whole.buffers})
            return self._keep_named(result, step_means([whole.values]), _name(loss))

    @contextlib.contextmanager
    def _call(self, description: str) -> Iterator[None]:
        if self._error:  # The recipe has caught it. Other ranks may not have had it, so the step must end.
            raise self._error
        if not self._takes_calls:
            raise InputError(
                f"step.{description} was called inside another of the step's calls, or after the step. Call "
                "it from train_step itself.",
                setting="recipe",
            )
        self._takes_calls, self._ranks.attempt.call = False, self._calls_done
        self._unchecked_calls.append(description)
        self._between_calls.close()
        try:
            yield
        except BaseException as error:
            self._error = error
            raise
        self._between_calls.enter_context(self._as_if_whole)
        self._takes_calls, self._calls_done = True, self._calls_done + 1

    @contextlib.contextmanager
    def _passes_of(
        self, method: str, fn: Callable[..., Any], run: Callable[[Any, Any, MicroBatchSpec], Any]
    ) -> Iterator[PassFunction]:
        trainable = sum(each.numel() for each in self._runner.parameters.values() if each.requires_grad)
        with self._call(f"{method}({_name(fn)}) with {trainable:,} trainable values"):
            yield PassFunction(run, _name(fn), self._calls_done - self._updates_done)
        self._seed_between_calls()

    def _seed_between_calls(self) -> None:
        seed_generators(self._state.job.seed, "train_step", self.number, self._calls_done)

    def _collect(
        self, function: PassFunction, passes: Passes, attempt: Attempt
    ) -> tuple[list[Any], Mapping[str, torch.Tensor]]:
        """Returns the result for each micro-batch of the step, and the buffers that micro-batch 0 changed."""
        runner, group = self._runner, attempt.group

        def collect(step_batch: StepBatch, checksums: dict[int, str] | None = None) -> _Collected:
            work = partial(self._collect_own, function, step_batch, passes, attempt, checksums)
            return self._determinism.run(work, work)

        def with_checksums(step_batch: StepBatch) -> tuple[_Collected, list[str]]:
            checksums: dict[int, str] = {}
            collected = collect(step_batch, checksums)
            found = sorted(pair for pairs in group.gather(list(checksums.items())) for pair in pairs)
            return collected, [checksum for _, checksum in found]

        if isinstance(passes, AuditedPasses) and passes.audits(self.number):
            own, buffers = passes.audit(with_checksums, self._step_batch, self.number)
        else:
            own, buffers = collect(self._step_batch)
        attempt.timer.switch("communication")
        attempt.fire_due_faults("reduce", self.number)
        contents = group.gather(describe_contents(buffers))[0]
        attempt.fire_due_faults("exchange", self.number)
        parts = [each.unpack(runner.device) for each in gather_packed(group, own)]
        return parts, transfer(group, 0, contents, buffers)

    def _collect_own(
        self,
        function: PassFunction,
        step_batch: StepBatch,
        passes: Passes,
        attempt: Attempt,
        checksums: dict[int, str] | None,
    ) -> _Collected:
        runner, what = self._runner, f"the result of {function.name}()"
        own: dict[int, Packed] = {}
        buffers: dict[str, torch.Tensor] = {}

        def run(slot: MicroBatchSlot, spec: MicroBatchSpec, batch: Any) -> None:
            runner.buffers.rewind()
            check_rows(result := runner.run_pass(function, spec, batch), len(spec.indices), what)
            if slot.counts:
                packed = own[slot.number] = pack(result, what)
                if checksums is not None:
                    values = Checksum().add(packed.tensors).add(runner.buffers.changes())
                    checksums[slot.number] = f"{int(values)} {digest(json.dumps(packed.tree).encode())}"
            if slot == MicroBatchSlot(0):
                buffers.update(runner.buffers.changes())
            attempt.fire_due_faults("forward", self.number)
            attempt.client.progress(warm=attempt.timer.step_s is not None)
            attempt.client.check()

        passes.forward(
            ForwardTask(partial(run, slot, spec), batch, attempt.timer.micro_batch("train", *slot))
            for slot, spec, batch in passes.feeder.batches(step_batch, self.number - 1)
        )
        return own, buffers

    def _keep_named(self, result: GradientResult, means: Row, name: str) -> torch.Tensor:
        """Logs the loss under its function's name too, and returns it."""
        self._judge(result, name)
        if self.guard.skip:
            self._hide_gradients()
        is_usable = name.isidentifier() and name not in BUILT_IN_METRICS
        self._keep(result, {**means, name: means["loss"]} if is_usable and name not in means else means)
        mean = means["loss"]
        return torch.tensor(math.nan if mean is None else mean, dtype=torch.float64)

    def _apply_buffers(self, changed: Mapping[str, torch.Tensor]) -> None:
        """If the guard refuses a backward pass, the calls that led to it leave no trace either."""
        buffers, guard = self._runner.buffers, self._state.job.guard
        if self.guard.skip:
            buffers.apply(self._earlier_buffers)
        elif guard.spike or guard.non_finite == "skip":
            self._earlier_buffers = buffers.copies(changed) | self._earlier_buffers
        super()._apply_buffers(changed)

    def _hide_gradients(self) -> None:
        """Keeps a refused gradient from the weights, also if the recipe steps them without `update`."""
        for parameter in self._runner.parameters.values():
            if parameter.grad is not None:
                local(parameter.grad).zero_()
        for optimizer in self.optimizers:
            # torch's optimizers leave a parameter alone if it has no gradient. A wrapper may have no hooks.
            with contextlib.suppress(AttributeError):
                hook = optimizer.register_step_pre_hook(lambda *_: self._runner.drop_gradients())
                self._until_end.enter_context(hook)

    def _to_clip(self, optimizers: Sequence[Optimizer]) -> tuple[Iterable[nn.Parameter], torch.Tensor]:
        """Measures the norm again, since the recipe may have changed the gradients."""
        chosen = {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}
        parameters = [each for each in self._runner.parameters.values() if id(each) in chosen or not chosen]
        return parameters, self._norm(each.grad for each in parameters)

    def _norm(self, gradients: Iterable[torch.Tensor | None]) -> torch.Tensor:
        return gradient_norm(gradients, self._runner.arithmetic, self._ranks.attempt.group.gather)


def _name(fn: Callable[..., Any]) -> str:
    return _name(fn.func) if isinstance(fn, partial) else getattr(fn, "__name__", type(fn).__name__)


def _check_given(value: Any, samples: int, what: str) -> None:
    check_rows(value, samples, what)
    if any(tensor.requires_grad for tensor in tensors_in(value)):
        raise InputError(
            f"A tensor in {what} requires a gradient, which would not reach it. Detach it, compute it inside "
            "the function, or use step.backward_whole.",
            setting="recipe",
        )
