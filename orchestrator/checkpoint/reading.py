"""Reads a checkpoint, and checks every byte that it reads."""

import math

from orchestrator.checkpoint.manifest import Damaged, Manifest, SaveId, digest
from orchestrator.checkpoint.tensorfile import Bytes, read_placed
from orchestrator.placement import Materialize
from orchestrator.store import Store


def read_manifest(store: Store, save: SaveId) -> Manifest:
    try:
        return Manifest.decode(store.get(save.manifest_key))
    except FileNotFoundError:
        raise Damaged("its manifest is missing") from None


def find_damage(store: Store, save: SaveId) -> str | None:
    """Reads all of a checkpoint, and says what is wrong with it."""
    try:
        reader = CheckpointReader(store, save)
        for key in reader.manifest.tensors:
            reader.read(key)
    except Damaged as error:
        return str(error)
    return None


class CheckpointReader:
    """Raises `Damaged` as soon as anything differs from the manifest."""

    def __init__(self, store: Store, save: SaveId) -> None:
        self._store = store
        self.manifest = read_manifest(store, save)
        for file, record in self.manifest.files.items():
            if len(self._get(file, record.size - 1, record.size + 1)) != 1:
                raise Damaged(f"{file} no longer has its {record.size:,} bytes")
            if digest(self._get(file, 0, record.header_size)) != record.header_hash:
                raise Damaged(f"the header of {file} does not match its hash")

    def read(self, key: str) -> Bytes:
        stored = self.manifest.tensors[key]
        hashes = {
            (piece.file, piece.offset, piece.offset + math.prod(piece.shape) * stored.item_size): piece.hash
            for piece in stored.pieces
        }

        def read_piece(file: str, start: int, stop: int) -> bytes:
            data = self._get(file, start, stop)
            if digest(data) != hashes[file, start, stop]:
                raise Damaged(f"{key} in {file} does not match its hash")
            return data

        return read_placed(stored, Materialize(), read_piece)

    def _get(self, file: str, start: int, stop: int) -> bytes:
        try:
            return self._store.get_range(file, start, stop)
        except FileNotFoundError:
            raise Damaged(f"{file} is missing") from None
