"""Audits a step: each micro-batch is computed on two ranks, and their losses and gradients are compared.

An audit needs nothing of a layout but checksums. It runs the layout's own passes on a step whose
micro-batches have been moved to the next rank, and drops that sum.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import NoReturn, TypeVar

from orchestrator.batching import StepBatch
from orchestrator.comm.attempt import Attempt
from orchestrator.comm.checksum import Checksum
from orchestrator.errors import InputError, ReplicasDiffer, RunError, WrongResult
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

Result = TypeVar("Result")
Work = Callable[[StepBatch], tuple[Result, Sequence[Hashable]]]
"""All ranks run it together. Beside its result, it gives each what was found for every micro-batch."""

# The further rounds after a disagreement. One would give a majority. The others let a recipe that is only
# sometimes random show that on other ranks too, before a rank is blamed.
_SHIFTS, _SHIFTS_FOR_TWO = (2, 1, 0, 2, 1, 0, 2), (1, 0, 1, 0, 1, 0)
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
        if not self.audits(steps_done + 1):
            return self._passes.sum_gradients(step_batch, steps_done, function, loss_scale)
        with_checksums = function._replace(wants_checksums=True)

        def work(moved: StepBatch) -> tuple[GradientResult, Sequence[Hashable]]:
            self._runner.drop_gradients()
            self._runner.buffers.rewind()
            result = self._passes.sum_gradients(moved, steps_done, with_checksums, loss_scale)
            # NaN does not equal itself, but its text does.
            losses = [(repr(loss.values["loss"]), loss.weight) for loss in result.losses]
            return result, list(zip(result.checksums, losses, strict=True))

        return self.audit(work, step_batch, steps_done + 1)

    def audits(self, step: int) -> bool:
        return is_audited(step, self._share)

    def audit(self, work: Work[Result], step_batch: StepBatch, step: int) -> Result:
        """Returns the result of `work` on the step as it is, once other ranks have found the same."""
        ranks = self._attempt.group.working_size
        computations: list[list[Computation]] = [[] for _ in step_batch.micro_batches]
        compute = partial(self._compute, work, step_batch, computations)
        compute(shift=1)
        result = compute(shift=0)  # This comes last, so that its gradient stays in the parameters.
        if all_agree(computations):
            return result
        for shift in _SHIFTS_FOR_TWO if ranks == 2 else _SHIFTS:
            compute(shift=shift)
        match decide(computations, ranks):
            case WrongRanks(micro_batches):
                self._leave_step(micro_batches, step)
            case Tie(number):
                self._refuse_tie(number, step)
            case NotDeterministic(number):
                self._stop_auditing(number, step)
        return work(step_batch)[0]

    def _compute(
        self, work: Work[Result], step_batch: StepBatch, computations: list[list[Computation]], *, shift: int
    ) -> Result:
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
        result, found = work(step_batch)
        for place, (rank, number) in moves.items():
            computations[number].append(Computation(rank, found[place]))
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

    def _refuse_tie(self, number: int, step: int) -> NoReturn:
        problem = f"At step {step}, the two ranks disagree on micro-batch {number}"
        if not self._runner.job.parallel.splits_model:
            weights = self._attempt.group.gather(int(Checksum().add(self._runner.parameters)))
            if weights[0] != weights[1]:
                raise ReplicasDiffer(
                    f"{problem}, and their weights differ. It is not known whose are right, so neither is "
                    "saved. Resume on three or more ranks, so that a third can decide the next time."
                )
        raise RunError(
            f"{problem}, and each repeats its own result. Either one computes wrongly, or the recipe depends "
            "on the rank. No update was made. Resume on three or more ranks, so that a third can decide."
        )

    def _stop_auditing(self, number: int, step: int) -> None:
        where = f"The audit of micro-batch {number} of step {step} found that {_NOT_DETERMINISTIC}."
        remedy = "Look for a random generator of its own, the time, the rank, or state that loss() changes."
        if self._attempt.group.working_size == 1:
            remedy += " On a single rank, hardware that errs often would look the same."
        if self._runner.job.exact is True:
            raise InputError(f"{where} {remedy} Or set exact to auto.", setting="exact")
        self._share = 0
        self._attempt.warn(f"{where} No rank is to blame, and the run goes on without audits. {remedy}")
        self._attempt.client.send(Caveat(reason=_NOT_DETERMINISTIC))
