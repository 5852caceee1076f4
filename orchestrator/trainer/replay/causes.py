"""Decides, from the traces of a step's passes, where a value that is not finite came from."""

import math
from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

from orchestrator.protocol.replay import BackwardCall, NonFinite


class Sighting(NamedTuple):
    """A field of the batch, or a module's output, that holds `value`."""

    place: Literal["input", "module"]
    name: str
    value: str  # It is "nan", "inf" or "-inf".
    kind: str = ""  # The module's class.
    parameter: str = ""  # One of the module's own parameters that is not finite.


FINITE = Sighting("module", "", "")  # It stands for one or more modules in a row whose outputs are finite.

Trace = list[Sighting]  # The inputs come first, and then the modules in the order in which they returned.


def explain_call(
    call: BackwardCall, traces: Mapping[int, Trace], norms: Mapping[str, float], loss_scale: float
) -> NonFinite:
    """Explains a backward call whose loss or gradient is not finite. `norms` are those of the parameters."""
    counted = {number: each for number, each in enumerate(call.micro_batches) if each.weight}
    bad_losses = [number for number, each in counted.items() if not math.isfinite(each.loss or 0)]
    bad_norms = [number for number, each in counted.items() if not math.isfinite(each.grad_norm or 0)]
    bad = bad_losses or bad_norms
    if not traces:
        text = "A pipeline's modules cannot be traced. Add --in-process to find the first that is not finite."
        return NonFinite(micro_batch=next(iter(bad), None), source="unknown", module=None, text=text)
    # What a micro-batch with a finite loss and gradient has too, such as a mask, is no cause.
    healthy = counted.keys() - {*bad_losses, *bad_norms} if bad else ()
    usual = {each for number in healthy for each in traces[number]}
    for number in bad[:1] or counted:
        if found := _explain_pass(number, traces[number], usual, is_loss_finite=not bad_losses):
            return found
    if bad_losses:
        text = (
            f"In micro-batch {bad[0]} the loss is {counted[bad[0]].loss}, though no input and no module's "
            "output explains it. Either the outputs are so large that it overflows, or the cause is in what "
            f"{call.function}() computes outside the model's modules."
        )
        return NonFinite(micro_batch=bad[0], source="loss", module=None, text=text)
    where = f"In micro-batch {bad[0]} only the gradient" if bad else "Only the gradient"
    text = f"{where} is not finite. The inputs, the modules' outputs and the loss are finite."
    if names := [name for name, norm in norms.items() if not math.isfinite(norm)]:
        text += f" The last of the model's parameters with such a gradient is {names[-1]}."
    if loss_scale > 1:
        text += f" The loss was scaled by {loss_scale:g} for fp16, so this may be an ordinary overflow."
    return NonFinite(micro_batch=next(iter(bad), None), source="gradient", module=None, text=text)


def explain_whole_loss(traces: Mapping[int, Trace]) -> NonFinite:
    """Explains a loss of `backward_whole` that is not finite, from the traces of its `encode`."""
    for number, trace in traces.items():
        if found := _explain_pass(number, trace, (), is_loss_finite=False):
            return found
    text = "The loss over the whole step is not finite, though the inputs and the encoded rows are finite."
    return NonFinite(micro_batch=None, source="loss", module=None, text=text)


def _explain_pass(
    number: int, trace: Trace, usual: Collection[Sighting], *, is_loss_finite: bool
) -> NonFinite | None:
    trace = [each for each in trace if each == FINITE or each not in usual]
    causes = [
        each
        for place, each in enumerate(trace)
        if each != FINITE and (each.value != "-inf" or not (is_loss_finite or _is_mask(trace[place:])))
    ]
    if not causes:
        return None
    first, module = causes[0], next((each for each in causes if each.place == "module"), None)
    sentences = []
    if first.place == "input":
        sentences.append(f"The input was already not finite: {first.name} holds {first.value}.")
    if module:
        name = f"{module.name or 'the model itself'} ({module.kind})"
        sentences.append(
            f"The first module whose output is not finite is {name}, which gives {module.value}."
        )
        if module.parameter:
            sentences.append(f"Its parameter {module.parameter} is not finite.")
    if masks := [each.name or "the model" for each in trace[: trace.index(first)] if each != FINITE]:
        sentences.append(f"Before that, {masks[-1]} has -inf, which was taken for a mask.")
    text = " ".join([f"Micro-batch {number} is the first that is not finite.", *sentences])
    return NonFinite(
        micro_batch=number, source=first.place, module=module.name if module else None, text=text
    )


def _is_mask(trace: Trace) -> bool:
    """Whether the -inf at the start of `trace` is followed by a finite output before any NaN or inf."""
    return next((each for each in trace if each.value != "-inf"), None) == FINITE
