"""The messages between a worker and its controller. Each is one line of JSON, and all share one socket."""

from typing import ClassVar, Literal, NamedTuple

from pydantic import Field, JsonValue

from orchestrator.checkpoint.manifest import Part, SaveId
from orchestrator.planning import Inventory, Pins, RankPlan
from orchestrator.process import ProcessId
from orchestrator.protocol.faults import Fault
from orchestrator.protocol.replay import ReplayTask
from orchestrator.runs.code import Code
from orchestrator.runs.media import MediaKind
from orchestrator.runs.records import Claim, Platform, Row, Span
from orchestrator.runs.rows import EvaluationRow, StepRow, parse_row
from orchestrator.runs.skips import Skip
from orchestrator.spec import Job
from orchestrator.value import Value

# A connection begins with the token, the worker's number and the connection's purpose, padded to this length.
GREETING_BYTES = 96
RETRY_AFTER_S = 2.0  # A save that failed is tried again after this long.


class WorkerConfig(Value):
    """What a backend gives a new worker, so that the worker can connect to its controller."""

    host: str
    port: int
    token: str
    worker: int
    heartbeat_every_s: float
    controller_timeout_s: (
        float  # How long the controller's machine may be unreachable before the worker leaves.
    )
    own_process: bool = True


class Address(NamedTuple):
    """Where a worker serves the copies of the state that it holds."""

    host: str
    port: int


class Message(Value):
    _kinds: ClassVar[dict[bytes, type["Message"]]] = {}

    def __init_subclass__(cls) -> None:
        Message._kinds[cls.__name__.encode()] = cls

    def encode(self) -> bytes:
        return f"{type(self).__name__} {self.model_dump_json()}\n".encode()

    @staticmethod
    def decode(line: bytes) -> "Message":
        kind, _, fields = line.partition(b" ")
        return Message._kinds[kind].model_validate_json(fields)


# Orders from the controller. A worker carries them out one after another, and a new order ends the one
# before.


class StorageCheck(Value):
    """Something that the controller sees in the run's folder, and that a worker must see too."""

    run_url: str
    owner: int
    claim: Claim
    must_write: bool


class Build(Message):
    """Orders the worker to build the recipe, and to answer with `BuildResult`."""

    job: Job
    folder: str
    code: Code
    storage_check: StorageCheck | None  # It is None if there is no run, as for `plan`.
    secrets: dict[str, str] = Field(repr=False)
    splits: int
    pins: Pins | None = None  # Those of the launch that this one continues.
    known_hooks: tuple[str, ...] | None = None  # The hooks that it found, if the recipe is still the same.
    rank: int = 0  # The recipe sees this rank and this world size until the first attempt.
    world_size: int = 1
    joins_late: bool = False  # Whether other workers have been training already.
    copies_outputs: bool = False  # Whether `context.output_dir` is a copy, so that the run's stays as it is.


class Prepare(Message):
    """Orders the worker to load the first weights, make the optimizers, and answer with `Ready`."""

    plan: RankPlan | None  # With None, the worker puts that work off until an attempt's order has a plan.
    horizon: int
    pins: Pins | None = None  # What the run has fixed about its data.
    # The user changed the schedule on purpose, so the saved records do not describe it.
    schedule_changed: bool = False
    code_hash: str = ""  # The worker fills this in from its snapshot of the code.


class Train(Message):
    """Orders the worker to train as one rank of an attempt."""

    owner: int
    attempt: int
    rank: int
    world_size: int
    checkpoint: SaveId | None  # The newest good checkpoint.
    frozen: dict[str, str]  # The hashes of that checkpoint's frozen pieces.
    faults: tuple[Fault, ...]
    trace_weights: bool
    only_to_save: bool  # If True, the ranks save and then pause, without taking a step.
    save_at: int | None = None  # A step to save, because an error spoiled its state the last time.
    stop_at: int | None = None  # A step at which to save, evaluate and pause, unless the run ends first.
    may_catch_up: bool = False  # Whether ranks that lack the state may get it while the others train on.
    # It is set in torch's layouts, where a rank's part of the model is new with each attempt.
    plan: RankPlan | None = None
    copies: int = 0  # How many other ranks keep a copy of each rank's part.
    node: str = ""  # This worker's node.
    # The workers that hold copies and are no ranks of the attempt. Only rank 0 is told of them.
    donors: tuple[Address, ...] = ()


class Donate(Message):
    """Orders a worker that is no rank of an attempt to leave the last one, and only to serve its copies."""

    attempt: int


class CheckpointTask(Value):
    action: Literal["evaluate", "predict", "export", "replay"]
    split: str = "eval"
    directory: str | None = None
    replay: ReplayTask | None = None


class RunCheckpointTask(Message):
    """Orders the worker to carry out a task with a checkpoint, as one rank of an attempt."""

    task: CheckpointTask
    checkpoint: SaveId | None  # Only a replay may have none, and then starts from the first weights.
    attempt: int
    rank: int
    world_size: int
    plan: RankPlan | None = None


class Execute(Message):
    """Orders the worker to run the job's command with these variables, and to answer with `Exited`.

    A `Pause` during this order asks the script to end.
    """

    variables: dict[str, str]


# Signals from the controller. They take effect within the current order.


class Ping(Message):
    recorded: int  # The controller has all metrics before this step, or all predictions before this batch.


class Save(Message):
    """Asks for a save at the next step boundary.

    It goes to rank 0, which tells the other ranks within the step.
    """


