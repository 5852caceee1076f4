"""A controller's whole tenure: claim the run, drive it, and leave a true status however that ends."""

import contextlib
from collections.abc import Callable

from orchestrator.backends import Backend
from orchestrator.control.commands import CommandController
from orchestrator.control.controller import RecipeController
from orchestrator.control.loop import ControlLoop
from orchestrator.control.mandate import Mandate
from orchestrator.control.signals import catching_signals
from orchestrator.errors import InputError, Interrupted, RunError
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.journal import Journal, Watcher
from orchestrator.runs.ownership import Ownership, TakenOver
from orchestrator.runs.records import Status

_LEAST_LEASE_S = 5.0

OpenBackend = Callable[[], contextlib.AbstractContextManager[Backend]]


def conduct(run: RunFolder, mandate: Mandate, open_backend: OpenBackend, watcher: Watcher | None) -> Status:
    """Returns once the run has stopped or succeeded. Any other end raises."""
    found = run.status()
    before = found if mandate.previous else None
    first = Status(name=run.name, path=run.store.url)
    if before:
        first = before.model_copy(
            update={"state": "pending", "reason": None, "ranks": (), "most_ranks": None}
        )
    lease_s = max(_LEAST_LEASE_S, 3 * mandate.job.recovery.heartbeat_timeout_s)
    with catching_signals(defer_first=False), Ownership(run, first, lease_s) as ownership:
        journal, controller = Journal(ownership, watcher), None
        try:
            journal.update()
            if found and found.state == "lost":
                text = (
                    f"The run was lost at step {found.step}: {found.reason}. What it had not saved is redone."
                )
                journal.event("takeover", text, "warning", step=found.step)
            kind: type[ControlLoop] = CommandController if mandate.job.command else RecipeController
            controller = kind(mandate, ownership, journal)
            # In this order, because Ray puts in a SIGTERM handler of its own.
            with open_backend() as backend, catching_signals(defer_first=True) as interruption:
                ended = controller.run(backend, interruption)
            if ended.state == "failed":
                raise RunError(ended.reason)
        except TakenOver:
            raise
        except BaseException as error:
            _record_early_end(error, journal, controller, before)
            raise
        if before and not controller.has_launched:
            _leave_as_it_was(journal, before)
        else:
            _close(journal, ended.state, ended.reason, step=controller.saved_step)
    if interruption.signal and ended.state == "stopped":
        raise Interrupted(interruption.signal)
    return journal.status


def _record_early_end(
    error: BaseException, journal: Journal, controller: ControlLoop | None, before: Status | None
) -> None:
    has_launched = controller is not None and controller.has_launched
    if before and not has_launched and isinstance(error, InputError | KeyboardInterrupt):
        _leave_as_it_was(journal, before)
    elif isinstance(error, KeyboardInterrupt):
        _close(
            journal,
            "stopped",
            "it was interrupted, with no time to save",
            controller.saved_step if controller else 0,
        )
    else:
        reason = str(error) if isinstance(error, InputError | RunError) else repr(error)
        _close(journal, "failed", reason, journal.status.step)


def _leave_as_it_was(journal: Journal, before: Status) -> None:
    journal.update(**dict(before))
    journal.event("unchanged", "Nothing was trained, so the run and its settings are as they were.", "detail")


def _close(journal: Journal, state: str, reason: str | None, step: int) -> None:
    # With epochs or patience, the length was an estimate.
    steps = step if step and state == "succeeded" else journal.status.steps
    journal.update(state=state, reason=reason, step=step, steps=steps, ranks=())
    journal.event(state, f"{state.capitalize()} at step {step}: {reason}", "detail", step=step)
    with contextlib.suppress(OSError, TakenOver):
        journal.flush(durable=True)
