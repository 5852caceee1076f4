"""The job, and its smaller sections."""

import contextlib
import os
import re
import unicodedata
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainSerializer, ValidationInfo, field_validator

from orchestrator.spec.batching import FixedBatching, WrittenBatching
from orchestrator.spec.enums import StepMarkerLocation, TrainingSchedulerBackend
from orchestrator.spec.first_weights import InitFrom
from orchestrator.spec.guard import Guard, StepRange, StepSet
from orchestrator.spec.loggers import Loggers
from orchestrator.spec.optimizer import Optimizer
from orchestrator.spec.parallel import Parallel, check_parallel, refuse_exact_only_settings
from orchestrator.spec.periodic import Checkpointing, Evaluation
from orchestrator.spec.profile import Profile, WrittenProfile
from orchestrator.spec.scalars import (
    Bytes,
    Count,
    Flag,
    Index,
    NonNegative,
    OneOrMore,
    Positive,
    Seconds,
    Text,
    Whole,
    one_of,
    read_choice,
    read_flag,
    read_param,
    read_text,
    read_whole,
)
from orchestrator.spec.schedule import WrittenSchedule
from orchestrator.spec.section import Missing, Section
from orchestrator.spec.slurm import Slurm
from orchestrator.spec.sweep import MOST_TRIALS, Sweep

MOST_RANKS = 65_536
MOST_NAME_BYTES = 200  # File systems allow 255, and a run that is moved aside gets a suffix.

_RankCount = Annotated[int, Field(ge=1, le=MOST_RANKS), BeforeValidator(read_whole)]
_PerRank = Annotated[int, Field(le=4096), BeforeValidator(read_whole)]


class Ranks(Section):
    """The fewest and the most training processes. A single number sets both."""

    shorthands = (_RankCount,)

    min: _RankCount = 1
    max: _RankCount = 1

    @classmethod
    def expand(cls, value: Any) -> Any:
        if isinstance(value, str | int | float):
            return {"min": value, "max": value}
        if value is None:
            return {"min": 1, "max": 1}
        if isinstance(value, Mapping) and value.get("max") is None:
            return {**value, "max": value.get("min") or 1}
        return value

    @field_validator("max")
    @classmethod
    def _at_least_min(cls, value: int, info: ValidationInfo) -> int:
        if value < info.data.get("min", value):
            raise ValueError(f"must be at least ranks.min, which is {info.data['min']}.")
        return value


class Resources(Section):
    """What one rank needs."""

    cpus: Positive = 1.0
    gpus: NonNegative = 0.0
    threads: Annotated[_PerRank, Field(ge=1)] | None = None
    memory: Bytes | None = None
    accelerator: Text | None = None
    custom: dict[Text, Positive] = Field(default_factory=dict)

    @property
    def torch_threads(self) -> int:
        return self.threads or max(1, int(self.cpus))

    @field_validator("cpus", "gpus")
    @classmethod
    def _not_too_fine(cls, value: float) -> float:
        if 0 < value < 1e-4:
            raise ValueError("must be at least 0.0001, the least that Ray counts.")
        return value

    @field_validator("gpus")
    @classmethod
    def _whole_above_one(cls, value: float) -> float:
        if value > 1 and not value.is_integer():
            raise ValueError("must be a whole number, or a share of one GPU such as 0.5.")
        return value


class Data(Section):
    """How each rank loads its samples."""

    workers: Annotated[_PerRank, Field(ge=0)] = 0
    lanes: _RankCount | None = None
    shuffle_buffer: Count | None = None


class Runtime(Section):
    """The packages to install on a cluster, and further files to send with the job."""

    pip: OneOrMore[Text] = ()
    include: OneOrMore[Text] = ()


def read_copy_every(value: object) -> object:
    if str(value).lower() == "auto":
        return "auto"
    with contextlib.suppress(ValueError):
        if (steps := read_whole(value)) >= 1:
            return steps
    raise ValueError("must be auto, or a number of steps from 1 up. To turn copies off, set copies to 0.")


_CopyEvery = Annotated[Literal["auto"] | int, BeforeValidator(read_copy_every), BeforeValidator(read_text)]


class Recovery(Section):
    """When a rank counts as failed, how often the run restarts, and what a split model heals from."""

    max_restarts: Index = 3
    heartbeat_timeout: Seconds = 10.0
    stall_timeout: Seconds = 600.0
    refill_after: Seconds = 600.0
    catch_up_above: Bytes = 256 * 2**20
    stop_grace: Seconds = 30.0
    output_timeout: Seconds | None = None
    copies: Index | None = None
    copy_every: _CopyEvery = "auto"

    @property
    def heartbeat_timeout_s(self) -> float:
        return self.heartbeat_timeout

    @property
    def stall_timeout_s(self) -> float:
        return self.stall_timeout

    @property
    def stop_grace_s(self) -> float:
        return self.stop_grace

    @property
    def output_timeout_s(self) -> float | None:
        return self.output_timeout

    @property
    def refill_after_s(self) -> float:
        return self.refill_after


