"""A replay's result as plain text."""

from collections.abc import Iterator, Sequence

from orchestrator.control.replay_verdict import Mismatch, ReplayResult
from orchestrator.protocol.replay import MicroBatch, ParameterGradient
from orchestrator.reporting.figures import format_number
from orchestrator.reporting.status_view import tabulate

_MATCHES = {
    "fingerprint": "matches the record, bit for bit.",
    "loss": "has exactly the recorded loss. The run has no fingerprint of it to compare.",
    "rounded loss": "has the recorded loss, within rounding.",
    "error": "fails as it did in the run.",
}


def describe_replay(result: ReplayResult) -> Iterator[str]:
    yield from _describe_call(result.micro_batches, result.largest_gradients)
    for number, call in enumerate(result.later_calls, start=2):
        yield f"Backward call {number}, of {call.function}():"
        yield from _describe_call(call.micro_batches, call.largest_gradients, with_samples=False)
    yield from map(str, result.skips)
    yield from filter(None, (result.error, result.non_finite and result.non_finite.text))
    yield from (f"Note: {note}" for note in result.notes)
    if result.mismatch:
        yield from _describe_mismatch(result, result.mismatch)
    elif result.compared_by:
        yield f"Step {result.step} {_MATCHES[result.compared_by]}"
    else:
        yield f"The run has no record of step {result.step} to compare with."


def _describe_call(
    micro_batches: Sequence[MicroBatch], largest: Sequence[ParameterGradient], *, with_samples: bool = True
) -> Iterator[str]:
    rows = [["micro-batch", "loss", "weight", "grad_norm", "samples"]]
    for number, each in enumerate(micro_batches):
        # A stream's samples have long names, so each gets a line.
        names = list(map(str, each.samples))
        first, *others = names if isinstance(each.samples[0], str) else [" ".join(names)]
        rows.append(
            [str(number), format_number(each.loss), f"{each.weight:g}", format_number(each.grad_norm), first]
        )
        rows += [["", "", "", "", name] for name in others if with_samples]
    if micro_batches:
        yield from (*tabulate([row if with_samples else row[:-1] for row in rows]), "")
    if largest:
        gradients = ((format_number(each.norm), each.parameter) for each in largest)
        yield from (*tabulate([("grad_norm", "parameter"), *gradients]), "")


def _describe_mismatch(result: ReplayResult, mismatch: Mismatch) -> Iterator[str]:
    if mismatch.step < result.step:
        yield f"The earlier step {mismatch.step} is the first that does not match the record."
    else:
        yield f"Step {result.step} does not match the record."
    if mismatch.step == result.step and result.compared_by == "error":
        recorded = "failed in it" if mismatch.recorded_loss is None else "completed it"
        replayed = "fails with the error above" if result.error else "completes it"
        yield f"The run {recorded}, and the replay {replayed}."
        return
    if numbers := ", ".join(map(str, mismatch.micro_batches)):
        is_one = len(mismatch.micro_batches) == 1
        yield f"Micro-batch {numbers} differs." if is_one else f"Micro-batches {numbers} differ."
    if mismatch.loss == mismatch.recorded_loss:
        yield "The step's loss is as recorded, so look at its gradients and its LR."
    else:
        loss, recorded = (
            "missing or not finite" if each is None else repr(each)
            for each in (mismatch.loss, mismatch.recorded_loss)
        )
        yield f"The step's loss is {loss}, and the recorded one is {recorded}."
    if mismatch.step < result.step:
        yield f"To see its samples, replay with --step {mismatch.step}."
