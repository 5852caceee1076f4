"""The manifest says what a checkpoint holds and where. A checkpoint exists once its manifest does."""

import json
import re
from typing import NamedTuple, Self

import xxhash
from pydantic import JsonValue

from orchestrator.batching import Position
from orchestrator.checkpoint.tensorfile import Bytes
from orchestrator.errors import InputError
from orchestrator.placement import Piece, Region, StoredTensor
from orchestrator.spec import LrSchedulerRecordItem
from orchestrator.value import Value

FORMAT = 1
FOLDER = "checkpoints"

# Every key that a save writes, and the store's drafts of them. Nothing else is ever deleted.
_OWN_KEY = re.compile(
    rf"{FOLDER}/(?:frozen/)?step-(\d+)-(\d+)\.(\d+)[/-](?:manifest\.json|rank-\d+\.safetensors)(?:\.\w+\.draft)?"
)


class Damaged(Exception):
    """A checkpoint is not what was written."""


def digest(data: Bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def piece_name(key: str, piece: Piece | Region) -> str:
    return f"{key}@{piece.start}{piece.shape}"


class SaveId(NamedTuple):
    """Sorts oldest first. The owner and the attempt keep a late writer out of any other save's files."""

    step: int
    owner: int
    attempt: int

    @classmethod
    def of_key(cls, key: str) -> Self | None:
        match = _OWN_KEY.fullmatch(key)
        return cls(*map(int, match.groups())) if match else None

    @property
    def folder(self) -> str:
        return f"{FOLDER}/{self._name}"

    @property
    def manifest_key(self) -> str:
        return f"{self.folder}/manifest.json"

    def file(self, rank: int, *, frozen: bool) -> str:
        """Frozen tensors lie outside the folder, because later checkpoints go on using them."""
        prefix = f"{FOLDER}/frozen/{self._name}-" if frozen else f"{self.folder}/"
        return f"{prefix}rank-{rank}.safetensors"

    @property
    def _name(self) -> str:
        return f"step-{self.step:08d}-{self.owner}.{self.attempt}"


class LossScale(Value):
    scale: float = 2.0**16
    clean_steps: int = 0


class BestScore(Value):
    metric: str
    value: float
    step: int
    misses: int = 0  # Evaluations since, none of them better.


class Progress(Value):
    """The training loop's own state. No generator is in it: every seed derives from the step."""

    step: int = 0
    position: Position
    schedule: tuple[LrSchedulerRecordItem, ...] = ()
    loss_scale: LossScale = LossScale()
    evaluated_step: int = 0
    best: BestScore | None = None


class State(Value):
    """Everything but the tensors' bytes."""

    progress: Progress
    tree: dict[
        str, JsonValue
    ]  # The model's, optimizers' and recipe's state, with tensors replaced by their keys.
    weights: dict[str, str]  # The key for each name in the model's state_dict. Tied names share one.


class FileRecord(Value):
    """With the hash of each piece, this covers every byte of a file."""

    size: int
    header_size: int
    header_hash: str


class Manifest(Value):
    format: int = FORMAT
    id: SaveId
    time: float
    state: State
    tensors: dict[str, StoredTensor]
    frozen: tuple[str, ...]  # The tensors that a later checkpoint may point to, if they have not changed.
    files: dict[str, FileRecord]

    @property
    def is_best(self) -> bool:
        """Whether it had the best evaluation so far when it was saved."""
        best = self.state.progress.best
        return best is not None and best.step == self.id.step

    @property
    def frozen_pieces(self) -> dict[str, Piece]:
        return {piece_name(key, piece): piece for key in self.frozen for piece in self.tensors[key].pieces}

    def encode(self) -> bytes:
        fields = json.loads(self.model_dump_json())
        return json.dumps(fields | {"hash": digest(json.dumps(fields).encode())}).encode()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        try:
            fields = dict(json.loads(data))
            claimed = fields.pop("hash", None)
            text = json.dumps(fields)
        except (ValueError, TypeError, RecursionError):
            raise Damaged("its manifest cannot be read") from None
        if claimed != digest(text.encode()):
            raise Damaged("its manifest does not match its hash")
        if fields["format"] > FORMAT:
            raise InputError(
                f"A checkpoint is in format {fields['format']}, and this version reads up to {FORMAT}. "
                "Upgrade orchestrator."
            )
        return cls.model_validate_json(text)


class Part(Value):
    """What one rank wrote of a save."""

    id: SaveId
    rank: int
    state: State | None  # From the first rank of each stage.
    tensors: dict[str, StoredTensor]  # Each with the one piece that this rank wrote.
    frozen: tuple[str, ...]  # Of this rank's share.
    unchanged: dict[str, Region]  # The frozen pieces that the last save has.
    files: dict[str, FileRecord]
    replica: dict[str, str]  # By piece, hashes that all who hold it should agree on.
    non_finite: tuple[str, ...]
