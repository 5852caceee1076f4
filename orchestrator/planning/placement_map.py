"""Which ranks hold and read which tensors, folded until it is small enough to keep with every launch."""

from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.placement import PlacedTensor, Region
from orchestrator.planning.folding import (
    fold_layers,
    folded_name,
    spell_indices,
    spell_layers,
    spell_shape,
    spell_source,
)
from orchestrator.planning.memory import Memory, mesh_of
from orchestrator.planning.plan import Plan, describe_layout
from orchestrator.value import Value

_MOST_SINGLE_RANKS = 8


class Holders(Value):
    """Neighbouring ranks, with the figures of the first. No other holds more."""

    first: int
    count: int
    memory: Memory
    bytes_read: int


class Holding(NamedTuple):
    """What one rank has of a folded tensor."""

    layers: str  # Empty if it has them all.
    part: str  # Of each layer: "all", a single rank's slice, or the shape of several ranks' largest.
    bytes_held: int
    bytes_read: int


class FoldedTensor(NamedTuple):
    name: str
    dtype: str
    shape: str
    holdings: tuple[Holding | None, ...]  # One for each of the map's `holders`.


class PlacementMap(Value):
    layout: str
    source: str | None
    holders: tuple[Holders, ...]
    tensors: tuple[FoldedTensor, ...]


def map_placement(plan: Plan, world_size: int) -> PlacementMap:
    """A few ranks that split the model are told apart. Otherwise those of a stage go together."""
    is_detailed = plan.job.parallel.splits_model and world_size <= _MOST_SINGLE_RANKS
    count = 1 if is_detailed else world_size // mesh_of(plan.job, world_size).pipeline
    parts = [plan.for_rank(rank, world_size) for rank in range(0, world_size, count)]
    named = [{tensor.name: tensor for tensor in part.tensors if tensor.held} for part in parts]
    built = {tensor.names[0]: tensor for tensor in plan.inventory.tensors}

    def likeness(tensor: PlacedTensor) -> tuple[object, ...]:
        cut = plan.spreads[tensor.name].model_copy(update={"stages": ()}) if tensor.held else None
        return tensor.info, tensor.held, cut, tensor.held and built[tensor.name].dtype

    def holding(group: Sequence[PlacedTensor], tensors: dict[str, PlacedTensor]) -> Holding | None:
        own = [tensors[tensor.name] for tensor in group if tensor.name in tensors]
        if not own or not (held := own[0].held) or not held.numel:
            return None
        whole = built[own[0].name]
        return Holding(
            layers=spell_layers(own) if len(own) < len(group) else "",
            part=_spell_part(held, whole.shape, is_alone=count == 1),
            bytes_held=held.numel * whole.item_size * len(own),
            bytes_read=sum(tensor.nbytes for tensor in own) if plan.source else 0,
        )

    def fold(group: Sequence[PlacedTensor]) -> FoldedTensor:
        info = built[group[0].name] if group[0].held else group[0].info
        holdings = tuple(holding(group, tensors) if group[0].held else None for tensors in named)
        return FoldedTensor(folded_name(group), info.dtype, spell_shape(info.shape), holdings)

    return PlacementMap(
        layout=describe_layout(plan.job, world_size),
        source=spell_source(plan.source) if plan.source else None,
        holders=tuple(
            Holders(first=part.rank, count=count, memory=part.memory, bytes_read=part.bytes_read)
            for part in parts
        ),
        tensors=tuple(map(fold, fold_layers(plan.tensors, likeness))),
    )


def _spell_part(held: Region, shape: Sequence[int], *, is_alone: bool) -> str:
    if held.shape == tuple(shape):
        return "all"
    if is_alone:
        return spell_indices((range(axis.start, axis.stop) for axis in held.slices), shape)
    return spell_shape(held.shape)
