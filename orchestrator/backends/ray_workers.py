"""Workers on Ray: tasks for the `threads` backend, actors for `processes`."""

import contextlib
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.backends.interface import Capacity
from orchestrator.backends.ray_capacity import CapacityMonitor
from orchestrator.backends.ray_gang import GangScheduler
from orchestrator.backends.ray_queue import QueueMember
from orchestrator.process import ProcessId
from orchestrator.protocol.messages import WorkerConfig
from orchestrator.sharing import Allotment, Demand, bundle_of
from orchestrator.spec import Job, TrainingSchedulerBackend
from orchestrator.worker.forked import Preload, run_in_fork
from orchestrator.worker.main import serve

_NODE_REPLY_TIMEOUT_S = 3.0  # How long a replacement waits for the replaced worker's node to answer.
_NODE_IS_GONE = ray.exceptions.TaskUnschedulableError, ray.exceptions.ActorUnschedulableError

Failure = Callable[[], str | None]  # Returns why Ray has failed permanently, or None.


def _serve(config: WorkerConfig) -> None:
    serve(config, ray.get_runtime_context().get_node_id())


def _serve_in_fork(config: WorkerConfig, preload: Preload) -> None:
    run_in_fork(partial(serve, config, ray.get_runtime_context().get_node_id()), preload)


def _call(call: Callable[[], Any]) -> Any:
    return call()


class _RemoteCall(NamedTuple):
    node: str
    asked_at: float
    then: Callable[[Any], None]


class _Rank:
    def serve(self, config: WorkerConfig) -> None:
        _serve(config)


class _RayWorkers(ABC):
    has_processes = True
    heals: bool

    def __init__(self, job: Job, failure: Failure) -> None:
        self._failure = failure
        self.address: str = ray.util.get_node_ip_address()
        needs = bundle_of(job.resources)
        self._per_node = job.ranks_per_node
        self._tensor_size = job.parallel.tensor  # This many ranks must share a node.
        self._monitor = CapacityMonitor(dict(needs), self._per_node, self._tensor_size)
        self._gang = GangScheduler(needs, self._per_node, self._tensor_size)
        self._queue: QueueMember | None = None
        self._least_ranks = job.ranks.min
        self._suspect_nodes: set[str] = set()
        self._options: dict[str, Any] = {
            "num_cpus": needs.pop("CPU"),
            "num_gpus": needs.pop("GPU", 0),
            "memory": needs.pop("memory", None),
            "resources": needs,
        }
        self._calls: dict[int, Any] = {}
        # The node of each worker that we placed ourselves, rather than leaving it to Ray.
        self._sent: dict[int, tuple[str, WorkerConfig]] = {}
        self._unplaced: dict[int, WorkerConfig] = {}  # The workers for which there is no node yet.
        self._pending_calls: dict[Any, _RemoteCall] = {}  # The calls of `run_on` that have not returned.

    def capacity(self) -> Capacity:
        failure, capacity = self._failure(), self._monitor.capacity
        if self._suspect_nodes and (rest := capacity.without(self._suspect_nodes)).ranks >= self._least_ranks:
            capacity = rest
        return replace(capacity, failure=failure) if failure else capacity

    def avoid(self, node: str) -> None:
        self._suspect_nodes.add(node)

    def allotment(self, demand: Demand) -> Allotment:
        self._queue = self._queue or QueueMember(demand, lambda: self._monitor.nodes)
        self._queue.demand = demand
        return self._queue.allotment

    def leave_queue(self) -> None:
        if self._queue:
            self._queue.close()
            self._queue = None

    def fits_now(self, ranks: int) -> bool:
        return self._gang.fits_now(ranks)

    def release_scheduling_lock(self) -> None:
        self._gang.release_scheduling_lock()

    def start(self, config: WorkerConfig) -> None:
        # Ray keeps sending work to a dead node for up to a minute, so we avoid nodes that do not answer.
        silent = {pending.node for pending in self._pending_calls.values()}
        if self._per_node is None and self._tensor_size == 1 and not (silent or self.capacity().avoided):
            self._start(config, "DEFAULT")
            return
        taken = Counter(node for node, _ in self._sent.values())
        nodes = [
            node
            for node in self.capacity().nodes
            if node not in silent and self._has_capacity(node, taken[node])
        ]
        if nodes and all(
            time.monotonic() > each.asked_at + _NODE_REPLY_TIMEOUT_S for each in self._pending_calls.values()
        ):
            node = max(nodes, key=lambda node: (taken[node] % self._tensor_size > 0, taken[node]))
            self._sent[config.worker] = node, config
            # The next query of the cluster corrects this estimate.
            self._monitor.free[node] = self._monitor.free.get(node, 0) - 1
            self._start(config, NodeAffinitySchedulingStrategy(node, soft=False))
        else:
            self._unplaced[config.worker] = config

    def _has_capacity(self, node: str, taken: int) -> bool:
        free = self._monitor.free.get(node, 0)
        if self._per_node is None:
            return taken % self._tensor_size > 0 or free >= self._tensor_size
        return taken < self._per_node and (taken > 0 or free >= self._per_node)

    @abstractmethod
    def _start(self, config: WorkerConfig, strategy: Any) -> None: ...

    def exits(self) -> dict[int, str]:
        self._gang.renew_lock()
        self.await_calls(0)
        for worker in list(self._unplaced):
            self.start(self._unplaced.pop(worker))
        workers = {call: worker for worker, call in self._calls.items()}
        ended = ray.wait(list(workers), num_returns=len(workers), timeout=0)[0] if workers else []
        exits = {}
        for worker in (workers[call] for call in ended):
            error = _error_of(self._calls.pop(worker))
            # We chose the node from an outdated view of the cluster.
            if isinstance(error, _NODE_IS_GONE) and worker in self._sent:
                config = self._sent[worker][1]
                self.release(worker)
                self._unplaced[worker] = config
            else:
                exits[worker] = " ".join(str(error).split()) if error else "it returned"
        return exits

    def release(self, worker: int) -> None:
        for known in (self._calls, self._sent, self._unplaced):
            known.pop(worker, None)

    def kill(self, worker: int, node: str | None, process: ProcessId | None) -> None:
        # Ray only asks a process to exit, which a frozen process cannot do.
        if process and process.is_local:
            process.kill()
        elif process and node:
            self.run_on(node, process.kill, lambda _: None)
        self.release(worker)

    def run_on(self, node: str, call: Callable[[], Any], then: Callable[[Any], None]) -> None:
        there: Any = NodeAffinitySchedulingStrategy(node, soft=False)
        answer = ray.remote(num_cpus=0, max_retries=0, scheduling_strategy=there)(_call).remote(call)
        self._pending_calls[answer] = _RemoteCall(node, time.monotonic(), then)

    def await_calls(self, timeout_s: float) -> None:
        if asked := list(self._pending_calls):
            for answer in ray.wait(asked, num_returns=len(asked), timeout=timeout_s)[0]:
                # The call fails if Ray declares the node dead.
                with contextlib.suppress(ray.exceptions.RayError):
                    self._pending_calls.pop(answer).then(ray.get(answer, timeout=_NODE_REPLY_TIMEOUT_S))

    def close(self) -> None:
        self._monitor.close()
        self._gang.release_scheduling_lock()


