"""Trains PyTorch models on Ray. What a run learns does not depend on what happened to it.

The names here are the public ones. Each loads on first use, so that a quick command stays quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orchestrator.api.diff import diff
    from orchestrator.api.drill import drill
    from orchestrator.api.inference import evaluate, export, predict
    from orchestrator.api.lifecycle import fork, resize, rm, stop
    from orchestrator.api.queries import checkpoints, logs, metrics, status
    from orchestrator.api.queries import list_runs as list  # noqa: F401
    from orchestrator.api.replay import replay
    from orchestrator.api.report import report
    from orchestrator.api.scaffold import init, schema
    from orchestrator.api.submission import submit
    from orchestrator.api.trace import trace
    from orchestrator.api.training import plan, resume, run, sweep
    from orchestrator.data.stream.definition import Stream
    from orchestrator.errors import InputError, RunError
    from orchestrator.lightning import LightningRecipe  # noqa: F401
    from orchestrator.placement import ResolvedTensorPlacement, TensorSelection
    from orchestrator.recipe import Cuts, Loss, Recipe, meta_parameters
    from orchestrator.spec import (
        LrSchedulerRecordItem,
        MlBatchingKind,
        StepMarkerLocation,
        TrainingSchedulerBackend,
    )

# `list` and `LightningRecipe` are public too. A star import must not hide the built-in, or need an extra.
__all__ = [
    "Cuts",
    "InputError",
    "Loss",
    "LrSchedulerRecordItem",
    "MlBatchingKind",
    "Recipe",
    "ResolvedTensorPlacement",
    "RunError",
    "StepMarkerLocation",
    "Stream",
    "TensorSelection",
    "TrainingSchedulerBackend",
    "checkpoints",
    "diff",
    "drill",
    "evaluate",
    "export",
    "fork",
    "init",
    "logs",
    "meta_parameters",
    "metrics",
    "plan",
    "predict",
    "replay",
    "report",
    "resize",
    "resume",
    "rm",
    "run",
    "schema",
    "status",
    "stop",
    "submit",
    "sweep",
    "trace",
]

_MODULES = {
    "api.diff": ("diff",),
    "api.drill": ("drill",),
    "api.queries": ("checkpoints", "list", "logs", "metrics", "status"),
    "api.replay": ("replay",),
    "api.report": ("report",),
    "api.scaffold": ("init", "schema"),
    "api.lifecycle": ("fork", "resize", "rm", "stop"),
    "api.submission": ("submit",),
    "api.trace": ("trace",),
    "api.training": ("plan", "resume", "run", "sweep"),
    "api.inference": ("evaluate", "export", "predict"),
    "data.stream.definition": ("Stream",),
    "errors": ("InputError", "RunError"),
    "lightning": ("LightningRecipe",),
    "placement": ("ResolvedTensorPlacement", "TensorSelection"),
    "recipe": ("Cuts", "Loss", "Recipe", "meta_parameters"),
    "spec": ("LrSchedulerRecordItem", "MlBatchingKind", "StepMarkerLocation", "TrainingSchedulerBackend"),
}


def __getattr__(name: str) -> Any:
    for home, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), "list_runs" if name == "list" else name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> tuple[str, ...]:
    return (*__all__, "list", "LightningRecipe")
