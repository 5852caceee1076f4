"""`export`, `evaluate` and `predict`. They only read the run, so it may be live."""

import contextlib
import json
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, cast

from orchestrator.api.locating import Place, find_run, located
from orchestrator.api.mandates import first_weights_again, last_launch
from orchestrator.backends.in_process import InProcess
from orchestrator.checkpoint.catalog import choose
from orchestrator.checkpoint.export import export_weights
from orchestrator.checkpoint.manifest import Damaged
from orchestrator.checkpoint.reading import CheckpointReader
from orchestrator.cluster.connection import open_backend
from orchestrator.control.errands import ErrandRunner
from orchestrator.control.mandate import Mandate
from orchestrator.control.saves import Fallbacks
from orchestrator.errors import InputError
from orchestrator.rank.messages import Task
from orchestrator.reporting.terminal import show_output, warn
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records import Row
from orchestrator.spec import JobFile, Overrides, amend_job
from orchestrator.store import Unreachable, open_store


def export(
    run: Place, directory: Place, *, from_step: int | str | None = None, storage: Place = "runs"
) -> int:
    """Writes `model.safetensors`, or what the recipe's `export` writes. Returns the checkpoint's step."""
    folder, target = find_run(run, storage)[0], Path(directory).expanduser().resolve()
    saves = choose(folder, from_step)
    try:
        target.mkdir(parents=True, exist_ok=True)
        if "export" not in last_launch(folder).hooks:
            fallbacks = Fallbacks(folder.store, saves, warn)
            while manifest := fallbacks.newest:
                try:
                    export_weights(CheckpointReader(folder.store, manifest.id), open_store(target))
                    return manifest.id.step
                except Damaged as error:
                    fallbacks.condemn(manifest.id, str(error))
    except Unreachable:
        raise
    except OSError as error:
        raise InputError(f"{directory} cannot be written: {error.strerror}. Give another folder.") from None
    mandate = _mandate(folder, _job(folder, ()), from_step).on_cpu()
    runner = ErrandRunner(mandate, folder.store, InProcess(), lambda *_: None, warn)
    list(runner.run(Task(action="export", directory=str(target))))
    return runner.step


def evaluate(
    run: Place,
    *,
    split: str = "eval",
    from_step: int | str | None = None,
    overrides: Overrides = (),
    storage: Place = "runs",
    address: str | None = None,
    in_process: bool = False,
) -> Row:
    """The checkpoint's `step`, and the means over the split under the names that `metrics` uses."""
    with _runner(find_run(run, storage)[0], from_step, overrides, address, in_process) as runner:
        list(runner.run(Task(action="evaluate", split=split)))
        return cast(Row, runner.result)


def predict(
    run: Place,
    *,
    split: str = "eval",
    from_step: int | str | None = None,
    overrides: Overrides = (),
    storage: Place = "runs",
    address: str | None = None,
    in_process: bool = False,
) -> Generator[Any, None, None]:
    """Yields the recipe's output for each sample, in dataset order. The ranks keep the reader's pace."""
    folder = find_run(run, storage)[0]
    if "predict" not in last_launch(folder).hooks:
        raise InputError(
            f"The recipe that {folder.name} was trained with has no predict(model, batch). "
            "Add it, and `run` the job again so that the run takes the new code."
        )
    with (
        _runner(folder, from_step, overrides, address, in_process) as runner,
        contextlib.closing(runner.run(Task(action="predict", split=split))) as lines,
    ):
        yield from map(json.loads, lines)


@contextlib.contextmanager
def _runner(
    folder: RunFolder,
    from_step: int | str | None,
    overrides: Overrides,
    address: str | None,
    in_process: bool,
) -> Iterator[ErrandRunner]:
    file = _job(folder, overrides)
    with located(file):
        mandate = _mandate(folder, file, from_step)
        with open_backend(file.job, address, in_process=in_process) as backend:
            yield ErrandRunner(
                mandate, folder.store, backend, (lambda *_: None) if in_process else show_output, warn
            )


def _job(folder: RunFolder, overrides: Overrides) -> JobFile:
    launch = last_launch(folder)
    return amend_job(launch.job, Path(launch.folder), overrides)


def _mandate(folder: RunFolder, file: JobFile, from_step: int | str | None) -> Mandate:
    saves, launch = tuple(choose(folder, from_step)), last_launch(folder)
    source = first_weights_again(file, warn)
    return Mandate(file.job, file.folder, folder.code(launch.code), source, launch, saves)
