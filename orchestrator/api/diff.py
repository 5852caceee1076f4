"""`diff` compares two runs by their records. It imports neither torch nor Ray."""

from collections.abc import Iterator, Sequence

from orchestrator.api.lookup import Place, find_single_run
from orchestrator.errors import InputError
from orchestrator.runs import comparison
from orchestrator.runs.comparison import DiffResult, Parting, differing
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.launches import inherited_code, launches_between
from orchestrator.runs.records import Launch, Status
from orchestrator.runs.rows import StepRow


def diff(run: Place, other: Place, *, storage: Place = "runs") -> DiffResult:
    """Finds the first step at which two runs part, and what differs between the launches that took it.

    Runs that agree on every step that both have recorded are the same, even if one is longer.
    """
    folders, statuses = zip(*(find_single_run(each, storage) for each in (run, other)), strict=True)
    rows = [folder.steps() for folder in folders]
    for folder, own in zip(folders, rows, strict=True):
        if not own:
            raise InputError(
                f"{folder.name} has recorded no step, so there is nothing to compare. Name the run of a "
                "recipe that has trained."
            )
    if not (parting := comparison.find_parting(*rows)):
        raise InputError(
            f"{run} and {other} have no recorded step in common. Restore their metrics from a copy, or let "
            "the shorter run train on."
        )
    step = parting.step
    one, two = (launches_between(folder, step - 1, step)[0].launch for folder in folders)
    files = _differing_files(folders, one, two)
    notes = list(_notes(parting, statuses, rows))
    if files is None:
        notes.append("The code differs, but a snapshot of it is lost, so it is not known in which files.")
    return DiffResult(
        same=not parting.differs,
        first_step=step if parting.differs else None,
        last_compared_step=step,
        compared_by="fingerprint" if comparison.has_fingerprints(*parting.rows) else "loss",
        metrics=differing(*(row.values for row in parting.rows)),
        settings=comparison.differing_settings(one, two),
        code=files or (),
        data=differing(comparison.data_of(one), comparison.data_of(two)),
        versions=differing(comparison.versions_of(one), comparison.versions_of(two)),
        hardware=differing(comparison.hardware_of(one), comparison.hardware_of(two)),
        notes=tuple(notes),
    )


def _differing_files(folders: Sequence[RunFolder], one: Launch, other: Launch) -> tuple[str, ...] | None:
    """Returns None if the code differs and a snapshot is lost."""
    if one.code == other.code:
        return ()
    first, second = inherited_code(folders[0], one.code), inherited_code(folders[1], other.code)
    return comparison.differing_files(first, second) if first and second else None


def _notes(parting: Parting, statuses: Sequence[Status], rows: Sequence[Sequence[StepRow]]) -> Iterator[str]:
    for status, own in zip(statuses, rows, strict=True):
        if status.parent:
            yield f"{status.name} was forked from {status.parent.name} at step {status.parent.step}."
        if not parting.differs and own[-1].step > parting.step:
            yield f"{status.name} goes on to step {own[-1].step}."
        yield from (f"In {status.name}, the same bits are not guaranteed: {each}." for each in status.caveats)
    if parting.differs and comparison.trains_alike(*parting.rows):
        yield "Only the evaluations differ. Look at their data, and at state that training does not read."
    if count := len(parting.unrecorded):
        yield f"{count} earlier step{'s' * (count > 1)} could not be compared, since metrics are missing."
    if parting.differs and parting.last_agreed + 1 < parting.step:
        yield f"The runs may have parted as early as step {parting.last_agreed + 1}."
