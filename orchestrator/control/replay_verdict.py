"""Compares what a replay computed with what the run recorded."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from orchestrator.control.replay_runner import StageResult
from orchestrator.errors import RunError
from orchestrator.planning import layout_of
from orchestrator.protocol.replay import (
    BackwardCall,
    MicroBatch,
    NonFinite,
    ParameterGradient,
    ReplayedStep,
)
from orchestrator.runs.fingerprints import differing_micro_batches
from orchestrator.runs.rows import StepRow
from orchestrator.runs.skips import Skip
from orchestrator.spec import compare_jobs
from orchestrator.value import Value

Basis = Literal["fingerprint", "loss", "rounded loss", "error"]

# How far apart, relatively, two losses may be if the additions behind them were made in another order.
_FP32_TOLERANCE, _16_BIT_TOLERANCE = 1e-4, 1e-2


class Mismatch(Value):
    """The first of the replayed steps that does not match its record."""

    step: int
    micro_batches: tuple[int, ...]  # The numbers of those that differ, where the fingerprints tell.
    loss: float | None
    recorded_loss: float | None


class ReplayResult(Value):
    step: int
    match: bool | None  # It is None if the run has no record to compare the step with.
    compared_by: Basis | None
    from_step: int  # The step of the checkpoint that the replay began with, or 0 for the first weights.
    loss: float | None
    error: str | None  # Why the step was refused as not finite.
    # These two describe the step's first backward call, as its metrics do.
    micro_batches: tuple[MicroBatch, ...]
    largest_gradients: tuple[ParameterGradient, ...]
    later_calls: tuple[BackwardCall, ...]
    skips: tuple[Skip, ...]
    mismatch: Mismatch | None
    non_finite: NonFinite | None
    notes: tuple[str, ...]


class Record(NamedTuple):
    rows: Mapping[int, StepRow]  # By step.
    failure: str  # The reason for which the run failed, if it did.


class _Comparison(NamedTuple):
    basis: Basis | None
    mismatch: Mismatch | None


def judge(step: int, from_step: int, results: Sequence[StageResult], record: Record) -> ReplayResult:
    """Raises `RunError` if the replay was refused before it got to `step`."""
    comparisons, losses, tolerance = {}, {}, 0.0
    for result in results:
        if not result.rounds_alike:  # Every later stage inherits the difference.
            is_fp32 = result.stage.request.job.precision == "fp32"
            tolerance = max(tolerance, _FP32_TOLERANCE if is_fp32 else _16_BIT_TOLERANCE)
        for each in result.report.steps:
            comparisons[each.step] = _compare(each, record.rows.get(each.step), tolerance)
            losses[each.step] = each.loss
    report, done = results[-1].report, max(comparisons, default=from_step)
    if report.error and done + 1 < step:
        first = next((each.mismatch.step for each in comparisons.values() if each.mismatch), done + 1)
        raise RunError(
            f"The replay did not get to step {step}. {report.error} It first differs from the record at step "
            f"{first}, so replay that step."
        )
    if report.error or step not in record.rows:
        comparisons[step] = _compare_failure(step, report.error, losses.get(step), record)
    basis = comparisons[step].basis
    mismatch = next((each.mismatch for each in comparisons.values() if each.mismatch), None)
    notes = [*_notes_on_rounding(results, tolerance), *(_suspects(results) if mismatch else ())]
    if basis is None and record.failure and step > max(record.rows, default=0):
        notes.append("The run failed in this step, and the replay does not fail in the same way.")
    first_call = report.calls[0] if report.calls else None
    return ReplayResult(
        step=step,
        match=False if mismatch else True if basis else None,
        compared_by=basis,
        from_step=from_step,
        loss=losses.get(step),
        error=report.error,
        micro_batches=first_call.micro_batches if first_call else (),
        largest_gradients=first_call.largest_gradients if first_call else (),
        later_calls=report.calls[1:],
        skips=() if report.error else report.steps[-1].skips,
        mismatch=mismatch,
        non_finite=report.non_finite,
        notes=tuple(dict.fromkeys(notes)),
    )


def _compare(replayed: ReplayedStep, row: StepRow | None, tolerance: float) -> _Comparison:
    if row is None:
        return _Comparison(None, None)
    recorded = row.values["loss"]
    mismatch = Mismatch(step=replayed.step, micro_batches=(), loss=replayed.loss, recorded_loss=recorded)
    if row.fingerprint and replayed.fingerprint:
        if row.fingerprint == replayed.fingerprint:
            return _Comparison("fingerprint", None)
        if not tolerance:
            numbers = differing_micro_batches(row.fingerprint, replayed.fingerprint, replayed.micro_batches)
            return _Comparison("fingerprint", mismatch.model_copy(update={"micro_batches": tuple(numbers)}))
    if replayed.loss is None or recorded is None:
        is_same = replayed.loss == recorded
    else:
        is_same = math.isclose(replayed.loss, recorded, rel_tol=tolerance)
    return _Comparison("rounded loss" if tolerance else "loss", None if is_same else mismatch)


def _compare_failure(step: int, error: str | None, loss: float | None, record: Record) -> _Comparison:
    """Compares a step that the run or the replay did not complete."""
    row = record.rows.get(step)
    if row is None and error and error in record.failure:
        return _Comparison("error", None)
    if row is None and not re.search(
        f"at step {step}, on sample|At step {step}, .* skipping", record.failure
    ):
        return _Comparison(None, None)
    recorded = row.values["loss"] if row else None
    return _Comparison("error", Mismatch(step=step, micro_batches=(), loss=loss, recorded_loss=recorded))


def _notes_on_rounding(results: Sequence[StageResult], tolerance: float) -> Iterator[str]:
    for result in (each for each in results if not each.rounds_alike):
        then, now = layout_of(result.stage.recorded_jobs[-1]), layout_of(result.stage.request.running_job)
        yield (
            f"The run had the {then.name} layout{_on(result.recorded_ranks)}, and the replay has the "
            f"{now.name} layout{_on({result.ranks})}. The two may round differently, so a step whose bits "
            f"differ still matches if its loss is within {tolerance:.2%} of the record."
        )
    if not layout_of(job := results[-1].stage.request.running_job).same_bits_at_any_size:
        yield (
            f"In the {layout_of(job).name} layout a micro-batch has no gradient norm of its own. "
            "With --in-process it has one."
        )


def _on(ranks: set[int]) -> str:
    return f" on {' and '.join(map(str, sorted(ranks)))} rank{'s' * (ranks != {1})}" if ranks else ""


def _suspects(results: Sequence[StageResult]) -> Iterator[str]:
    """Yields what is known to differ between the run and its replay."""
    for result in results:
        request = result.stage.request
        for _, launch, _ in result.stage.launches:
            if launch.platform and (differences := launch.platform.differences(result.platform)):
                yield f"The replay ran with {', '.join(differences)}, which may change the bits."
            if launch.code != request.code.digest:
                yield "The replay ran the code as it is now, which differs from the run's snapshot."
            if launch.job.parallel.pipeline not in (1, request.running_job.parallel.pipeline):
                yield "Each pipeline stage has its own seed, so dropout differs with other stages."
            for change in compare_jobs(launch.job, request.job):
                if change.effect == "learning":
                    yield f"The replay changed {change}."