class Tasks(_RayWorkers):
    """Runs workers as Ray tasks. Ray reuses a finished task's process, in which torch is already imported."""

    heals = False

    def __init__(self, job: Job, failure: Failure) -> None:
        super().__init__(job, failure)
        # Retries are off, since the controller would not know of them. A process that has used a GPU is not
        # reused, since it never frees its GPU memory.
        self._task = ray.remote(max_retries=0, max_calls=1 if job.resources.gpus else 0, **self._options)(
            _serve
        )

    def _start(self, config: WorkerConfig, strategy: Any) -> None:
        self._calls[config.worker] = self._task.options(scheduling_strategy=strategy).remote(config)

    def kill(self, worker: int, node: str | None, process: ProcessId | None) -> None:
        if worker in self._calls:
            ray.cancel(self._calls[worker], force=True)
        super().kill(worker, node, process)


class Actors(_RayWorkers):
    """Runs workers as Ray actors, each in a new process."""

    heals = True

    def __init__(self, job: Job, failure: Failure) -> None:
        super().__init__(job, failure)
        self._class: Any = ray.remote(max_restarts=0, **self._options)(_Rank)
        self._actors: dict[int, Any] = {}

    def _start(self, config: WorkerConfig, strategy: Any) -> None:
        actor = self._actors[config.worker] = self._class.options(scheduling_strategy=strategy).remote()
        self._calls[config.worker] = actor.serve.remote(config)

    def release(self, worker: int) -> None:
        # Killing a new actor would block if Ray has failed. Its processes then end with the node.
        if (actor := self._actors.pop(worker, None)) is not None and not self._failure():
            ray.kill(actor)
        super().release(worker)


class Forks(_RayWorkers):
    """Runs each worker in a new process, as `Actors` does, but forks that from a Ray task.

    Ray reuses the task's process, so only its first worker waits for the imports.
    """

    heals = True

    def __init__(self, job: Job, failure: Failure, preload: Preload) -> None:
        super().__init__(job, failure)
        self._preload = preload
        self._task = ray.remote(max_retries=0, **self._options)(_serve_in_fork)

    def _start(self, config: WorkerConfig, strategy: Any) -> None:
        task = self._task.options(scheduling_strategy=strategy)
        self._calls[config.worker] = task.remote(config, self._preload)

    def kill(self, worker: int, node: str | None, process: ProcessId | None) -> None:
        if process is None and worker in self._calls:  # Otherwise the task ends when its fork is killed.
            ray.cancel(self._calls[worker], force=True)
        super().kill(worker, node, process)


def ray_backend(job: Job, failure: Failure, preload: Preload | None = None) -> Tasks | Actors | Forks:
    if job.backend is TrainingSchedulerBackend.THREADS:
        return Tasks(job, failure)
    return Forks(job, failure, preload) if preload else Actors(job, failure)


def _error_of(call: Any) -> Exception | None:
    try:
        ray.get(call)
    except ray.exceptions.RayError as error:
        return error
    return None
