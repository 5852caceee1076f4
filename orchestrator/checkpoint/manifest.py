"""The manifest says what a checkpoint holds and where. A checkpoint exists once its manifest does."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple, Self

import xxhash
from pydantic import Field, JsonValue, NonNegativeInt, ValidationError
from pydantic_core import from_json

from orchestrator.batching import Position
from orchestrator.checkpoint.tensorfile import Bytes
from orchestrator.checkpoint.validation import check_file, check_tensor, check_tree
from orchestrator.errors import InputError, RunError
from orchestrator.placement import Piece, Region, StoredTensor
from orchestrator.spec.records import SavedRecord
from orchestrator.value import Value

FORMAT = 3
FOLDER = "checkpoints"
MOST_MANIFEST_BYTES = 2 * 2**30

# This matches every key that a save writes, and the store's drafts of them. No other key is ever deleted.
_NUMBER = r"(?:0|[1-9][0-9]{0,18})"
_OWN_KEY = re.compile(
    rf"{FOLDER}/(?P<frozen>frozen/)?step-(?P<step>[0-9]{{8}}|[1-9][0-9]{{8,18}})"
    rf"-(?P<owner>{_NUMBER})\.(?P<attempt>{_NUMBER})"
    rf"(?(frozen)-|/)(?:rank-{_NUMBER}\.safetensors|(?<=/)manifest\.json)(?:\.\w+\.draft)?"
)


class Damaged(Exception):
    """A checkpoint's files are missing, or differ from what was written."""


