"""Tensors described without their data: what they are, and where their bytes lie."""

import math
from typing import Annotated

from pydantic import AfterValidator, NonNegativeInt

from orchestrator.value import Value

# Bytes per element, under safetensors' names.
ITEM_SIZES = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E4M3FNUZ", "F8_E5M2", "F8_E5M2FNUZ", "F8_E8M0"), 1),
    **dict.fromkeys(("U16", "I16", "F16", "BF16"), 2),
    **dict.fromkeys(("U32", "I32", "F32"), 4),
    **dict.fromkeys(("U64", "I64", "F64", "C64"), 8),
}

Shape = tuple[NonNegativeInt, ...]


def _known_dtype(dtype: str) -> str:
    if dtype not in ITEM_SIZES:
        raise ValueError(f"{dtype!r} is not one of {', '.join(ITEM_SIZES)}")
    return dtype


class TensorInfo(Value):
    dtype: Annotated[str, AfterValidator(_known_dtype)]
    shape: Shape

    @property
    def item_size(self) -> int:
        return ITEM_SIZES[self.dtype]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.item_size

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith(("F", "BF"))

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class ModelTensor(TensorInfo):
    """A parameter or buffer. A tied one has several names, of which the first is canonical."""

    names: tuple[str, ...]
    trainable: bool
    is_buffer: bool = False


class Piece(Value):
    """A block of a tensor, stored row-major from byte `offset` of `file`. `start` is its first index."""

    file: str
    offset: NonNegativeInt
    start: Shape
    shape: Shape
    hash: str | None = None


class StoredTensor(TensorInfo):
    """A whole tensor, as the pieces that tile it."""

    pieces: tuple[Piece, ...]


class WeightLocation(Value):
    """Where first weights are, in terms that hold on every node.

    `root` is an absolute folder, a folder's URL or `hf://org/model`; pieces name files within it.
    """

    root: str
    revision: str | None = None  # The hub's commit, so that a branch that moves changes nothing.
    query: str = ""  # A URL's query, which goes after each file's name.


class WeightSource(Value):
    location: WeightLocation
    tensors: dict[str, StoredTensor]
