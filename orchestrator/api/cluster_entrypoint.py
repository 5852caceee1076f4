"""The entry point of the Ray jobs that we submit. They run this module from the uploaded bundle."""

import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from orchestrator.api import launch_requests, live_updates, submission, training
from orchestrator.api.clients import LocalClient
from orchestrator.api.lookup import find_run
from orchestrator.cluster import remote_calls
from orchestrator.cluster.connection import open_submitted_backend
from orchestrator.control.launch_request import LaunchRequest
from orchestrator.model.user_code import working_folder
from orchestrator.reporting.progress import ProgressView
from orchestrator.runs.code import Code
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.ownership import refuse_if_live
from orchestrator.runs.records import Status
from orchestrator.slurm.record import forget_job
from orchestrator.spec import Job, JobFile
from orchestrator.store import open_store

# A job that follows a run ends after this long, and the client then starts another. So a client that has gone
# away leaves nothing running.
_FOLLOW_FOR_S = 120.0


class _StatusSender(ProgressView):
    """Sends statuses to the client instead of printing progress.

    The first status tells the client that a controller owns the run.
    """

    pauses_s = 1.0, 15.0  # Statuses are sent sparingly, because Ray keeps them all in the job's output.
    _announced: object = None

    def on_status(self, status: Status) -> None:
        if self._announced != (state := (status.state, status.reason, status.ranks)):
            self._announced = state
            remote_calls.reply(status)
        super().on_status(status)

    def __exit__(self, *_: object) -> None:
        """Prints nothing, because the client reports how the run ended."""

    def _print_progress(self, status: Status) -> None:
        remote_calls.reply(status)


def _run(run: str, job: str, folder: str, fresh: bool) -> None:
    settings = Job.model_validate_json(job)
    code = Code.model_validate_json(Path(remote_calls.CODE_FILE).read_bytes())
    here = working_folder(settings, Path(folder), code, with_modules=True)
    file = JobFile(settings, here, recipe_class=code.recipe_class)
    with _StatusSender() as view:
        place = RunFolder(open_store(run), view.warn)
        _train(
            place, replace(training.prepare(file, place, view, fresh), folder=Path(folder), code=code), view
        )


def _resume(run: str, job: str, from_step: int | str | None) -> None:
    place, status = find_run(run, run.rpartition("/")[0])
    refuse_if_live(status)
    settings, launch = Job.model_validate_json(job), launch_requests.last_launch(place)
    folder = Path(launch.folder)
    file = JobFile(
        settings, working_folder(settings, folder, launch_requests.code_of(place, launch), with_modules=False)
    )
    with _StatusSender() as view:
        _train(
            place, replace(launch_requests.to_resume(file, place, from_step, view.warn), folder=folder), view
        )


def _train(place: RunFolder, request: LaunchRequest, view: ProgressView) -> None:
    forget_job(place)
    remote_calls.reply(training.train(place, request, view, partial(open_submitted_backend, request.job)))


def _follow(subject: live_updates.Subject, run: str, read: dict[str, int], tail: list[Any] | None) -> None:
    deadline = time.monotonic() + _FOLLOW_FOR_S
    batches = live_updates.poll_run(
        subject, find_run(run, run.rpartition("/")[0])[0], read, live_updates.Tail(*tail) if tail else None
    )
    for number, (status, records) in enumerate(batches):
        is_last = not status.is_live or time.monotonic() > deadline
        if records or is_last or number == 0 or subject == "events":
            remote_calls.reply({"status": status, "records": records, "read": read if is_last else None})
        if is_last:
            return


def _dispatch(call: dict[str, Any]) -> None:
    """Calls the verb that the client named, and sends its result back."""
    client = LocalClient()
    answers: dict[str, Any] = {
        "status": client.status,
        "list": client.list_runs,
        "statuses": client.statuses,
        "metrics": client.metrics,
        "skips": client.skips,
        "logs": lambda **arguments: list(client.logs(**arguments)),
        "checkpoints": client.checkpoints,
        "stop": client.stop,
        "resize": client.resize,
        "summaries": client.summaries,
        "fork": client.fork,
        "check_removal": client.check_removal,
        "remove": client.remove,
        "recall": submission.resume_inputs,
    }
    replying: dict[str, Any] = {"run": _run, "resume": _resume, "follow": _follow}
    if (verb := call.pop("verb")) in replying:
        replying[verb](**call)
    else:
        remote_calls.reply(answers[verb](**call))


if __name__ == "__main__":
    sys.exit(remote_calls.serve(_dispatch))
