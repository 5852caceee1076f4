"""Runs workers for a checkpoint task, or to inspect a recipe. It takes no lease, so the run may be live."""

import contextlib
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Protocol

from pydantic import JsonValue

from orchestrator.backends import Backend
from orchestrator.batching import micro_batch_setting
from orchestrator.checkpoint.manifest import Part, SaveId
from orchestrator.control.launch_request import LaunchRequest
from orchestrator.control.output import Output
from orchestrator.control.recorder import describe_failure
from orchestrator.control.restarts import explain
from orchestrator.control.scaling import order_by_rank
from orchestrator.control.worker import Lost, Worker
from orchestrator.control.worker_group import WorkerGroup
from orchestrator.errors import InputError, RunError
from orchestrator.planning import Inventory, Plan, make_plan, program_of
from orchestrator.protocol import messages as m
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records import Platform
from orchestrator.spec import Ranks, Resources

_CONNECT_WAIT_S = 5.0


def probe(request: LaunchRequest, backend: Backend) -> Inventory:
    """Builds the recipe on one worker, and returns what that worker found."""
    if not program_of(request.job).is_managed:
        raise InputError("A job with a command has no plan: the script decides all that.", setting="command")
    with contextlib.closing(WorkerGroup(backend, request.build(None), lambda *_: None)) as worker_group:
        worker_group.start_workers(1)
        return next(
            message.inventory
            for _, message in _messages(worker_group, request)
            if isinstance(message, m.BuildResult)
        )


class Selector(Protocol):
    """Chooses the checkpoint that a task starts from, as `CheckpointSelector` does."""

    run: RunFolder

    def warn(self, text: str, /) -> None: ...

    def renew(self) -> SaveId | None: ...

    def reject(self, reason: str) -> None: ...


