"""Grouping samples by length. A micro-batch costs its count times its longest, as it does once padded."""

from collections.abc import Iterable, Iterator, Sequence


def pack_similar(lengths: Sequence[int], max_tokens: int) -> list[list[int]]:
    """Groups of places in `lengths`, longest first, each within the budget."""
    groups: list[list[int]] = []
    longest = padding = 0
    # Where lengths thin out, filling the budget would fill it mostly with padding.
    max_padding = max_tokens // 20
    for place in sorted(range(len(lengths)), key=lambda place: -lengths[place]):
        padding += longest - lengths[place]
        if groups and (len(groups[-1]) + 1) * longest <= max_tokens and padding <= max_padding:
            groups[-1].append(place)
        else:
            groups.append([place])
            longest, padding = lengths[place], 0
    return groups


def pack_in_order(lengths: Iterable[int], max_tokens: int) -> Iterator[tuple[int, ...]]:
    """Runs of consecutive places in `lengths`, each as long as the budget allows."""
    run: list[int] = []
    longest = 0
    for place, length in enumerate(lengths):
        longest = max(longest, length)
        if run and (len(run) + 1) * longest > max_tokens:
            yield tuple(run)
            run, longest = [], length
        run.append(place)
    if run:
        yield tuple(run)
