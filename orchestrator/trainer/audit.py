"""Audits a step: each micro-batch is computed on two ranks, and their losses and gradients are compared.

An audit needs nothing of a layout but checksums. It runs the layout's own passes on a step whose
micro-batches have been moved to the next rank, and drops that sum.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NoReturn

from orchestrator.batching import StepBatch
from orchestrator.comm.attempt import Attempt
from orchestrator.errors import InputError, RunError, WrongResult
from orchestrator.layouts.interface import GradientResult, Passes
from orchestrator.model.runner import ModelRunner, PassFunction
from orchestrator.protocol.messages import Caveat
from orchestrator.trainer.audit_verdict import (
    Computation,
    NotDeterministic,
    Tie,
    WrongRanks,
    all_agree,
    decide,
    is_audited,
)

_Sum = Callable[[StepBatch], GradientResult]
_NOT_DETERMINISTIC = (
    "the recipe is not deterministic, since a micro-batch gives other bits when it runs again"
)


class AuditedPasses:
    """Takes the place of a layout's passes. No gradient leaves it that an audit has found wrong."""

    def __init__(self, passes: Passes, runner: ModelRunner, attempt: Attempt) -> None:
        self._passes, self._runner, self._attempt = passes, runner, attempt
        self._share = runner.job.guard.audit
        self.feeder, self.round_size, self.slots = passes.feeder, passes.round_size, passes.slots
        self.forward, self.differentiate, self.abandon = passes.forward, passes.differentiate, passes.abandon

    def sum_gradients(
        self, step_batch: StepBatch, steps_done: int, function: PassFunction, loss_scale: float
    ) -> GradientResult:
        step, ranks = steps_done + 1, self._attempt.group.working_size
        if not is_audited(step, self._share):
            return self._passes.sum_gradients(step_batch, steps_done, function, loss_scale)
        run = partial(self._sum_again, steps_done, function._replace(wants_checksums=True), loss_scale)
        computations: list[list[Computation]] = [[] for _ in step_batch.micro_batches]
        compute = partial(self._compute, run, step_batch, computations)
        compute(shift=1)
        result = compute(shift=0)  # This comes last, so that its gradient stays in the parameters.
        if all_agree(computations):
            return result
        for shift in (1, 0) if ranks == 2 else (2,):  # With no third rank to ask, both are asked again.
            compute(shift=shift)
        match decide(computations, ranks):
            case WrongRanks(micro_batches):
                self._leave_step(micro_batches, step)
            case Tie(number):
                raise RunError(
                    f"At step {step}, the two ranks disagree on micro-batch {number}, and each repeats its "
                    "own result. Either one computes wrongly, or the recipe depends on the rank. No update "
                    "was made. Resume on three or more ranks, so that a third can decide."
                )
            case NotDeterministic(number):
                self._stop_auditing(number, step)
        return run(step_batch)

    def _sum_again(
        self, steps_done: int, function: PassFunction, loss_scale: float, step_batch: StepBatch
    ) -> GradientResult:
        self._runner.drop_gradients()
        self._runner.buffers.rewind()
        return self._passes.sum_gradients(step_batch, steps_done, function, loss_scale)

    def _compute(
        self, run: _Sum, step_batch: StepBatch, computations: list[list[Computation]], *, shift: int
    ) -> GradientResult:
        """Has each rank compute the micro-batches of the rank `shift` before it, and notes the results."""
        group, count = self._attempt.group, len(step_batch.micro_batches)
        # All ranks get equally many places, so that each has room for any other's micro-batches.
        padded = -(-count // group.working_size) * group.working_size if shift else count
        shares = group.gather([self._own_places(count), self._own_places(padded)])[: group.working_size]
        moves = {
            place: (rank, number)
            for rank, (_, places) in enumerate(shares)
            for place, number in zip(places, shares[(rank - shift) % len(shares)][0], strict=False)
        }
        if shift:
            numbers = tuple(moves[place][1] if place in moves else 0 for place in range(padded))
            moved = tuple(step_batch.micro_batches[number] for number in numbers)
            step_batch = replace(step_batch, micro_batches=moved, numbers=numbers)
        result = run(step_batch)
        for place, (rank, number) in moves.items():
            loss = result.losses[place]
            # NaN does not equal itself, but its text does.
            found = result.checksums[place], repr(loss.values["loss"]), loss.weight
            computations[number].append(Computation(rank, found))
        return result

    def _own_places(self, count: int) -> list[int]:
        return [slot.number for slot in self.slots(count) if slot.counts]

    def _leave_step(self, wrong: dict[int, int], step: int) -> NoReturn:
        """The ranks that were wrong fail, and the others then recover as they would from any failure."""
        group = self._attempt.group
        if group.rank in wrong:
            raise WrongResult(f"micro-batch {wrong[group.rank]} of step {step}")
        group.gather(None)
        raise AssertionError("That gather cannot succeed, since a rank has left the step.")

    def _stop_auditing(self, number: int, step: int) -> None:
        where = f"The audit of micro-batch {number} of step {step} found that {_NOT_DETERMINISTIC}."
        remedy = "Look for a random generator of its own, the time, the rank, or state that loss() changes."
        if self._runner.job.exact is True:
            raise InputError(f"{where} {remedy} Or set exact to auto.", setting="exact")
        self._share = 0
        self._attempt.warn(f"{where} No rank is to blame, and the run goes on without audits. {remedy}")
        self._attempt.client.send(Caveat(reason=_NOT_DETERMINISTIC))
