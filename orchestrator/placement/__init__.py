"""Which part of which tensor a rank reads, and which bytes hold it. Pure arithmetic: no torch, no I/O."""

from orchestrator.placement.globs import matching, split_layer
from orchestrator.placement.mesh import Coordinates, Mesh, Region, Spread
from orchestrator.placement.reads import PieceRead, piece_reads
from orchestrator.placement.resolved import (
    Materialize,
    Omit,
    Placement,
    ResolvedTensorPlacement,
    Selection,
    TensorSelection,
)
from orchestrator.placement.rules import PlacedTensor, place_built, place_loaded
from orchestrator.placement.spreading import ModelCuts, enclosing, spread_model, stage_blocks
from orchestrator.placement.stored import (
    ModelTensor,
    Piece,
    StoredTensor,
    TensorInfo,
    WeightLocation,
    WeightSource,
)

__all__ = [
    "Coordinates",
    "Materialize",
    "Mesh",
    "ModelCuts",
    "ModelTensor",
    "Omit",
    "Piece",
    "PieceRead",
    "PlacedTensor",
    "Placement",
    "Region",
    "ResolvedTensorPlacement",
    "Selection",
    "Spread",
    "StoredTensor",
    "TensorInfo",
    "TensorSelection",
    "WeightLocation",
    "WeightSource",
    "enclosing",
    "matching",
    "piece_reads",
    "place_built",
    "place_loaded",
    "split_layer",
    "spread_model",
    "stage_blocks",
]
