"""Decides what `run` and `resume` may do with a run that exists, before anything is started."""

import contextlib
import dataclasses
import shlex
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path

from orchestrator.api import sweep_requests
from orchestrator.checkpoint.catalog import choose, committed, history
from orchestrator.checkpoint.manifest import SaveId
from orchestrator.checkpoint.reader import find_damage
from orchestrator.checkpoint.retention import expired_off_lineage
from orchestrator.checkpoint.sources import describe_source
from orchestrator.control.launch_request import LaunchRequest
from orchestrator.errors import InputError, RunError
from orchestrator.placement import WeightSource
from orchestrator.planning import program_of
from orchestrator.runs.code import Code, take_snapshot
from orchestrator.runs.folder import CodeLost, LaunchLost, RunFolder
from orchestrator.runs.records import Launch
from orchestrator.search.scheduler import sampler_for
from orchestrator.spec import Change, JobFile, compare_jobs
from orchestrator.spec.guard import StepSet
from orchestrator.store import open_store

Warn = Callable[[str], None]


def to_start(file: JobFile, code: Code | None = None) -> LaunchRequest:
    """Returns the request for a launch that starts at step 0."""
    if file.job.sweep:
        sampler_for(file.job.sweep, file.job.seed)  # This raises if the search lacks its package.
    code = code or take_snapshot(file.folder, file.job, file.recipe_class)
    return LaunchRequest(file.job, file.folder, code, _first_weights(file))


def to_run(file: JobFile, run: RunFolder, warn: Warn, code: Code | None = None) -> LaunchRequest:
    """Returns the request for `run`, which continues the run with `code`, or with the code as it is now.

    A run that never saved starts over, with whatever settings the job has now.
    """
    if file.job.sweep:
        return sweep_requests.to_continue(to_start(file, code), run)
    sweep_requests.refuse_if_sweep(run)
    saves = _saved_so_far(run, warn)
    if not saves and not _script_has_run(run):
        return to_start(file, code)
    previous, code = last_launch(run), code or take_snapshot(file.folder, file.job, file.recipe_class)
    changes = compare_jobs(previous.job, file.job)
    _refuse_learning_changes(run, [c for c in changes if c.effect != "none" and c.setting != "name"])
    launch_events = _describe(changes)
    if code.digest != previous.code:
        try:
            edited = ", ".join(code.changed_since(run.code(previous.code)))
        except CodeLost as error:
            warn(f"{error} Going on with the code as it is now.")
            edited = "it is not known in which files"
        launch_events += (
            [("code", f"The code has changed since the last launch: {edited}.")] if edited else []
        )
    request = LaunchRequest(
        file.job, file.folder, code, first_weights_again(file, warn), launch_events=tuple(launch_events)
    )
    return _continuing_from(request, run, saves)


def to_resume(file: JobFile, run: RunFolder, from_step: int | str | None, warn: Warn) -> LaunchRequest:
    """Returns the request for `resume`, which continues the run with its own snapshot of the code.

    `file` is the job of the run's last launch, with the user's overrides applied.
    """
    previous = last_launch(run)
    if previous.job.sweep or file.job.sweep:
        if from_step is not None:
            raise InputError("--from names a checkpoint, and a sweep has none of its own. Leave it out.")
        return to_run(file, run, warn, code_of(run, previous))
    saves = _saved_so_far(run, warn) if from_step is None else choose(run, from_step)
    changes, code = compare_jobs(previous.job, file.job), code_of(run, previous)
    for change in changes:
        if problem := why_unchangeable(change, file, saves):
            raise InputError(f"This cannot change on resume: {change}. {problem}", setting=change.setting)
    source = first_weights_again(file, warn) if saves else _first_weights(file)
    request = LaunchRequest(file.job, file.folder, code, source, launch_events=tuple(_describe(changes)))
    return (
        _continuing_from(request, run, saves) if saves or not program_of(previous.job).is_managed else request
    )


def is_finished(run: RunFolder, request: LaunchRequest) -> bool:
    """Returns whether the run has succeeded, and `request` leaves nothing to train.

    If the last checkpoint has been damaged since, the last steps must be trained again.
    """
    status, previous = run.status(), request.previous
    if not (status and previous and status.state == "succeeded"):
        return False
    if any(change.effect != "none" for change in compare_jobs(previous.job, request.job)):
        return False
    if request.job.sweep or not program_of(request.job).is_managed:
        return True
    newest = request.checkpoints[-1]
    return newest.step == status.step and find_damage(run.store, newest) is None


def why_unchangeable(change: Change, file: JobFile, saves: Sequence[SaveId]) -> str | None:
    """Returns why a run cannot go on from `saves` with this change, or None if it can."""
    if change.setting in ("name", "storage"):
        return "A run stays in its folder, which you can move while it is stopped."
    if change.setting == "command" and None in (change.old, change.new):
        return "A script and a recipe cannot take each other's state. Start a new run."
    if not saves:
        return None
    if change.effect == "forbidden":
        return "The saved state would mean nothing under it. Start a new run."
    if change.setting == "optimizer.lr" and file.job.schedule:
        return "The schedule sets the LR, so change that."
    if change.setting == "steps" and change.new is not None and change.new < saves[-1].step:
        return f"The run is already at step {saves[-1].step}. Add --from to go back first."
    if change.setting == "skip_steps":
        step = file.job.skipped_steps.first_not_in(StepSet(change.old))
        if step is not None and step <= saves[-1].step:
            return f"The run has already taken step {step}. Add --from to go back to before it."
    return None