class Pause(Message):
    """Asks the ranks to end the attempt at the next step boundary. Like `Save`, it goes to rank 0."""

    save: bool


class SaveResult(Message):
    """Tells a rank that the save in flight has been committed, or given up."""

    step: int
    is_committed: bool
    is_pending: bool = False  # Its files are written, and it will be committed once the store is back.
    lost_a_file: bool = False  # A file that the save needed was deleted, so saving again at once will work.
    frozen: dict[str, str]


class ShowStack(Message):
    """Asks the worker to print the stack of its main thread."""


class Rendezvous(Message):
    """Keys that ranks publish to find each other. The controller passes them on to the whole attempt."""

    attempt: int
    values: dict[str, bytes]


# Messages from a worker.


class Hello(Message):
    process: ProcessId
    node: str  # The backend's name for the worker's node.
    spool: str  # The path of the file that takes the worker's output.


class WorkerHeartbeat(Message):
    doing: Literal["working", "waiting for peers", "waiting for data", "idle"]
    for_s: float  # The seconds since the worker began doing that, or last made progress.
    warm: bool  # It is False until the worker has done this kind of work once.


class OutputLines(Message):
    lines: tuple[str, ...]
    offset: int  # The position in the spool up to which output has now been sent.


class BuildResult(Message):
    inventory: Inventory
    platform: Platform
    device_bytes: int
    caveats: tuple[str, ...]
    node_bytes: int | None = None  # The host memory of the worker's node.
    versions: dict[str, str] = Field(default_factory=dict)


class Ready(Message):
    copies_at: Address | None = None  # It is None if the layout needs no copies.


class RendezvousOffer(Message):
    """The address, port and GPUs that a worker can use in the next attempt of a command."""

    address: str
    port: int
    gpus: tuple[str, ...]


class ScriptWroteOutput(Message):
    """The script has written more output. It is sent only if the job has a `recovery.output_timeout`."""


class Exited(Message):
    status: int


class Started(Message):
    """Rank 0 sends this once the group has formed and all ranks hold the same state."""

    attempt: int
    step: int
    source: Literal["first weights", "checkpoint", "memory"]
    catching_up: int = 0  # This many ranks, the last ones, hold no state until `CaughtUp`.


class CaughtUp(Message):
    """Rank 0 sends this once the ranks that were catching up hold the state too."""

    attempt: int
    step: int


class Media(Value):
    """A text in UTF-8 or an image as PNG, which the recipe has logged."""

    kind: MediaKind
    data: bytes


class StepMetrics(Message):
    attempt: int
    values: Row
    media: dict[str, Media] = Field(default_factory=dict)  # By name.
    fingerprint: str | None = None
    skips: tuple[Skip, ...] = ()
    seconds: float | None = None  # How long the step took. It is None for an attempt's first step.
    # The seconds that evaluation and checkpoints have taken since the previous row, by phase.
    pauses: dict[str, float] = Field(default_factory=dict)
    weights: dict[str, str] | None = None  # Each tensor's hash, if the attempt traces them.

    @property
    def row(self) -> StepRow | EvaluationRow:
        return parse_row(self.values)


class PhaseTimings(Message):
    """Where the rank's time has gone since its last such message."""

    attempt: int
    rank: int
    steps: int
    passes: int
    seconds: dict[str, float]  # The seconds spent in each phase.
    spans: tuple[Span, ...]
    sent_us: int


class SaveReport(Message):
    id: SaveId
    part: Part | None
    error: str | None = None

    @property
    def attempt(self) -> int:
        return self.id.attempt


class Paused(Message):
    attempt: int
    step: int
    finished: str | None  # If there is nothing left to train, this says why.
    pauses: dict[str, float]  # As in `StepMetrics`, since the last row.
    is_at_stop: bool = False
    evaluation: Row | None = None  # The one at `Train.stop_at`, if the job has none of its own there.


class GroupFailed(Message):
    """The process group has failed, but this rank's own state is sound."""

    attempt: int
    error: str


class CheckpointUnreadable(Message):
    attempt: int
    checkpoint: SaveId
    reason: str


class Caveat(Message):
    """A reason why the run may not end on the same bits as an uninterrupted run."""

    reason: str


class Warn(Message):
    """Something that the user should know, and that does not endanger the run's bits as a `Caveat` does."""

    text: str


class StopSignalReceived(Message):
    """The worker got SIGTERM, or another signal that asks it to end."""

    signal: str


class FaultFired(Message):
    fault: Fault


class Failed(Message):
    """Reports an error. It is the worker's last message, unless `stays_to_save` is set.

    Errors of the kinds `input` and `fatal` would come back on any retry.
    """

    kind: Literal["input", "fatal", "exception"]
    summary: str
    attempt: int = 0
    step: int | None = None
    traceback: str = ""
    hint: str = ""
    setting: str | None = None
    is_outside: bool = False  # The error is about files, the network or imports, and not about a setting.
    # The worker's state is that of a whole step, and the worker waits for an order to save it.
    stays_to_save: bool = False
    # The error came in a hook that may change the state, and no checkpoint holds `step`.
    has_lost_unsaved_steps: bool = False
    got_wrong: str | None = None  # What the rank computed wrongly, if an audit has outvoted it.


class Predicted(Message):
    batch: int
    lines: tuple[str, ...]


class Finished(Message):
    """The checkpoint task is done."""

    result: JsonValue = None
