"""Uses a checkpoint without training it."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import JsonValue

from orchestrator.errors import InputError
from orchestrator.rank.attempt import Attempt
from orchestrator.rank.evaluation import evaluate, run_over
from orchestrator.rank.layouts.interface import Passes
from orchestrator.rank.loader import Loader
from orchestrator.rank.messages import Predicted, Task
from orchestrator.rank.replica import Replica
from orchestrator.spec import NoBatching

_BATCHES_AHEAD = 16  # For each rank, of what the controller has written out.


def run_errand(task: Task, replica: Replica, loader: Loader, attempt: Attempt) -> JsonValue:
    passes = replica.layout.passes(replica, loader, attempt)
    match task.action:
        case "evaluate":
            return dict(evaluate(task.split, replica, passes, loader, attempt))
        case "predict":
            _predict(task.split, replica, passes, loader, attempt)
        case "export":
            assert task.directory is not None
            with replica.in_eval_mode():
                replica.recipe.export(replica.model, Path(task.directory))
    return None


def _predict(split: str, replica: Replica, passes: Passes, loader: Loader, attempt: Attempt) -> None:
    link, ahead = attempt.link, _BATCHES_AHEAD * attempt.group.size
    results = run_over(split, replica.recipe.predict, replica, passes, loader, attempt, in_unison=True)
    with contextlib.closing(results):
        for portion, result in results:
            alone = isinstance(replica.job.batching, NoBatching)
            outputs = [result] if alone else _per_sample(result, len(portion.indices))
            link.wait(lambda: portion.number < link.recorded + ahead)  # noqa: B023
            link.send(Predicted(batch=portion.number, lines=tuple(map(_to_json, outputs))))


def _per_sample(result: Any, samples: int) -> list[Any]:
    if isinstance(result, Mapping):
        columns = {name: _per_sample(column, samples) for name, column in result.items()}
        return [{name: column[i] for name, column in columns.items()} for i in range(samples)]
    outputs = _plain(result) if hasattr(result, "tolist") else result
    if not isinstance(outputs, list | tuple) or len(outputs) != samples:
        given = (
            f"{len(outputs)} outputs"
            if isinstance(outputs, list | tuple)
            else f"one {type(outputs).__name__}"
        )
        raise InputError(
            f"predict() gave {given} for {samples} samples. Give one for each.", setting="recipe"
        )
    return list(outputs)


def _to_json(output: Any) -> str:
    try:
        text = json.dumps(output, default=_plain)
    except (TypeError, ValueError) as error:
        raise InputError(f"predict() gave what JSON cannot hold: {error}.", setting="recipe") from None
    # JSON has no NaN or infinity, so a second pass turns them into null.
    return json.dumps(json.loads(text, parse_constant=lambda _: None))


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise InputError(
        f"predict() gave a {type(value).__name__}, which JSON cannot hold. "
        "Give numbers, text, tensors, lists and mappings.",
        setting="recipe",
    )
