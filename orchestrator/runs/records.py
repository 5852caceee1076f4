"""The records that a run's folder holds, apart from checkpoints and code."""

from typing import Annotated, Literal, NamedTuple

from pydantic import Field, JsonValue

from orchestrator.planning import Pins
from orchestrator.planning.placement_map import PlacementMap
from orchestrator.process import ProcessId
from orchestrator.runs.trend import Trend
from orchestrator.spec import Best, Job
from orchestrator.value import Value

FORMAT = 3

State = Literal["pending", "running", "recovering", "stopped", "succeeded", "failed", "lost"]
Health = Literal["ok", "slow", "starved", "silent", "leaving"]
Row = dict[str, int | float | None]  # One step's metrics. A value that is not finite is None.


class Claim(Value):
    """A controller's lease on the run. It lapses if the status is not renewed within `lease_s`."""

    format: int = FORMAT
    controller: ProcessId
    time: float
    lease_s: float


class RankStatus(Value):
    rank: int
    pid: int
    node: str
    health: Health = "ok"


class WallTime(Value):
    """The seconds for which a controller has owned the run, by what they were spent on."""

    training: float = 0.0
    evaluation: float = 0.0
    startup: float = 0.0  # This includes waiting for capacity, and shutting down.
    checkpoints: float = 0.0  # Only the time for which saving kept the ranks from training.
    recovery: float = 0.0  # From the last step before a failure or a resize, to the next attempt.
    redone: float = 0.0

    @property
    def total(self) -> float:
        return sum(dict(self).values())


class Pace(Value):
    """Some consecutive steps, and how long they took. Evaluation and saves are left out."""

    step: int  # The last of the steps.
    steps: int
    seconds: float
    samples: int
    tokens: float | None  # The loss's weight, where that is not the number of samples.


class Trial(Value):
    """One run of a sweep."""

    name: str
    overrides: dict[str, JsonValue]
    value: float | None  # The sweep's metric at the last rung or at the end. A failed trial has none.
    value_step: int
    step: int
    state: State
    reason: str | None


class Parent(Value):
    """The run from which a fork was made, and the step. That run may have been moved or deleted since."""

    name: str
    path: str
    step: int


class SweepProgress(Value):
    goal: Best
    trials: int
    ended: int  # The trials that will train no further.


class Status(Value):
    """The current state of a run or a sweep. A sweep's `step` and `checkpoint` are sums over its trials."""

    name: str
    path: str
    state: State = "pending"
    reason: str | None = None  # Why the run waits, has fewer ranks than it could use, or has ended.
    step: int = 0
    steps: int | None = None
    loss: float | None = None
    lr: float | None = None
    evaluation: Row = Field(default_factory=dict)
    checkpoint: int | None = None  # The step of the newest checkpoint.
    attempt: int = 0
    restarts: int = 0
    ranks: tuple[RankStatus, ...] = ()
    layout: str | None = None  # The layout of the last attempt.
    most_ranks: int | None = None
    priority: int = 0
    queue_place: int | None = None  # While it waits for room on a cluster: 1 if no other job is ahead of it.
    caveats: tuple[str, ...] = ()  # Why the weights may differ from those of an uninterrupted run.
    time: WallTime = WallTime()
    pace: Pace | None = None  # The pace of the last few seconds.
    seconds_left: float | None = None
    losses: Trend = Trend()
    advice: tuple[str, ...] = ()  # What slows the run, and the setting to try.
    slurm_job: str | None = None  # The id of the run's Slurm job. The client that reads the status adds it.
    parent: Parent | None = None
    sweep: SweepProgress | None = None
    best: Trial | None = None
    trials: tuple[Trial, ...] = ()  # A sweep's trials so far, by number.
    updated_at: float = 0.0

    @property
    def is_live(self) -> bool:
        return self.state in ("pending", "running", "recovering")


class Platform(Value):
    """What must stay the same for the arithmetic to give the same bits."""

    processor: str
    threads: int
    torch: str

    def differences(self, other: "Platform") -> list[str]:
        return [
            f"{name} {getattr(other, name)} instead of {value}"
            for name, value in self
            if value != getattr(other, name)
        ]


class Branch(Value):
    """The checkpoint that an owner continued from."""

    owner: int
    step: int


class Launch(Value):
    """What an owner trains.

    It is written only once the ranks hold valid state, so bad input leaves no record.
    """

    job: Job
    folder: str  # The folder of the job file.
    code: str  # The digest of the code's snapshot.
    # A job that runs a command has none of the fields below.
    pins: Pins | None = None
    hooks: tuple[str, ...] = ()
    train_length: int = 0
    platform: Platform | None = None
    versions: dict[str, str] = Field(default_factory=dict)  # Of Python, and of the imported packages.
    branch: Branch | None = None
    placement: PlacementMap | None = None
    parent_job: Job | None = None  # Only the launch that `fork` writes has it. That launch built nothing.

    @property
    def built_job(self) -> Job:
        """The job from which the recipe was built, and to which the hooks and the other facts belong."""
        return self.parent_job or self.job


class Backup(Value):
    """A second copy of the two records that an owner writes only once, for when either file is lost."""

    claim: Claim
    launch: Launch


class SegmentHashes(Value):
    """Written when an owner ends, so that a reader can detect a segment that is gone or was changed."""

    hashes: dict[Annotated[str, Field(pattern=r"/[0-9]{8,}\.jsonl$")], str]  # By the segment's key.


class Heartbeat(Value):
    """Renews the lease in place of the status, while the status cannot be written."""

    time: float
    state: State
    step: int
    error: str


class Event(Value):
    time: float
    kind: str
    text: str
    level: Literal["detail", "notice", "warning"] = "notice"
    facts: dict[str, JsonValue] = Field(default_factory=dict)


class LogLine(Value):
    time: float
    rank: int | None  # None stands for the controller.
    text: str


class Span(NamedTuple):
    name: str
    # A step's kind is "marker", unless the markers are on its micro-batches.
    kind: Literal["marker", "step", "phase"]
    start_us: int  # Since 1970, by the rank's clock.
    length_us: int
    step: int


class RankSpans(Value):
    attempt: int
    rank: int
    lag_us: int  # The controller's clock when the spans arrived, minus the rank's clock when it sent them.
    spans: tuple[Span, ...]


class Request(Value):
    """What `stop` and `resize` write into the run's folder for the live owner."""

    action: Literal["stop", "resize"]
    ranks: int | None = None
