"""Which steps are audited, and what follows from computations that disagree."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple


class Computation(NamedTuple):
    """What one rank found for one micro-batch."""

    rank: int
    result: Hashable


@dataclass(frozen=True)
class WrongRanks:
    micro_batches: dict[int, int]  # For each rank that was outvoted, the first micro-batch that it got wrong.


@dataclass(frozen=True)
class Tie:
    """There are only two ranks, and each repeats a result of its own."""

    micro_batch: int


@dataclass(frozen=True)
class NotDeterministic:
    micro_batch: int


def is_audited(step: int, share: float) -> bool:
    """Spreads the audits evenly. The first step has one, so a recipe that cannot be audited shows at once."""
    exact = Fraction(str(share))
    return math.ceil(step * exact) > math.ceil((step - 1) * exact)


def all_agree(computations: Sequence[Sequence[Computation]]) -> bool:
    return all(len({each.result for each in of_one}) == 1 for of_one in computations)


def decide(computations: Sequence[Sequence[Computation]], ranks: int) -> WrongRanks | Tie | NotDeterministic:
    """Takes three or more computations of each micro-batch, of which some disagree."""
    wrong: dict[int, int] = {}
    ties, outvoted = [], 0
    for number, of_one in enumerate(computations):
        (majority, votes), *others = Counter(each.result for each in of_one).most_common()
        if others and others[0][1] == votes:
            if len(set(of_one)) != 2:
                return NotDeterministic(number)
            ties.append(number)
        else:
            wrong = {each.rank: number for each in of_one if each.result != majority} | wrong
            outvoted += len(of_one) - votes
    # Hardware does not fail on most ranks at once. A single rank is blamed only for a single wrong result.
    if len(wrong) > ranks // 2 if ranks > 1 else outvoted > 1:
        return NotDeterministic(min(wrong.values()))
    return WrongRanks(wrong) if wrong else Tie(ties[0])
