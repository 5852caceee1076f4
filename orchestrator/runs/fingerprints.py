"""A step's fingerprint: a short hash of what the step computed, which is the same in every exact layout.

It is the hash of the whole step, a colon, and a shorter hash of each micro-batch's loss in the step's first
backward pass. Those tell where two steps differ. In a step of many micro-batches, neighbours share one.
"""

from collections.abc import Sequence

import xxhash

_MOST_PARTS = 64
_STEP_DIGITS, _PART_DIGITS = 12, 4

WeightedLoss = tuple[float, float]  # A micro-batch's loss and its weight.


class Fingerprint:
    def __init__(self) -> None:
        self._hash = xxhash.xxh3_64()
        self._parts = ""

    def add_backward(self, losses: Sequence[WeightedLoss], mean: float | None, norm: float) -> None:
        # The text of a float has all of its bits, and is the same for every NaN.
        texts = [f"{loss!r} {float(weight)!r}," for loss, weight in losses]
        self._hash.update(f"{''.join(texts)} {mean!r} {norm!r};".encode())
        self._parts = self._parts or "".join(
            xxhash.xxh32_hexdigest("".join(texts[part.start : part.stop]).encode())[:_PART_DIGITS]
            for part in _cut(len(texts))
        )

    def add_update(self, lr: float | None, *, is_skipped: bool) -> None:
        self._hash.update(f"{lr!r} {is_skipped};".encode())

    def __str__(self) -> str:
        return f"{self._hash.hexdigest()[:_STEP_DIGITS]}:{self._parts}"


def differing_micro_batches(one: str, other: str, count: int) -> list[int]:
    """Returns the micro-batches whose losses differ between two fingerprints of a step of `count`.

    Micro-batches that share a hash are returned together. If the two steps were cut differently, all are.
    """
    ours, theirs = (each.partition(":")[2] for each in (one, other))
    if len(ours) != len(theirs):
        return list(range(count))
    starts = range(0, len(ours), _PART_DIGITS)
    return [
        number
        for start, part in zip(starts, _cut(count), strict=False)
        if ours[start : start + _PART_DIGITS] != theirs[start : start + _PART_DIGITS]
        for number in part
    ]


def _cut(count: int) -> list[range]:
    parts = min(count, _MOST_PARTS)
    return [range(count * part // parts, count * (part + 1) // parts) for part in range(parts)]
