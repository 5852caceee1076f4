"""Which part of which tensor a rank reads, and which bytes hold it. Pure arithmetic: no torch, no I/O."""

from orchestrator.placement.globs import split_layer
from orchestrator.placement.reads import PieceRead, piece_reads
from orchestrator.placement.resolved import (
    Materialize,
    Omit,
    ResolvedTensorPlacement,
    Selection,
    TensorSelection,
)
from orchestrator.placement.rules import PlacedTensor, place_built, place_loaded
from orchestrator.placement.stored import (
    ModelTensor,
    Piece,
    StoredTensor,
    TensorInfo,
    WeightLocation,
    WeightSource,
)

__all__ = [
    "Materialize",
    "ModelTensor",
    "Omit",
    "Piece",
    "PieceRead",
    "PlacedTensor",
    "ResolvedTensorPlacement",
    "Selection",
    "StoredTensor",
    "TensorInfo",
    "TensorSelection",
    "WeightLocation",
    "WeightSource",
    "piece_reads",
    "place_built",
    "place_loaded",
    "split_layer",
]
