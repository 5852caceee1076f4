"""The `guard` section and `skip_steps`: what a run leaves out, and how it checks its own results."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Literal

from pydantic import BeforeValidator

from orchestrator.spec.scalars import NO, Index, one_of, read_number, read_whole, refuse_comma
from orchestrator.spec.section import Section

RANGE_SIGN = r"\s*(?:-|\u2013|\.\.|to)\s*"


def read_spike(value: object) -> float | None:
    if value is None or str(value).lower() in (*NO, "0"):
        return None
    refuse_comma(value)
    with suppress(ValueError):
        if (factor := read_number(value)) > 1:
            return factor
    raise ValueError("must be off, or a number above 1. With 10, a spike is ten times the recent median.")


def read_share(value: object) -> float:
    if str(value).lower() in NO:
        return 0.0
    refuse_comma(value)
    with suppress(ValueError):
        if 0 <= (share := read_number(value)) <= 1:
            return share
    raise ValueError("must be a share of the steps from 0 to 1, such as 0.01 for one step in a hundred.")


def read_step_range(value: object) -> int | str:
    """Returns a step as a number, and a range as "first-last"."""
    if isinstance(value, str) and "," in value:
        raise ValueError("a step takes no comma. Write thousands as 41_300, and several steps as [7, 9].")
    ends = value if isinstance(value, list | tuple) else re.split(RANGE_SIGN, str(value).strip())
    if len(ends) not in (1, 2) or not all(re.fullmatch(r"\d[\d_.e]*", str(end)) for end in ends):
        raise ValueError("must be a step such as 120, or a range such as 120-130.")
    first, last = read_whole(ends[0]), read_whole(ends[-1])
    if first < 1:
        raise ValueError("steps count from 1.")
    if last < first:
        raise ValueError(f"a range starts with its lower step. Write {last}-{first}.")
    return first if first == last else f"{first}-{last}"


StepRange = Annotated[int | str, BeforeValidator(read_step_range)]


class StepSet:
    """The steps that some ranges cover. A range includes both of its ends."""

    def __init__(self, ranges: Iterable[int | str]) -> None:
        self._ends = [list(map(int, str(each).split("-"))) for each in ranges]

    def __contains__(self, step: int) -> bool:
        return any(ends[0] <= step <= ends[-1] for ends in self._ends)

    def first_not_in(self, other: "StepSet") -> int | None:
        # Such a step either starts one of these ranges, or follows one of the other's.
        steps = [ends[0] for ends in self._ends] + [ends[-1] + 1 for ends in other._ends]
        return min((step for step in steps if step in self and step not in other), default=None)


class Guard(Section):
    """What a run does about bad samples, bad gradients and hardware that computes wrongly."""

    bad_samples: Index = 0
    non_finite: Annotated[Literal["fail", "skip"], one_of("fail", "skip")] = "fail"
    spike: Annotated[float | None, BeforeValidator(read_spike)] = None
    audit: Annotated[float, BeforeValidator(read_share)] = 0.0
