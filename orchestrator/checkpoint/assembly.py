"""Joins the ranks' parts of a save into its manifest."""

from collections.abc import Sequence

from orchestrator.checkpoint.manifest import Manifest, Part


def assemble(parts: Sequence[Part], previous: Manifest | None, time: float) -> Manifest:
    """`parts` are in rank order. Frozen tensors that no rank wrote are where `previous` says."""
    tensors = {key: stored for part in parts for key, stored in part.tensors.items()}
    files = {file: record for part in parts for file, record in part.files.items()}
    frozen = tuple(key for part in parts for key in part.frozen)
    for key in frozen:
        if key not in tensors:
            assert previous is not None
            tensors[key] = previous.tensors[key]
            files.update({piece.file: previous.files[piece.file] for piece in tensors[key].pieces})
    assert parts[0].state is not None
    return Manifest(
        id=parts[0].id, time=time, state=parts[0].state, tensors=tensors, frozen=frozen, files=files
    )


def first_disagreement(parts: Sequence[Part]) -> str | None:
    """Names something that one replica holds differently from rank 0."""
    for part in parts[1:]:
        for key in parts[0].replica | part.replica:
            if parts[0].replica.get(key) != part.replica.get(key):
                return key
    return None
