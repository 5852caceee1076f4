"""Settings that this version knows and cannot honour. They are refused, never ignored."""

from collections.abc import Callable
from typing import Any

# Setting: (whether a value asks for what is missing, the remedy).
UNBUILT: dict[str, tuple[Callable[[Any], object], str]] = {
    "loggers": (bool, "Remove it; `orchestrator metrics` reads a run's metrics."),
    "profile": (bool, "Remove it."),
    "step_marker": (lambda marker: "while-loop" in str(marker), "Use entry or none."),
}


def refuse_unbuilt(setting: str, value: Any) -> None:
    if setting in UNBUILT:
        asks_for_it, remedy = UNBUILT[setting]
        if asks_for_it(value):
            raise ValueError(f"this version does not support that. {remedy}")
