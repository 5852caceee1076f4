"""A checksum of one micro-batch's gradients, by which ranks compare them without sending them."""

from collections.abc import Mapping
from typing import Self

import torch
import xxhash

_WORDS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Checksum:
    """Adds up each tensor's bits as integers, on its device. Any single wrong element changes that sum."""

    def __init__(self) -> None:
        self._sums: dict[str, torch.Tensor] = {}

    def add(self, gradients: Mapping[str, torch.Tensor | None]) -> Self:
        for name, gradient in gradients.items():
            if gradient is not None:
                dense = gradient.detach().to_dense().resolve_conj()
                real = torch.view_as_real(dense) if dense.is_complex() else dense
                words = real.view(_WORDS[real.element_size()])
                self._sums[name] = words.sum(dtype=words.dtype).long()  # The sum wraps around.
        return self

    def __int__(self) -> int:
        """This waits for the device, so a step calls it after its last pass."""
        names = sorted(self._sums)
        sums = torch.stack([self._sums[name] for name in names]).tolist() if names else []
        return xxhash.xxh3_64_intdigest(repr((names, sums)).encode())