def read_variable_name(value: object) -> str:
    if not re.fullmatch(r"[^=\s\0]+", str(value)):
        raise ValueError("a variable's name cannot be empty, or hold a space or =.")
    return str(value)


def read_variable(value: object) -> str:
    if not isinstance(value, str | int | float | os.PathLike) or "\0" in str(value):
        raise ValueError('must be text or a number. Write "" for an empty variable.')
    return str(value)


def read_command(value: object) -> object:
    """Reads `command`, which is a line for the shell, or a list of arguments that no shell interprets."""
    words = value if isinstance(value, list | tuple) else [value]
    if value is None:
        return None
    if not all(
        (isinstance(word, str) or (words is value and isinstance(word, int | float)))
        and "\0" not in str(word)
        for word in words
    ):
        raise ValueError("must be a line such as python train.py, or a list of its words.")
    if not words or not str(words[0]).strip():
        raise ValueError("must name a program, as in python train.py.")
    return tuple(map(str, words)) if words is value else str(value)


def read_exact(value: object) -> object:
    try:
        return read_flag(value)
    except ValueError:
        return read_choice(value, ("auto", "true", "false"))


def read_step_marker(value: object) -> StepMarkerLocation:
    try:
        return StepMarkerLocation(int(str(value)) if str(value).isdecimal() else str(value))
    except ValueError:
        return read_choice(value, StepMarkerLocation)


_FOR_RECIPES = (
    *(
        "recipe",
        "params",
        "seed",
        "epochs",
        "steps",
        "batching",
        "data",
        "optimizer",
        "schedule",
        "precision",
    ),
    *("compile", "exact", "init_from", "parallel", "checkpoint", "evaluate", "profile", "loggers", "sweep"),
    *("guard", "skip_steps"),
)

_Command = Annotated[str | tuple[str, ...] | None, BeforeValidator(read_command)]
_Param = Annotated[Any, BeforeValidator(read_param)]
_VariableName = Annotated[str, BeforeValidator(read_variable_name)]
_Variable = Annotated[str, BeforeValidator(read_variable)]
_Backend = Annotated[TrainingSchedulerBackend, one_of(*TrainingSchedulerBackend)]
_Precision = Annotated[Literal["fp32", "bf16", "fp16"], one_of("fp32", "bf16", "fp16")]
_Exact = Annotated[Literal["auto"] | bool, BeforeValidator(read_exact)]
_StepMarker = Annotated[StepMarkerLocation, BeforeValidator(read_step_marker), PlainSerializer(str)]


