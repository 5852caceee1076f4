"""Carries out a checkpoint task on one rank: evaluate, predict, export or replay."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import JsonValue

from orchestrator.checkpoint.export import export_tensors
from orchestrator.checkpoint.tensors import as_bytes, info_of
from orchestrator.comm.attempt import Attempt
from orchestrator.data.loader import Loader
from orchestrator.errors import InputError
from orchestrator.layouts.interface import Passes
from orchestrator.model.hooks import overrides
from orchestrator.protocol.messages import Predicted, RunCheckpointTask
from orchestrator.spec import NoBatching
from orchestrator.spec.periodic import metric_prefix
from orchestrator.store import open_store
from orchestrator.trainer.evaluation import Evaluator
from orchestrator.trainer.healing import load_checkpoint
from orchestrator.trainer.replay.steps import Replayer
from orchestrator.trainer.split_passes import evaluation_mode, run_over_split
from orchestrator.trainer.state import TrainState
from orchestrator.trainer.worker_state import WorkerState

_BATCHES_AHEAD = 16  # Each rank may be this many batches ahead of what the controller has written.


def run_checkpoint_task(order: RunCheckpointTask, worker: WorkerState, attempt: Attempt) -> JsonValue:
    if (task := order.task).replay:
        report = Replayer(worker, attempt, order.attempt).run(task.replay, order.checkpoint)
        return report.model_dump_json()
    assert order.checkpoint is not None
    load_checkpoint(worker, attempt, order.checkpoint)
    state, loader, passes = worker.train_state, worker.loader, worker.passes(attempt)
    match task.action:
        case "evaluate":
            prefix = metric_prefix(task.split if task.split in worker.eval_splits else "eval")
            return dict(Evaluator(state, passes, loader, attempt).evaluate({task.split: prefix}).values)
        case "predict":
            _predict(task.split, state, passes, loader, attempt)
        case "export":
            assert task.directory is not None
            with evaluation_mode(state):
                _export(worker, Path(task.directory))
    return None


def _export(worker: WorkerState, directory: Path) -> None:
    runner = worker.train_state.runner
    if overrides(runner.recipe, "export"):
        runner.recipe.export(runner.model, directory)
        return
    weights = worker.snapshots.weights()
    infos = {name: info_of(tensor) for name, tensor in weights.items()}
    export_tensors(infos, lambda name: as_bytes(weights[name].cpu()), open_store(directory))


def _predict(split: str, state: TrainState, passes: Passes, loader: Loader, attempt: Attempt) -> None:
    client, ahead = attempt.client, _BATCHES_AHEAD * attempt.group.size
    results = run_over_split(
        split, state.runner.recipe.predict, state, passes, loader, attempt, in_unison=True
    )
    with evaluation_mode(state):
        for spec, result in results:
            is_unbatched = isinstance(state.job.batching, NoBatching)
            outputs = [result] if is_unbatched else _per_sample(result, len(spec.indices))
            client.wait(lambda: spec.number < client.recorded + ahead)  # noqa: B023
            client.send(Predicted(batch=spec.number, lines=tuple(map(_to_json, outputs))))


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
