"""Writes one file of a save, straight from the caller's buffers."""

from collections.abc import Mapping

from orchestrator.checkpoint.manifest import FileRecord, digest
from orchestrator.checkpoint.tensorfile import encode_header
from orchestrator.placement import Piece, StoredTensor, TensorInfo
from orchestrator.store import Store


def write_file(
    store: Store, file: str, tensors: Mapping[str, tuple[TensorInfo, memoryview]], hashes: Mapping[str, str]
) -> tuple[dict[str, StoredTensor], FileRecord]:
    # Widest elements first, so that each tensor lies aligned for readers that map the file.
    infos = dict(
        sorted(((key, info) for key, (info, _) in tensors.items()), key=lambda item: -item[1].item_size)
    )
    header, offsets = encode_header(infos)
    store.put(file, [header, *(tensors[key][1] for key in infos)])
    stored = {
        key: StoredTensor(
            dtype=info.dtype,
            shape=info.shape,
            pieces=(
                Piece(
                    file=file,
                    offset=offsets[key],
                    start=(0,) * len(info.shape),
                    shape=info.shape,
                    hash=hashes[key],
                ),
            ),
        )
        for key, info in infos.items()
    }
    size = len(header) + sum(info.nbytes for info in infos.values())
    return stored, FileRecord(size=size, header_size=len(header), header_hash=digest(header))
