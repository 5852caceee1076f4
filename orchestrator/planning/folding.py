"""Tensors in few words: repeated layers share a name, and neighbouring numbers a range."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence

from orchestrator.placement import PlacedTensor, WeightLocation, split_layer


def fold_layers(
    tensors: Iterable[PlacedTensor], likeness: Callable[[PlacedTensor], Hashable]
) -> list[list[PlacedTensor]]:
    """Groups those that have the same likeness, and names that differ only in the layer's number."""
    layers: dict[Hashable, list[PlacedTensor]] = {}
    for tensor in tensors:
        before, number, after = split_layer(tensor.name)
        layers.setdefault((before, bool(number), after, likeness(tensor)), []).append(tensor)
    return list(layers.values())


def folded_name(group: Sequence[PlacedTensor]) -> str:
    if len(group) == 1:
        return group[0].name
    before, _, after = split_layer(group[0].name)
    return f"{before}{{{spell_layers(group)}}}{after}"


def spell_layers(group: Sequence[PlacedTensor]) -> str:
    return spell_numbers(sorted(int(split_layer(tensor.name)[1]) for tensor in group))


def spell_numbers(numbers: Iterable[int]) -> str:
    runs = []
    for _, run in itertools.groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0]):
        first, *others = (number for _, number in run)
        runs.append(f"{first}-{others[-1]}" if others else str(first))
    return ",".join(runs)


def spell_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def spell_indices(taken: Iterable[Sequence[int]], shape: Sequence[int]) -> str:
    """What is taken along each axis, much as Python would slice it."""
    return f"[{','.join(map(_axis, taken, shape))}]"


def spell_source(source: WeightLocation) -> str:
    return source.root + (f"@{source.revision[:7]}" if source.revision else "")


def _axis(taken: Sequence[int], size: int) -> str:
    if isinstance(taken, range):
        return ":" if len(taken) == size else f"{taken.start}:{taken.stop}"
    return f"{len(taken)} of {size}"