@dataclass
class CheckpointTaskRunner:
    request: LaunchRequest
    selector: Selector
    backend: Backend
    output: Output
    result: JsonValue = None
    ranks: int = 0
    platform: Platform | None = None
    parts: list[Part] = field(default_factory=list)  # What the ranks saved, if the task has them save.
    _plan: Plan | None = None

    def run(self, task: m.CheckpointTask) -> Generator[str, None, None]:
        """Runs the task, and yields any predictions in the dataset's order. Ranks that get far ahead wait."""
        request = self.request
        capacity = self.backend.capacity()
        copy = request.running_job.parallel.ranks_per_copy
        if not (ranks := min(request.job.ranks.max, capacity.ranks) // copy * copy):
            raise InputError(
                f"The cluster has no room for {copy} rank{'s' * (copy > 1)}. {capacity.description}",
                setting="resources",
            )
        build = request.build(self.selector.run, must_write=False)
        build = build.model_copy(update={"copies_outputs": task.replay is not None})
        with contextlib.closing(WorkerGroup(self.backend, build, self.output)) as worker_group:
            worker_group.start_workers(ranks)
            finished, next_batch = 0, 0
            early: dict[int, tuple[str, ...]] = {}

            def launch_once_complete() -> None:
                if not worker_group.attempt and self._is_complete(worker_group, ranks):
                    self._launch(worker_group, task)

            for worker, message in _messages(worker_group, request, launch_once_complete):
                match message:
                    case m.BuildResult() if (
                        task.action == "predict" and "predict" not in message.inventory.hooks
                    ):
                        raise InputError(
                            "The recipe has no predict(model, batch). Add it, and name the job file in place "
                            "of the run, so that the code is taken as it is now."
                        )
                    case m.BuildResult():
                        order, self.platform = self._prepare(message, task), message.platform
                        worker_group.pin(order.pins)
                        worker_group.send(worker, order)
                    case m.CheckpointUnreadable() if message.attempt == worker_group.attempt:
                        self.selector.reject(message.reason)
                        self._launch(worker_group, task)
                    case m.Warn():
                        self.selector.warn(message.text)
                    case m.Predicted():
                        early[message.batch] = message.lines
                        while next_batch in early:
                            yield from early.pop(next_batch)
                            next_batch += 1
                        worker_group.recorded = next_batch
                        worker_group.server.acknowledge(next_batch, now=True)
                    case m.SaveReport(part=Part() as part):
                        self.parts.append(part)
                    case m.SaveReport():
                        raise RunError(f"A temporary checkpoint could not be saved: {message.error}.")
                    case m.Finished():
                        self.result, finished = message.result, finished + 1
                        if finished == len(worker_group.members):
                            return

    def _prepare(self, built: m.BuildResult, task: m.CheckpointTask) -> m.Prepare:
        request, job = self.request, self.request.running_job
        # The ranks take no training step together, so any number of them will do.
        ranks = Ranks.model_validate(job.parallel.ranks_per_copy)
        job = job.model_copy(
            update={"ranks": ranks, "schedule": None, "resources": Resources(gpus=job.resources.gpus)}
        )
        # A file that has changed matters only if the task reads it, and is reported then.
        streams = built.inventory.streams.model_copy(update={"problems": ()})
        if self._plan is None and task.action != "export":
            for text in dict.fromkeys(text for split, text in streams.notices if split == task.split):
                self.selector.warn(text)
        inventory = built.inventory.model_copy(update={"streams": streams})
        plan = self._plan = self._plan or make_plan(job, inventory, request.source, request.pins)
        part = plan.for_rank(0) if plan.layout.keeps_model else None
        return m.Prepare(plan=part, horizon=plan.pins.horizon, pins=plan.pins, schedule_changed=True)

    def _is_complete(self, worker_group: WorkerGroup, ranks: int) -> bool:
        """Returns whether enough workers are ready for the task to start.

        A worker that is slow to connect may have found no capacity. Only a split model has to wait for it.
        """
        if self.request.running_job.parallel.splits_model:
            return sum(worker.ready for worker in worker_group.workers) == ranks
        coming = [worker for worker in worker_group.workers if not worker.ready]
        return len(coming) < ranks and all(
            worker.hello is None and worker_group.now > worker.requested_at + _CONNECT_WAIT_S
            for worker in coming
        )

    def _launch(self, worker_group: WorkerGroup, task: m.CheckpointTask) -> None:
        checkpoint, job, plan = self.selector.renew(), self.request.running_job, self._plan
        assert plan is not None
        for worker in worker_group.workers:
            if not worker.ready:
                worker_group.stop_worker(worker)
        worker_group.begin_attempt(
            order_by_rank(worker_group.workers, job.parallel, len(worker_group.workers))
        )
        worker_group.assign_ranks()
        self.ranks = len(worker_group.members)
        for worker in worker_group.members:
            order = m.RunCheckpointTask(
                task=task,
                checkpoint=checkpoint,
                attempt=worker_group.attempt,
                rank=worker.rank,
                world_size=len(worker_group.members),
                plan=None
                if plan.layout.keeps_model
                else plan.for_rank(worker.rank, len(worker_group.members)),
            )
            worker_group.send(worker, order)


def _messages(
    worker_group: WorkerGroup, request: LaunchRequest, after_poll: Callable[[], None] = lambda: None
) -> Iterator[tuple[Worker, m.Message]]:
    """Yields the workers' messages. Any failure raises, since a task has no state that could be lost."""
    group_failure: tuple[float, m.GroupFailed] | None = None
    while not group_failure or worker_group.now < group_failure[0] + request.job.recovery.heartbeat_timeout_s:
        for worker, message in worker_group.poll():
            if isinstance(message, m.Failed) and message.kind == "input":
                raise InputError(message.summary, setting=message.setting)
            if isinstance(message, m.Failed | Lost):
                raise RunError(
                    explain(
                        describe_failure(worker, message, None, micro_batch_setting(request.job.batching))
                    )
                )
            yield worker, message
            # The failure that broke the group should be reported soon, so wait for that.
            if isinstance(message, m.GroupFailed) and message.attempt == worker_group.attempt:
                group_failure = group_failure or (worker_group.now, message)
        after_poll()
        group_failure = (
            group_failure if group_failure and group_failure[1].attempt == worker_group.attempt else None
        )
    raise RunError(f"The ranks lost touch with each other: {group_failure[1].error}")
