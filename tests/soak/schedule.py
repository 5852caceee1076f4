"""Plans the faults of one part. The plan is a pure function of the part's workload and seed."""

import random
from dataclasses import dataclass
from itertools import cycle, islice

from orchestrator.planning import layout_of
from orchestrator.protocol.faults import Fault

# The first so many faults spare the controller and rank 0, so that both live long enough to show a leak.
SPARING_FAULTS = 45

_OUTAGE_KINDS = ("storage fails", "disk full")
_OUTAGES = ("brief", "with a rank killed", "lasting", "brief", "with all ranks killed")
# How often each kind comes in one part, and the variants that take turns.
KINDS = {
    "rank killed": (16, ("",)),
    "several ranks killed": (3, ("",)),
    "rank frozen": (4, ("",)),
    "rank sent SIGTERM": (6, ("",)),
    "rank raises": (6, ("",)),
    "resize": (4, ("",)),
    "controller killed": (4, ("at any time", "commit", "manifest", "prune")),
    "controller frozen": (2, ("woken", "woken", "taken over", "woken")),
    "controller stopped": (3, ("SIGTERM", "SIGINT", "request", "SIGUSR1")),
    "node killed": (2, ("with a spare", "with no spare")),
    "node drained": (2, ("with a spare", "with no spare")),
    "network between ranks cut": (2, ("brief", "lasting")),
    "network between ranks reset": (2, ("",)),
    "network between ranks slowed": (2, ("",)),
    "network to the controller cut": (2, ("brief", "lasting")),
    "network to the controller reset": (2, ("one rank", "one rank", "all ranks")),
    "network to the controller slowed": (2, ("",)),
    "storage fails": (4, _OUTAGES),
    "storage delayed": (4, ("slow", "silent")),
    "disk full": (4, _OUTAGES),
}
_RANK_ACTIONS = {
    "rank killed": "kill",
    "several ranks killed": "kill",
    "rank frozen": "freeze",
    "rank sent SIGTERM": "terminate",
    "rank raises": "raise",
    "resize": "resize",
}
_PASS_PHASES = ("forward", "reduce", "update")


@dataclass(frozen=True)
class PlannedFault:
    """Counts as one fault, even if it takes several of the product's `Fault`s, or a kill besides."""

    kind: str
    variant: str
    step: int
    steps: int  # How many steps the run may take while the fault is in force.
    rank: int
    chance: float  # It is between 0 and 1, and decides the details, such as the moment within a step.
    injected: tuple[Fault, ...]

    @property
    def is_external(self):
        """Whether the soak has to act. Otherwise the product's own fault injection does it all."""
        return self.kind not in _RANK_ACTIONS

    @property
    def kept_step(self):
        """During half of the outages that pass, the job wants a checkpoint of one step to be kept."""
        is_passing = self.kind in _OUTAGE_KINDS and self.variant != "lasting"
        return self.step + 2 if is_passing and int(1000 * self.chance) % 2 else None

    @property
    def end(self):
        """The step at which the next fault may come."""
        return self.step + self.steps + 2 + 2 * self.is_external

    def __str__(self):
        if not self.is_external:
            return f"{self.kind}: {', '.join(map(str, self.injected))}"
        return f"{self.kind}{f' ({self.variant})' * bool(self.variant)} at step {self.step}, rank {self.rank}"


def plan(part):
    rng, job = random.Random(str(part)), part.job
    drawn = _draw_kinds(rng, part)
    rng.shuffle(drawn)
    sparing = [n for n, each in enumerate(drawn) if _can_spare(*each, job)][:SPARING_FAULTS]
    order = sparing + rng.sample(
        [n for n in range(len(drawn)) if n not in sparing], len(drawn) - len(sparing)
    )
    faults, step = [], 4
    for n in order:
        victims = range(n in sparing, job.ranks.max)
        faults.append(_plan_one(rng, part, *drawn[n], step, victims))
        step = faults[-1].end
    return faults


def _draw_kinds(rng, part):
    drawn = []
    for kind, (count, variants) in KINDS.items():
        if kind == "resize" and not layout_of(part.job).same_bits_at_any_size:
            kind = "rank killed"
        elif kind == "disk full" and part.is_on_s3:
            kind = "storage fails"
        first = rng.randrange(len(variants))
        drawn += [(kind, variant) for variant in islice(cycle(variants), first, first + count)]
    return drawn


def _can_spare(kind, variant, job):
    if kind == "several ranks killed":
        return job.ranks.max > 2
    ends_the_launch = kind in _OUTAGE_KINDS and variant == "lasting"
    return not (kind.startswith(("controller", "node")) or "all ranks" in variant or ends_the_launch)


def _plan_one(rng, part, kind, variant, step, victims):
    rank = rng.choice(victims)
    if kind in _RANK_ACTIONS:
        steps, injected = 4, list(_rank_faults(rng, part, kind, step, rank, victims))
        wait_at = step + steps
    else:
        steps = 24 if variant == "lasting" and not kind.startswith("network") else 8
        is_in_a_save = variant in ("commit", "manifest", "prune")
        injected = [Fault(action="kill", step=step + 2, phase=variant)] if is_in_a_save else []
        wait_at = step + steps + 2
    if kind != "resize":  # A resize waits by itself.
        injected.append(Fault(action="wait_for_all_workers", step=wait_at))
    return PlannedFault(kind, variant, step, steps, rank, rng.random(), tuple(injected))


def _rank_faults(rng, part, kind, step, rank, victims):
    job, action = part.job, _RANK_ACTIONS[kind]
    ranks, parallel = job.ranks.max, job.parallel
    call = rng.randrange(4) if part.workload == "own_step" else 0
    if kind == "resize":
        yield Fault(action="resize", step=step, resize_to=rng.choice([1, 2, 4]))
        yield Fault(action="resize", step=step + 4, resize_to=ranks)
    elif kind == "several ranks killed":
        several = tuple(sorted(rng.sample(victims, rng.randint(2, len(victims)))))
        yield Fault(action="kill", step=step, phase=rng.choice(["reduce", "update"]), rank=several, call=call)
    else:
        phase = rng.choice(_PASS_PHASES if action == "raise" else _phases(job))
        if phase == "heal":  # It takes a first death to bring healing about.
            yield Fault(action="kill", step=step, phase="reduce", rank=ranks - 1)
        elif phase == "evaluate" and parallel.ranks_per_copy > 1:  # Only one rank gets the results.
            phase, rank = ("evaluate", ranks - 1) if parallel.tensor == 1 else ("between", rank)
        is_in_a_call = phase in (*_PASS_PHASES, "exchange")
        yield Fault(action=action, step=step, phase=phase, rank=rank, call=call * is_in_a_call)


def _phases(job):
    phases = [*_PASS_PHASES, "stage", "write", "written", "heal", "between"]
    phases += ["evaluate"] * (job.evaluate.every is not None) + ["copy"] * job.parallel.splits_model
    return phases + ["exchange"] * layout_of(job).same_bits_at_any_size
