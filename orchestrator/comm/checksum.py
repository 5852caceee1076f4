"""A checksum of some tensors, by which ranks compare them without sending them."""

from collections.abc import Mapping
from functools import cache
from typing import Self

import torch
import xxhash

from orchestrator.checkpoint.tensors import hash_tensor

_CHUNK_WORDS = 2**20


class Checksum:
    """It depends on the tensors' names and values, and not on their strides or the order of adding them."""

    def __init__(self) -> None:
        self._parts: list[tuple[str, str | torch.Tensor]] = []

    def add(self, tensors: Mapping[str, torch.Tensor | None]) -> Self:
        for name, tensor in tensors.items():
            if tensor is not None:
                dense = tensor.detach().to_dense()
                self._parts.append((name, hash_tensor(dense) if dense.is_cpu else weighted_sums(dense)))
        return self

    def __int__(self) -> int:
        """This waits for the device, so a step calls it after its last pass."""
        texts = (f"{name} {part if isinstance(part, str) else part.tolist()}" for name, part in self._parts)
        return xxhash.xxh3_64_intdigest(ascii(sorted(texts)).encode())


def weighted_sums(tensor: torch.Tensor) -> torch.Tensor:
    """Hashes a tensor on its own device, since copying it to the host would take far longer.

    Each word of its bits is multiplied by an odd number that depends on its place, and the sums wrap around.
    """
    data = tensor.resolve_conj().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
    words = data.view(torch.int32) if len(data) % 4 == 0 else data
    weights = _weights(tensor.device)
    return torch.stack([(chunk * weights[: len(chunk)]).sum() for chunk in words.split(_CHUNK_WORDS)])


@cache
def _weights(device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return (torch.randint(2**63 - 1, (_CHUNK_WORDS,), generator=generator, device="cpu") | 1).to(device)
