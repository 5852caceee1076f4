"""`drill` trains a job's first steps twice, once untouched and once with faults, and compares the runs."""

import contextlib
import dataclasses
import os
import time
from functools import partial

from orchestrator.api import launch_requests
from orchestrator.api.job_source import JobSource, load_job_source
from orchestrator.api.lookup import Place, located
from orchestrator.api.scratch import scratch_place
from orchestrator.checkpoint.catalog import history
from orchestrator.cluster.connection import open_backend
from orchestrator.control.drill import LEAST_STEPS, DrillResult, Outage, choose_faults, first_difference
from orchestrator.control.launch_request import FaultPlan, LaunchRequest
from orchestrator.control.session import run_controller
from orchestrator.errors import InputError, RunError
from orchestrator.planning import layout_of
from orchestrator.protocol.faults import Fault
from orchestrator.reporting.progress import ProgressView
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records import Event, Status
from orchestrator.slurm.variables import has_several_nodes
from orchestrator.spec import Checkpointing, Job, Overrides, Ranks
from orchestrator.store import open_store

_LONGEST_FREEZE_S = 5.0


def drill(
    job: JobSource,
    *,
    steps: int = 21,
    seed: int = 0,
    overrides: Overrides = (),
    storage: Place | None = None,
    address: str | None = None,
    quiet: bool = False,
) -> DrillResult:
    """Finds state that the recipe has not declared. `seed` chooses the faults.

    Both runs are kept in a temporary folder, which is made under `storage` if that is given. On a cluster,
    give a `storage` that every node sees. The job's own run is not touched.
    """
    if steps < LEAST_STEPS:
        raise InputError(f"A drill of {steps} steps has no room for its faults. Give {LEAST_STEPS} or more.")
    file = load_job_source(job, overrides)
    with located(file), contextlib.ExitStack() as stack:
        request = launch_requests.to_start(file)
        if storage is None and has_several_nodes(os.environ):
            storage = file.folder  # Each node of a Slurm job has a temporary folder of its own.
        scratch = stack.enter_context(scratch_place("drill", storage))
        # Forked workers all hash strings alike. That would hide a recipe that depends on the order of a set,
        # which changes in a real resume.
        opened = open_backend(file.job, address, in_process=False, code=request.code, forks=False)
        backend = stack.enter_context(opened)
        capacity = backend.capacity().ranks
        copy = file.job.parallel.ranks_per_copy
        ranks = max(file.job.ranks.min, min(file.job.ranks.max, capacity) // copy * copy)
        request = dataclasses.replace(request, job=_shortened(file.job, steps, ranks))
        runs = [RunFolder(open_store(f"{scratch}/{name}")) for name in ("untouched", "drilled")]

        untouched = FaultPlan(weights={})
        with ProgressView(quiet=quiet) as view:
            view.info(f"First, {steps} steps untouched.")
            most = _run_to_end(runs[0], request, untouched, view).most_ranks or 1
        resize_to = ranks - 1 or (2 if min(most, capacity) > 1 else None)
        why_not = "there is work or room for only one rank"
        if not layout_of(file.job).same_bits_at_any_size:
            resize_to, why_not = None, "this layout rounds differently at another size"
        drilled = FaultPlan(choose_faults(seed, steps, ranks, resize_to), weights={})
        with _OutageTimer(drilled, quiet=quiet) as timer:
            timer.info("Now the same steps, with faults.")
            status = _run_to_end(runs[1], request, drilled, timer)
        if drilled.faults:
            raise RunError(f"The drill proves nothing, since this never happened: {drilled.faults[0]}.")
        weights = untouched.weights or {}, drilled.weights or {}
        difference = first_difference(weights, (runs[0].steps(), runs[1].steps()), drilled.fired)
    unresized = () if resize_to else (f"no resize was tried, since {why_not}",)
    return DrillResult(
        steps=steps,
        match=difference is None,
        outages=tuple(timer.outages),
        difference=difference,
        notes=(*status.caveats, *unresized),
    )


def _shortened(job: Job, steps: int, ranks: int) -> Job:
    heartbeat_s = min(job.recovery.heartbeat_timeout_s, _LONGEST_FREEZE_S)
    changes = {
        "steps": steps,
        "epochs": None,
        "ranks": Ranks(min=ranks, max=ranks),
        "checkpoint": Checkpointing.model_validate({"every": 4, "keep": 1, "best": job.checkpoint.best}),
        "evaluate": job.evaluate.model_copy(update={"patience": None}),
        "loggers": (),
        "recovery": job.recovery.model_copy(update={"max_restarts": 10, "heartbeat_timeout": heartbeat_s}),
    }
    return job.model_copy(update=changes)


def _run_to_end(run: RunFolder, request: LaunchRequest, fault_plan: FaultPlan, view: ProgressView) -> Status:
    """Runs the job under `fault_plan`, and resumes it after each stop.

    This process is already connected to its Ray, so no address is needed.
    """
    request = dataclasses.replace(request, fault_plan=fault_plan)
    backend = partial(open_backend, request.job, None, in_process=False)
    while (status := run_controller(run, request, backend, view)).state == "stopped":
        request = dataclasses.replace(
            request.after(launch_requests.last_launch(run)), checkpoints=tuple(history(run))
        )
    return status


class _OutageTimer(ProgressView):
    """Times each fault, from when it fires until the run finishes the first step that needed the recovery."""

    def __init__(self, fault_plan: FaultPlan, *, quiet: bool) -> None:
        super().__init__(quiet=quiet)
        self._fault_plan = fault_plan
        self._open: list[tuple[Fault, float]] = []
        self.outages: list[Outage] = []

    def on_event(self, event: Event) -> None:
        if event.kind == "fault":
            if (fault := self._fault_plan.fired[-1]).action == "wait_for_all_workers":
                return
            self._open.append((fault, time.monotonic()))
        super().on_event(event)

    def on_status(self, status: Status) -> None:
        super().on_status(status)
        for fault, since in list(self._open):
            if status.step >= fault.step + (fault.phase in ("update", "between")):
                self._open.remove((fault, since))
                self.outages.append(Outage(fault=str(fault), seconds=time.monotonic() - since))
