"""`replay` computes a step of a run again. It only reads the run's folder, so the run may be live."""

import contextlib
import os
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from orchestrator.api.launch_requests import code_of, first_weights_again, last_launch, to_start
from orchestrator.api.lookup import Place, find_job_run, find_single_run, located, refuse_sweep
from orchestrator.api.scratch import scratch_place
from orchestrator.checkpoint.catalog import committed, history
from orchestrator.checkpoint.manifest import Damaged, SaveId
from orchestrator.cluster.connection import open_backend
from orchestrator.control.launch_request import LaunchRequest
from orchestrator.control.replay_runner import StageResult, StageRunner
from orchestrator.control.replay_stages import plan_stages
from orchestrator.control.replay_verdict import Record, ReplayResult, judge
from orchestrator.errors import InputError
from orchestrator.placement import WeightSource
from orchestrator.planning import program_of
from orchestrator.reporting.terminal import print_stderr, show_output, warn
from orchestrator.runs.code import Code, take_snapshot
from orchestrator.runs.folder import CodeLost, RunFolder
from orchestrator.runs.launches import inherited_code, launches_between
from orchestrator.runs.records import Launch, Status
from orchestrator.spec import Job, JobFile, Overrides, amend_job, compare_jobs, load_job


def replay(
    run: Place,
    *,
    step: int,
    overrides: Overrides = (),
    storage: Place = "runs",
    address: str | None = None,
    in_process: bool = False,
) -> ReplayResult:
    """Computes `step` again from the nearest earlier checkpoint, and compares it with the run's record.

    It uses the settings and the code of the launch that took the step. Given the job file in place of the
    run, it uses the code as it is now.
    """
    file = load_job(Path(run)) if os.path.isfile(run) else None  # noqa: PTH113
    folder, status = refuse_sweep(*find_job_run(file, storage)) if file else find_single_run(run, storage)
    if not program_of(last_launch(folder).job).is_managed:
        raise InputError(
            f"{folder.name} runs a command, which takes its own steps, so none can be replayed. "
            "Name the run of a recipe."
        )
    saves, rows = history(folder), {row.step: row for row in folder.steps()}
    _check_step(step, max([0, *rows, *(save.step for save in saves)]), status)
    record = Record(rows, _failure_of(folder))
    replayer = _Replay(folder, file, overrides, address, in_process)
    for start in reversed([save for save in saves if save.step < step]):
        try:
            return judge(step, start.step, replayer.run(start, step), record)
        except Damaged as error:
            problem = f"is damaged: {error}" if start in committed(folder.store) else "has just been pruned"
            warn(f"The checkpoint at step {start.step} {problem}. Going further back.")
    return judge(step, 0, replayer.run(None, step), record)


def _failure_of(folder: RunFolder) -> str:
    """Returns why the last launch that trained has failed, if it has. A later one may never have begun."""
    status = folder.status_under(max(folder.lineage()))
    return (status.reason or "") if status.state == "failed" else ""


def _check_step(step: int, steps_done: int, status: Status) -> None:
    last = steps_done + (status.state == "failed")
    if isinstance(step, int) and not isinstance(step, bool) and 1 <= step <= last:
        return
    if not last:
        raise InputError(f"--step is {step!r}, but {status.name} has taken no step yet. Let it train first.")
    taken = f"{steps_done} step{'s' * (steps_done != 1)}"
    failed = f", and failed in step {last}" if last > steps_done else ""
    raise InputError(
        f"--step is {step!r}, but {status.name} has taken {taken}{failed}. Give a step from 1 to {last}."
    )


@dataclass
class _Replay:
    folder: RunFolder
    file: JobFile | None
    overrides: Overrides
    address: str | None
    in_process: bool

    def run(self, start: SaveId | None, step: int) -> list[StageResult]:
        steps_done = start.step if start else 0
        launches = launches_between(self.folder, steps_done, step)
        first = None if start else launches[0].launch
        stages = plan_stages(launches, partial(self._request, needs_first_weights=first))
        steps = f"steps {steps_done + 1} to {step}" if steps_done + 1 < step else f"step {step}"
        origin = f"the checkpoint at step {steps_done}" if start else "the first weights"
        print_stderr(f"Replaying {steps}, from {origin}.")
        runner = StageRunner(self.folder, start, (lambda *_: None) if self.in_process else show_output)
        results: list[StageResult] = []
        with contextlib.ExitStack() as stack:
            scratch = None
            for stage in stages:
                request, is_last = stage.request, stage is stages[-1]
                opened = open_backend(
                    request.job, self.address, in_process=self.in_process, code=request.code
                )
                with located(JobFile(request.job, request.folder)), opened as backend:
                    if not (scratch or is_last):
                        scratch = stack.enter_context(
                            scratch_place("replay", self._shared_place(backend.address))
                        )
                    results.append(runner.run(stage, backend, None if is_last else scratch))
                if results[-1].report.error:
                    break
        return results

    def _shared_place(self, controller_address: str) -> str | None:
        """Returns a place that all nodes see, or None if the ranks are on this machine."""
        return None if controller_address.startswith("127.") else self.folder.store.url.rpartition("/")[0]

    def _request(self, launch: Launch, *, needs_first_weights: Launch | None) -> LaunchRequest:
        file = amend_job(launch.job, self.file.folder if self.file else Path(launch.folder), self.overrides)
        for change in compare_jobs(launch.job, file.job):
            if change.effect == "forbidden":
                raise InputError(
                    f"This cannot change in a replay: {change}. The run's state would mean nothing under it. "
                    "Leave that --set out."
                )
        if not file.folder.is_dir():
            self.folder.warn(
                f"{file.folder} is not here. If the recipe reads files in it, name the job file instead."
            )
        with located(file):
            code = take_snapshot(file.folder, file.job) if self.file else self._code(launch)
            if launch is needs_first_weights:
                source = _first_weights(file, code)
            else:
                source = first_weights_again(file, self.folder.warn)
        request = LaunchRequest(_without_audit(file.job), file.folder, code, source, launch)
        return replace(request, in_process=self.in_process)

    def _code(self, launch: Launch) -> Code:
        try:
            return inherited_code(self.folder, launch.code) or code_of(self.folder, launch)
        except CodeLost:
            raise CodeLost(
                f"{self.folder.store.url} no longer has the snapshot of the code that took these steps. "
                "To use the code as it is now, give the job file in place of the run."
            ) from None


def _first_weights(file: JobFile, code: Code) -> WeightSource | None:
    try:
        return to_start(file, code).source
    except InputError as error:
        raise InputError(
            f"No good checkpoint comes before that step, so the replay needs the first weights. {error}"
        ) from None


def _without_audit(job: Job) -> Job:
    """An audit changes no step, and a replay has no rank to replace."""
    return job.model_copy(update={"guard": job.guard.model_copy(update={"audit": 0.0})})