def move_aside(run: RunFolder) -> str:
    """Moves the run's folder to the first free name that ends in `.old-N`, and returns the new URL."""
    places = (open_store(f"{run.store.url}.old-{n}") for n in count(1))
    url = next(place.url for place in places if not (place.folders() or place.list("")))
    run.store.move_to(url)
    return url


def last_launch(run: RunFolder) -> Launch:
    if not (last := run.last_launch()):
        raise InputError(f"{run.name} never got as far as training. Start it with `orchestrator run`.")
    return last[1]


def code_of(run: RunFolder, launch: Launch) -> Code:
    """Returns the launch's snapshot of the code.

    If the snapshot is lost, the job's own files are used instead, provided that none of them has changed.
    """
    try:
        return run.code(launch.code)
    except CodeLost as error:
        with contextlib.suppress(InputError):
            if (code := take_snapshot(Path(launch.folder), launch.job)).digest == launch.code:
                run.warn(f"{error} The files in {launch.folder} have not changed, so they are used.")
                return code
        raise CodeLost(
            f"{error} To use the code as it is now, give the job file to `run`, `evaluate`, `predict` or "
            "`export`."
        ) from None


def first_weights_again(file: JobFile, warn: Warn) -> WeightSource | None:
    """Returns the source of the first weights for a run that has a checkpoint, or None if it is gone.

    The checkpoint has all the weights, but the recipe's `setup` may take something from the first ones.
    """
    try:
        return _first_weights(file)
    except InputError as error:
        warn(f"{error} Going on without it, since the checkpoint has all the weights.")
        return None


def _first_weights(file: JobFile) -> WeightSource | None:
    return describe_source(file.job.init_from.source, file.folder) if file.job.init_from else None


def _saved_so_far(run: RunFolder, warn: Warn) -> list[SaveId]:
    saves, status = history(run), run.status()
    if status and status.checkpoint and status.checkpoint > (saves[-1].step if saves else 0):
        problem = f"The checkpoint at step {status.checkpoint} is missing from {run.store.url}."
        if not saves:
            raise RunError(
                f"{problem} There is no good one to go back to. Restore the folder from a copy, "
                "or start over with `run --fresh`, which moves this run aside."
            )
        warn(f"{problem} Going back to step {saves[-1].step}.")
    return saves


def _script_has_run(run: RunFolder) -> bool:
    """Returns whether the run is a script that has made progress.

    A script keeps its own checkpoints, so it is assumed to have some unless it failed.
    """
    try:
        status, last = run.status(), run.last_launch()
    except LaunchLost:
        return False
    return bool(status and last and not program_of(last[1].job).is_managed and status.state != "failed")


def _continuing_from(request: LaunchRequest, run: RunFolder, saves: Sequence[SaveId]) -> LaunchRequest:
    """Returns `request`, changed so that it continues from the checkpoints in `saves`."""
    launches = filter(None, map(run.launch, {save.owner for save in saves}))
    return dataclasses.replace(
        request,
        previous=last_launch(run),
        checkpoints=tuple(saves),
        launch_events=(*request.launch_events, *_announce_pruning(request, run, saves)),
        schedule_changed=any(launch.job.schedule != request.job.schedule for launch in launches),
    )


def _announce_pruning(
    request: LaunchRequest, run: RunFolder, saves: Sequence[SaveId]
) -> list[tuple[str, str]]:
    """Names the checkpoints of old branches that will be removed if the run goes on from `saves`."""
    if not saves:
        return []
    lineage = {owner: min(step, saves[-1].step) for owner, step in run.lineage(saves[-1].owner).items()}
    if not (
        expired := expired_off_lineage(committed(run.store), lineage, run.lineage, request.job.checkpoint)
    ):
        return []
    names = ", ".join(save.folder for save in expired)
    return [("pruning", f"The next save removes these checkpoints of an old branch: {names}.")]


def _describe(changes: Sequence[Change]) -> list[tuple[str, str]]:
    return [("change", f"Changed {change}.") for change in changes if change.setting != "storage"]


def _refuse_learning_changes(run: RunFolder, changes: Sequence[Change]) -> None:
    if not changes:
        return
    remedies = ["To start a new run beside it, give the job another name.", "To move it aside, add --fresh."]
    if all(change.effect == "learning" for change in changes):
        sets = [word for change in changes for word in ("--set", change.as_override)]
        command = shlex.join(["orchestrator", "resume", run.store.url, *sets])
        remedies.insert(0, f"To go on with the new settings: {command}")
    listed = [f"  {change}" for change in changes]
    raise InputError("\n".join([f"The run {run.name} exists, with other settings:", *listed, *remedies]))
