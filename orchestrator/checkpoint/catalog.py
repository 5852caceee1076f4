"""Which checkpoints a run has, and which of them a command means."""

from collections.abc import Iterable

from orchestrator.checkpoint.manifest import FOLDER, Damaged, SaveId
from orchestrator.checkpoint.reading import read_manifest
from orchestrator.errors import InputError
from orchestrator.runs.folder import Line, RunFolder
from orchestrator.store import Store


def committed(store: Store) -> list[SaveId]:
    """Every save that has a manifest, oldest first, whichever line it is on."""
    return sorted(save for key in store.list(FOLDER) if (save := SaveId.of_key(key)) and key == save.manifest_key)


def on_line(saves: Iterable[SaveId], line: Line) -> list[SaveId]:
    return [save for save in saves if save.step <= line.get(save.owner, -1)]


def history(run: RunFolder) -> list[SaveId]:
    """The checkpoints that lead up to the present, oldest first."""
    return on_line(committed(run.store), run.line())


def choose(run: RunFolder, which: int | str | None) -> list[SaveId]:
    """The checkpoints that answer to a step, to "best", or to None for the newest. Try the last one first."""
    saves = history(run)
    if not saves:
        raise InputError(f"{run.name} has no checkpoint yet.")
    if which is None:
        return saves
    if str(which).lower() == "best":
        best = next((save for save in reversed(saves) if _is_best(run.store, save)), None)
        if best is None:
            raise InputError(f"{run.name} has no best checkpoint. Set checkpoint.best in the job to keep one.")
        return [best]
    # What `resume --from` left behind can still be asked for by its step.
    for candidates in (saves, committed(run.store)):
        if matches := [save for save in candidates if str(save.step) == str(which)]:
            return matches
    steps = ", ".join(str(save.step) for save in saves)
    raise InputError(f"{run.name} has no checkpoint at step {which}. Choose one of {steps}, or best.")


def _is_best(store: Store, save: SaveId) -> bool:
    try:
        return read_manifest(store, save).is_best
    except Damaged:
        return False