class Job(Section):
    """What a job file asks for. docs/job-file.md describes every setting."""

    name: Text = Field(description="Name the run, as in name: digits.")
    command: _Command = None
    recipe: Text | None = Field(default=None, validate_default=True)
    params: dict[Text, _Param] = Field(default_factory=dict)
    seed: Index = 0
    epochs: Count | None = None
    steps: Count | None = Field(default=None, validate_default=True)
    backend: _Backend = TrainingSchedulerBackend.PROCESSES
    ranks: Ranks = Field(default_factory=Ranks)
    ranks_per_node: Count | None = None
    resources: Resources = Field(default_factory=Resources)
    priority: Whole = 0
    batching: WrittenBatching = Field(default_factory=FixedBatching)
    data: Data = Field(default_factory=Data)
    optimizer: Optimizer = Field(default_factory=Optimizer)
    schedule: WrittenSchedule | None = None
    precision: _Precision = "fp32"
    compile: Flag = False
    guard: Guard = Field(default_factory=Guard)
    skip_steps: OneOrMore[StepRange] = ()
    exact: _Exact = "auto"
    init_from: InitFrom | None = None
    parallel: Parallel = Field(default_factory=Parallel)
    checkpoint: Checkpointing = Field(default_factory=Checkpointing)
    evaluate: Evaluation = Field(default_factory=Evaluation)
    recovery: Recovery = Field(default_factory=Recovery)
    step_marker: _StepMarker = StepMarkerLocation.ENTRY
    profile: WrittenProfile = None
    loggers: Loggers = ()
    env: dict[_VariableName, _Variable] = Field(default_factory=dict)
    secrets: OneOrMore[_VariableName] = ()
    runtime: Runtime = Field(default_factory=Runtime)
    slurm: Slurm = Field(default_factory=Slurm)
    sweep: Sweep | None = None
    storage: Text = "runs"

    @property
    def skipped_steps(self) -> StepSet:
        return StepSet(self.skip_steps)

    def on_one_rank(self) -> "Job":
        """Returns the job with the whole model on one rank, which can load a checkpoint of any layout."""
        return self.model_copy(update={"parallel": Parallel(), "exact": "auto"})

    @field_validator(*_FOR_RECIPES)
    @classmethod
    def _not_with_a_command(cls, value: Any, info: ValidationInfo) -> Any:
        default = cls.model_fields[str(info.field_name)].get_default(call_default_factory=True)
        if info.data.get("command") and value != default:
            raise ValueError(
                "that is for recipes, and this job has a command, which does that itself. Remove one."
            )
        return value

    @field_validator("step_marker")
    @classmethod
    def _has_a_loop(cls, value: StepMarkerLocation, info: ValidationInfo) -> StepMarkerLocation:
        if info.data.get("command") and value not in (StepMarkerLocation.ENTRY, StepMarkerLocation.NONE):
            raise ValueError("a command has its own loop, which cannot be marked. Use entry or none.")
        return value

    @field_validator("profile")
    @classmethod
    def _starts_within_run(cls, value: Profile | None, info: ValidationInfo) -> Profile | None:
        if value and (steps := info.data.get("steps")) and value.start > steps:
            raise ValueError(
                f"it starts at step {value.start}, and the run has {steps}. Lower profile.start."
            )
        return value

    @field_validator("sweep")
    @classmethod
    def _suits_its_trials(cls, value: Sweep | None, info: ValidationInfo) -> Sweep | None:
        if value and len(f"{info.data.get('name')}-{MOST_TRIALS}".encode()) > MOST_NAME_BYTES:
            raise ValueError("the job's name leaves no room for a trial's number. Shorten it.")
        steps = info.data.get("steps") if value and not value.varies("steps", "epochs") else None
        if steps and value and value.halving and value.halving.min_steps >= steps:
            raise ValueError(
                f"its first rung is at step {value.halving.min_steps}, and a trial ends at step {steps}. "
                "Lower sweep.halving.min_steps."
            )
        return value

    @field_validator("exact")
    @classmethod
    def _suits_ddp(cls, value: Any, info: ValidationInfo) -> Any:
        if value is False:
            refuse_exact_only_settings(info.data)
        return value

    @field_validator("parallel")
    @classmethod
    def _suits_the_job(cls, value: Parallel, info: ValidationInfo) -> Parallel:
        if value.splits_model:
            check_parallel(value, info.data)
        return value

    @field_validator("recovery")
    @classmethod
    def _timeouts_apply(cls, value: Recovery, info: ValidationInfo) -> Recovery:
        if info.data.get("command") and value.stall_timeout != Recovery().stall_timeout:
            raise ValueError(
                "a command reports no steps, so stall_timeout cannot apply. Use output_timeout instead."
            )
        if info.data.get("command") and (value.copies or value.copy_every != "auto"):
            raise ValueError("copies and copy_every are for recipes. A command keeps its own state.")
        if info.data.get("recipe") and value.output_timeout is not None:
            raise ValueError("output_timeout is for commands. For a recipe, use stall_timeout instead.")
        if info.data.get("recipe") and value.stop_grace != Recovery().stop_grace:
            raise ValueError(
                "stop_grace is for commands. A recipe gets as long as its save takes. Remove it."
            )
        return value

    @field_validator("ranks_per_node")
    @classmethod
    def _fills_whole_nodes(cls, value: int | None, info: ValidationInfo) -> int | None:
        if value and (ranks := info.data.get("ranks")) and (ranks.min % value or ranks.max % value):
            raise ValueError(f"must divide ranks, which is {ranks.min if ranks.min % value else ranks.max}.")
        return value

    @field_validator("secrets")
    @classmethod
    def _not_saved(cls, value: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        if both := next((name for name in value if name in info.data.get("env", ())), None):
            raise ValueError(f"{both} is also under env, which is saved with the run. Remove it there.")
        return value

    @field_validator("name")
    @classmethod
    def _one_path_segment(cls, value: str) -> str:
        value = unicodedata.normalize("NFC", value)
        if not re.fullmatch(r"\w[\w.+=@-]*", value):
            raise ValueError(
                "must suit a folder: a letter or digit first, then no spaces and no signs other than _.-+=@"
            )
        if len(value.encode()) > MOST_NAME_BYTES:
            raise ValueError(f"must suit a folder: at most {MOST_NAME_BYTES} bytes.")
        return value

    @field_validator("recipe")
    @classmethod
    def _names_a_class(cls, value: str | None, info: ValidationInfo) -> str | None:
        if value is None:
            if info.data.get("command", True) is None:
                raise Missing("Name the recipe's class, as in recipe: recipe.py:Digits, or give a command.")
            return None
        where, _, name = value.rpartition(":")
        if not where or not all(part.isidentifier() for part in name.split(".")):
            raise ValueError("must be file.py:Class or package.module:Class.")
        return value

    @field_validator("steps")
    @classmethod
    def _one_length(cls, value: int | None, info: ValidationInfo) -> int | None:
        if value is not None and info.data.get("epochs") is not None:
            raise ValueError(f"epochs is also given, as {info.data['epochs']}. Keep one of them.")
        if value is None and info.data.get("epochs", True) is None and info.data.get("command", True) is None:
            raise Missing("Say how long to train, as in steps: 300 or epochs: 3.")
        return value