def digest(data: Bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def piece_name(key: str, piece: Piece | Region) -> str:
    return f"{key}@{piece.start}{piece.shape}"


class SaveId(NamedTuple):
    """Names a save, and sorts oldest first.

    With the owner and the attempt in each file's name, a writer that is late cannot touch another save.
    """

    step: int
    owner: int
    attempt: int

    @classmethod
    def of_key(cls, key: str) -> Self | None:
        match = _OWN_KEY.fullmatch(key)
        return cls(*map(int, match.group(*cls._fields))) if match else None

    @property
    def folder(self) -> str:
        return f"{FOLDER}/{self._name}"

    @property
    def manifest_key(self) -> str:
        return f"{self.folder}/manifest.json"

    def file(self, rank: int, *, frozen: bool) -> str:
        """Names a rank's file. Frozen tensors lie outside the save's folder, as later saves use them."""
        prefix = f"{FOLDER}/frozen/{self._name}-" if frozen else f"{self.folder}/"
        return f"{prefix}rank-{rank}.safetensors"

    @property
    def _name(self) -> str:
        return f"step-{self.step:08d}-{self.owner}.{self.attempt}"


class LossScale(Value):
    scale: float = 2.0**16
    clean_steps: int = 0


class BestScore(Value):
    """Until an evaluation gives a finite value, `value` is None and `step` is 0."""

    metric: str
    value: float | None
    step: int
    misses: int = 0  # The number of evaluations since then, none of which was better.


class GuardState(Value):
    """What `guard` remembers of the recent steps."""

    norms: dict[str, tuple[float, ...]] = Field(default_factory=dict)  # By the step's backward pass.
    non_finite_in_a_row: int = 0


class Progress(Value):
    """The training loop's own state. It holds no random generator, since every seed derives from the step."""

    step: int = 0
    position: Position
    schedule: tuple[SavedRecord, ...] = ()
    loss_scale: LossScale = LossScale()
    evaluated_step: int = 0
    best: BestScore | None = None
    guard: GuardState = Field(GuardState(), exclude_if=lambda value: value == GuardState())


class MemoryLayout(Value):
    """How a tensor lay in memory when it was saved."""

    strides: tuple[NonNegativeInt, ...]
    storage: str | None = None  # Views of the same memory all name the key of the first of them.
    offset_bytes: NonNegativeInt = 0  # It counts from the aligned start of that memory.
    on_host: bool = False  # Whether a rank with a GPU kept the tensor on the CPU.


class State(Value):
    """All of the saved state except the bytes of its tensors."""

    progress: Progress
    # The state of the model, the optimizers and the recipe, with each tensor replaced by its key.
    tree: dict[str, JsonValue]
    weights: dict[str, str]  # The key for each name in the model's state_dict. Tied names share one.
    layouts: dict[str, MemoryLayout] = Field(default_factory=dict)  # A contiguous tensor has none.


class FileRecord(Value):
    """A file's size and header. Together with the hashes of its pieces, this covers every byte of it."""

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
        """Returns the manifest's bytes. It raises `RunError` if those could not be read back."""
        unsaved = f"Step {self.id.step} was not saved"
        if problem := self._first_problem():
            raise RunError(f"{unsaved}: its manifest {problem}. Check that the ranks build the same state.")
        try:  # The parser limits the depth, and the state lies one level down.
            from_json(f"[{self.state.model_dump_json()}]")
        except ValueError:
            raise RunError(f"{unsaved}: its state is nested too deeply. Flatten extra_state().") from None
        fields = json.loads(self.model_dump_json())
        data = json.dumps(fields | {"hash": digest(json.dumps(fields).encode())}).encode()
        if len(data) > MOST_MANIFEST_BYTES:
            raise RunError(
                f"{unsaved}: its manifest takes {len(data):,} bytes, and may take {MOST_MANIFEST_BYTES:,}. "
                "Keep long lists in extra_state() as tensors, or shard over fewer ranks."
            )
        return data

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
        if type(fields.get("format")) is not int or fields["format"] < 1:
            raise Damaged("its manifest names no format")
        if fields["format"] > FORMAT:
            raise InputError(
                f"A checkpoint is in format {fields['format']}, and this version reads up to {FORMAT}. "
                "Upgrade orchestrator."
            )
        try:
            manifest = cls.model_validate_json(text)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            raise Damaged(f"its manifest cannot be read at {place!r:.200} ({first['msg']:.200})") from None
        if problem := manifest._first_problem():
            raise Damaged(f"its manifest {problem}")
        return manifest

    def _first_problem(self) -> str | None:
        return next(filter(None, self._problems()), None)

    def _problems(self) -> Iterator[str | None]:
        """Checks the content, since a correct hash does not prove that a save wrote the manifest."""
        progress = self.state.progress
        if progress.step != self.id.step:
            yield f"is for step {self.id.step}, and has the state of step {progress.step}"
        if min(progress.position.epoch, progress.position.offset) < 0:
            yield "has a place before the start of the data"
        for file, record in self.files.items():
            if not (SaveId.of_key(file) and file.endswith(".safetensors")):
                yield f"points to {file!r:.200}, which is not a checkpoint's file"
            yield check_file(file, record.header_size, record.size)
        data_in = {file: range(record.header_size, record.size) for file, record in self.files.items()}
        for key, stored in self.tensors.items():
            yield check_tensor(key, stored, data_in)
        for key in (*self.frozen, *self.state.weights.values()):
            if key not in self.tensors:
                yield f"names the tensor {key!r:.200}, and does not have it"
        for key, layout in self.state.layouts.items():
            if key not in self.tensors or len(layout.strides) != len(self.tensors[key].shape):
                yield f"has strides that fit no tensor {key!r:.200}"
        yield check_tree(self.state.tree)


class Part(Value):
    """What one rank wrote of a save."""

    id: SaveId
    rank: int
    state: State | None  # Only the first rank of each pipeline stage sends it.
    tensors: dict[str, StoredTensor]  # Each has only the piece that this rank wrote.
    frozen: tuple[str, ...]  # The keys of the frozen tensors that this rank is responsible for.
    unchanged: dict[str, Region]  # The frozen pieces that were not written, since the last save has them.
    files: dict[str, FileRecord]
    replica: dict[str, str]  # The hash of each piece, on which all ranks that hold it should agree.
    non_finite: tuple[str, ...]
