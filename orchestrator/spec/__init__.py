"""The job file as frozen models. Nothing here imports torch or Ray."""

from orchestrator.spec.batching import (
    AdaptiveBatching,
    Batching,
    DynamicBatching,
    FixedBatching,
    MicroBatching,
    NoBatching,
)
from orchestrator.spec.changes import Change, compare_jobs
from orchestrator.spec.enums import MlBatchingKind, StepMarkerLocation, TrainingSchedulerBackend
from orchestrator.spec.first_weights import InitFrom, Rule
from orchestrator.spec.guard import Guard
from orchestrator.spec.job import MOST_RANKS, Data, Job, Ranks, Recovery, Resources, Runtime
from orchestrator.spec.loading import JobFile, amend_job, load_job
from orchestrator.spec.loggers import Logger, MlflowLogger, TensorBoardLogger, WandbLogger
from orchestrator.spec.optimizer import Optimizer
from orchestrator.spec.overrides import Overrides
from orchestrator.spec.parallel import Parallel
from orchestrator.spec.periodic import Best, Checkpointing, Evaluation, Interval
from orchestrator.spec.profile import Profile
from orchestrator.spec.records import LrSchedulerRecordItem
from orchestrator.spec.schedule import (
    ComposedSchedule,
    ConstantSchedule,
    CosineSchedule,
    ExponentialSchedule,
    LinearSchedule,
    NoamSchedule,
    PlateauSchedule,
    Schedule,
)

__all__ = [
    "MOST_RANKS",
    "AdaptiveBatching",
    "Batching",
    "Best",
    "Change",
    "Checkpointing",
    "ComposedSchedule",
    "ConstantSchedule",
    "CosineSchedule",
    "Data",
    "DynamicBatching",
    "Evaluation",
    "ExponentialSchedule",
    "FixedBatching",
    "Guard",
    "InitFrom",
    "Interval",
    "Job",
    "JobFile",
    "LinearSchedule",
    "Logger",
    "LrSchedulerRecordItem",
    "MicroBatching",
    "MlBatchingKind",
    "MlflowLogger",
    "NoBatching",
    "NoamSchedule",
    "Optimizer",
    "Overrides",
    "Parallel",
    "PlateauSchedule",
    "Profile",
    "Ranks",
    "Recovery",
    "Resources",
    "Rule",
    "Runtime",
    "Schedule",
    "StepMarkerLocation",
    "TensorBoardLogger",
    "TrainingSchedulerBackend",
    "WandbLogger",
    "amend_job",
    "compare_jobs",
    "load_job",
]
