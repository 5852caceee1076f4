"""Chooses the faults of a drill, and compares its two runs. `api/drill.py` runs them."""

import random
from collections.abc import Mapping, Sequence

from orchestrator.protocol.faults import Fault, RankPhase
from orchestrator.runs.rows import StepRow
from orchestrator.value import Value

LEAST_STEPS = 16  # Three steps for each of the five faults, and one before the first.

Hashes = Mapping[int, Mapping[str, str]]  # The hash of each tensor, by step and then by name.


class Outage(Value):
    fault: str
    seconds: float  # The time from the fault until the run had done a new step.


class Difference(Value):
    step: int
    tensor: str | None = None
    metric: str | None = None  # Set if the weights agree, but other state that the recipe keeps does not.
    # The last fault before the difference. None means that even runs without faults differ.
    after: str | None


class DrillResult(Value):
    steps: int
    match: bool
    outages: tuple[Outage, ...]
    difference: Difference | None
    notes: tuple[str, ...]


def choose_faults(seed: int, steps: int, ranks: int, resize_to: int | None) -> list[Fault]:
    """Returns two kills, a freeze and a stop in an order that the seed decides, and then the resize.

    A short run would be over before a replacement had started, so the run waits for each replacement.
    """
    rng, slot = random.Random(seed), (steps - 1) // 5
    starts = [2 + slot * n + rng.randrange(slot - 2) for n in range(5)]
    *others, stop_at = rng.sample(starts[:4], 4)
    phases: list[RankPhase] = ["forward", "reduce", "update"]
    rng.shuffle(phases)
    victims = [0, rng.randrange(ranks), ranks - 1]
    faults = [Fault(action="stop", step=stop_at)]
    for n, (step, phase, rank) in enumerate(zip(others, phases, victims, strict=True)):
        faults.append(Fault(action="freeze" if n == 1 else "kill", step=step, phase=phase, rank=rank))
        faults.append(Fault(action="wait_for_all_workers", step=step + 1))
    if resize_to:
        faults.append(Fault(action="resize", step=starts[4], resize_to=resize_to))
    return sorted(faults, key=lambda fault: fault.step)


def first_difference(
    weights: tuple[Hashes, Hashes], rows: tuple[Sequence[StepRow], Sequence[StepRow]], fired: Sequence[Fault]
) -> Difference | None:
    def after(step: int) -> str | None:
        earlier = [f for f in fired if f.action != "wait_for_all_workers" and f.step + f.pauses <= step]
        return str(earlier[-1]) if earlier else None

    for step, hashes in sorted(weights[0].items()):
        for name, digest in hashes.items():
            if weights[1].get(step, {}).get(name) != digest:
                return Difference(step=step, tensor=name, after=after(step))
    for step, (one, other) in enumerate(zip(*rows, strict=True), start=1):
        for name in one.values | other.values:
            if one.values.get(name) != other.values.get(name):
                return Difference(step=step, metric=name, after=after(step))
        if one.fingerprint != other.fingerprint:
            return Difference(step=step, metric="the fingerprint", after=after(step))
    return None
