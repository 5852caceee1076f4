"""Makes what a forward pass changes in the model, such as BatchNorm's statistics, independent of the ranks.

Every micro-batch starts from the values at the start of the step, and the step keeps what micro-batch 0 left.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

import torch
from torch import nn

from orchestrator.model.torch_private import own_buffers

_EMBEDDINGS = nn.Embedding, nn.EmbeddingBag
# Two kinds of buffer do not suffer from seeing only one micro-batch of each step: BatchNorm's moving
# averages, and the vectors of spectral norm, which depend on the weights alone.
_BATCH_NORM_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")
_SPECTRAL_NORM_ENDINGS = ("_u", "_v")


class BufferTracker:
    def __init__(self, model: nn.Module) -> None:
        self._modules = list(model.named_modules())
        self._marked: dict[str, torch.Tensor] = {}
        self._places: dict[str, tuple[nn.Module, str]] = {}
        self._originals: dict[str, torch.Tensor] = {}
        self._reviewed: set[str] = set()

    def mark(self) -> None:
        """Remembers the buffers' present values, which `rewind` goes back to."""
        self._places = dict(self._find())
        marked, self._marked = self._marked, {}
        self._originals = {name: getattr(*place) for name, place in self._places.items()}
        for name, original in self._originals.items():
            live, copy = original.detach(), marked.get(name)
            self._marked[name] = copy.copy_(live) if copy is not None and _alike(live, copy) else live.clone()

    def changes(self) -> dict[str, torch.Tensor]:
        """Returns copies of the buffers that have changed since `mark`."""
        return {
            name: live.detach().clone()
            for name, live, marked in self._pairs()
            if not torch.equal(live, marked)
        }

    def warn_of_lost_updates(self, changed: Iterable[str], warn: Callable[[str], None]) -> None:
        """Warns, once for each buffer, that a step keeps only the first micro-batch's change to it.

        `changed` names the buffers that micro-batch 0 changed in a step of several micro-batches.
        """
        new = [name for name in changed if name not in self._reviewed]
        self._reviewed.update(new)
        if names := [name.removeprefix(".") for name in new if not _is_harmless(*self._places[name])]:
            others = f" and {len(names) - 1} more" * (len(names) > 1)
            warn(
                f"The forward pass changes the buffer {names[0]}{others}. A step keeps only what its first "
                "micro-batch did to a buffer, so a count or a sum misses the other micro-batches. To count "
                'over the whole step, see "Buffers that count" in docs/recipes.md.'
            )

    def blank(self, name: str) -> torch.Tensor:
        return torch.empty_like(self._marked[name])

    def copies(self, names: Collection[str]) -> dict[str, torch.Tensor]:
        """Returns copies of the named buffers as they are now."""
        return {name: live.detach().clone() for name, live, _ in self._pairs() if name in names}

    def rewind(self) -> None:
        self.apply(self._marked)

    def apply(self, values: Mapping[str, torch.Tensor]) -> None:
        for name, live, _ in self._pairs():
            if name in values:
                original = self._originals[name]
                if live is not original:  # What a module assigned may be a view of a weight, or of the batch.
                    setattr(*self._places[name], original)
                # Writing to `data` hides the change from autograd, since a pipeline's backward pass is
                # still to come.
                original.data.copy_(values[name].detach())

    def _pairs(self) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
        """Yields each buffer's name, present tensor and remembered value.

        A buffer that has changed shape is left out. It is a cache, which its module keeps in step with other
        fields.
        """
        for name, marked in self._marked.items():
            # It is looked up anew, since a module may assign another tensor.
            live = getattr(*self._places[name])
            if live is not None and _alike(live, marked):
                yield name, live, marked

    def _find(self) -> Iterator[tuple[str, tuple[nn.Module, str]]]:
        for prefix, module in self._modules:
            for name, buffer in own_buffers(module).items():
                if buffer is not None and is_writable(buffer):
                    yield f"{prefix}.{name}", (module, name)
            if isinstance(module, _EMBEDDINGS) and module.max_norm is not None:
                yield f"{prefix}.weight", (module, "weight")  # It rescales the rows that it looks up.


def is_writable(buffer: torch.Tensor) -> bool:
    """Whether a buffer can be copied into. An expanded tensor cannot, since its elements share memory."""
    return buffer.layout == torch.strided and all(
        stride or size < 2 for size, stride in zip(buffer.shape, buffer.stride(), strict=True)
    )


def _is_harmless(module: nn.Module, name: str) -> bool:
    if name.endswith(_SPECTRAL_NORM_ENDINGS):  # torch's older form keeps `weight_u` beside `weight_orig`.
        return name in _SPECTRAL_NORM_ENDINGS or hasattr(module, f"{name[:-2]}_orig")
    return name in _BATCH_NORM_BUFFERS or (isinstance(module, _EMBEDDINGS) and name == "weight")


def _alike(one: torch.Tensor, other: torch.Tensor) -> bool:
    return (one.shape, one.dtype) == (other.shape, other.dtype)
