"""Starts and ends workers, and knows which of them are the ranks of the present attempt."""

from collections.abc import Iterator, Sequence
from itertools import count

from orchestrator.backends import Backend
from orchestrator.control.health import HealthMonitor, heartbeat_interval_s
from orchestrator.control.output import Output, OutputCollector
from orchestrator.control.rendezvous import RendezvousRelay
from orchestrator.control.server import ControlServer, OpenServer
from orchestrator.control.worker import Lost, Worker
from orchestrator.planning import Pins
from orchestrator.protocol.messages import (
    Build,
    Failed,
    Hello,
    Message,
    OutputLines,
    Ready,
    Rendezvous,
    StepMetrics,
    WorkerConfig,
    WorkerHeartbeat,
)

_CHECK_EVERY_S = 0.1
_EXIT_GRACE_S = 3.0  # How long a worker that was told to exit has before it is killed.
# A thread gets longer. It cannot be killed, and it aborts the process if it is inside torch at exit.
_THREAD_EXIT_GRACE_S = 30.0
_LEAST_CONTROLLER_TIMEOUT_S = 20.0  # A worker waits at least this long for an unreachable controller.


class WorkerGroup:
    """All the workers of one controller. `close` leaves none of them running.

    It passes their output to an `OutputCollector`, and kills those that its `HealthMonitor` finds unhealthy.
    """

    def __init__(
        self, backend: Backend, build: Build, output: Output, open_server: OpenServer = ControlServer
    ) -> None:
        self.backend = backend
        self._build = build
        self._recovery = build.job.recovery
        self.server = open_server(backend.address, heartbeat_interval_s(self._recovery))
        self._output = OutputCollector(backend, build.secrets, output)
        self.health = HealthMonitor(self._recovery, self.server, self._output)
        self.members: Sequence[Worker] = ()  # The workers of the present attempt, in order of rank.
        self.attempt = 0
        # The last step whose metrics are recorded. Pings carry it, so that workers can drop earlier rows.
        self.recorded = 0
        self._workers: dict[int, Worker] = {}
        self._numbers = count(1)
        self._relay = RendezvousRelay()
        self._checked_at = self._attempt_began_at = 0.0

    @property
    def now(self) -> float:
        return self.server.now

    @property
    def workers(self) -> list[Worker]:
        """The workers that have not been told to exit, in order of slot."""
        return sorted((w for w in self._workers.values() if w.stopping_since is None), key=lambda w: w.slot)

    @property
    def is_deadlocked(self) -> bool:
        return self.health.is_deadlocked(self.members, self._attempt_began_at)

    @property
    def waits_for_room(self) -> bool:
        """Whether new workers wait for others to exit. Ranks that must share a node need just that room."""
        job = self._build.job
        share_nodes = job.parallel.tensor > 1 or job.ranks_per_node is not None
        return share_nodes and any(worker.stopping_since is not None for worker in self._workers.values())

    def pin(self, pins: Pins | None) -> None:
        """Makes the workers that connect from now on keep to the plan's files, and not list their own."""
        self._build = self._build.model_copy(update={"pins": pins})

    def start_workers(self, wanted: int) -> None:
        """Starts workers until `wanted` are staying. Those that do not fit wait in Ray, holding nothing."""
        if self._workers and not self.backend.has_processes:
            return  # Two threads would undo each other's changes to this process's folder and modules.
        if self.waits_for_room:
            return
        staying = [worker for worker in self.workers if not worker.leaving]
        taken = {worker.slot for worker in staying}
        free = (slot for slot in count() if slot not in taken)
        for _, slot in zip(range(wanted - len(staying)), free, strict=False):
            number = next(self._numbers)
            self._workers[number] = Worker(number, slot, slot, self.now, self.server.expect(number))
            config = WorkerConfig(
                host=self.backend.address,
                port=self.server.port,
                token=self.server.token,
                worker=number,
                heartbeat_every_s=heartbeat_interval_s(self._recovery),
                controller_timeout_s=max(_LEAST_CONTROLLER_TIMEOUT_S, 2 * self._recovery.heartbeat_timeout_s),
                own_process=self.backend.has_processes,
            )
            self.backend.start(config)

    def stop_worker(self, worker: Worker) -> None:
        """Tells a worker to exit, or kills it if it has nothing to finish or must not be used again."""
        if worker.number not in self._workers or worker.stopping_since is not None:
            return
        # A worker that is not ready has nothing to finish. A preempted process must not go back to Ray's
        # pool, where its end would kill the next task too. Nor must one that computes wrongly.
        must_be_killed = worker.is_preempted or worker.is_outvoted or not worker.ready
        if worker.hello is None or (self.backend.has_processes and must_be_killed):
            self._remove(worker, kill=True)
        else:
            worker.stopping_since = self.now
            self.server.close_sending_side(worker.number)

    def begin_attempt(self, members: Sequence[Worker]) -> None:
        self.members, self.attempt = members, self.attempt + 1
        self._attempt_began_at = self.now
        self.recorded = 0
        self.server.acknowledge(0)

    def assign_ranks(self) -> None:
        """Gives the members their new rank numbers. Call it once the attempt is running.

        Until then, logs and events name each worker by the rank that the user last saw.
        """
        for rank, worker in enumerate(self.members):
            worker.rank = rank

    def send(self, worker: Worker, message: Message | bytes) -> None:
        if worker.number in self._workers:
            self.server.send(worker.number, message)

    def broadcast(self, message: Message) -> None:
        """Sends a message to every member of the present attempt."""
        data = message.encode()
        for worker in self.members:
            self.send(worker, data)

    def poll(self, timeout_s: float = 0.05) -> Iterator[tuple[Worker, Message]]:
        """Yields the messages that the controller must act on, and handles the others itself.

        A worker has already been removed when its `Lost` is yielded. The same holds for its `Failed`, unless
        it stays to save.
        """
        for number, message in self.server.receive(timeout_s):
            if isinstance(message, Rendezvous):
                self._relay.add(message)
            elif (worker := self._workers.get(number)) and (passed_on := self._handle(worker, message)):
                yield worker, passed_on
        if keys := self._relay.take_due(len(self.members), self.now):
            self.broadcast(keys)
        if self.now >= self._checked_at + _CHECK_EVERY_S:
            self._checked_at = self.now
            self.server.acknowledge(self.recorded)
            yield from self._remove_dead_workers()

    def close(self, *, at_once: bool = False) -> None:
        try:
            for worker in self.workers:
                self.stop_worker(worker)
            while self._workers and not at_once:
                list(self.poll())
            self.backend.await_calls(0 if at_once else _EXIT_GRACE_S)
        finally:
            for worker in list(self._workers.values()):
                self._remove(worker, kill=True)
            self.server.close()

    def _handle(self, worker: Worker, message: Message | None) -> Message | None:
        """Returns the message for the controller, if any. `message` is None if the socket closed."""
        is_stopping = worker.stopping_since is not None
        match message:
            case WorkerHeartbeat():
                worker.heartbeat = (message, self.now)
            case OutputLines():
                self._output.collect(worker, message)
            case Hello():
                worker.hello = message
                place = {"rank": worker.slot, "world_size": max(w.slot for w in self._workers.values()) + 1}
                self.send(
                    worker, self._build.model_copy(update=place | {"joins_late": self._attempt_began_at > 0})
                )
            case None:
                self._remove(worker, kill=not is_stopping)
                return None if is_stopping else Lost(how="its process ended", vanished=True)
            case Failed():
                worker.is_outvoted |= message.got_wrong is not None
                if not message.stays_to_save:
                    self._remove(worker, kill=worker.is_outvoted and self.backend.has_processes)
                return None if is_stopping else self._output.redact(message)
            case StepMetrics() if (message.media or message.skips) and not is_stopping:
                return self._output.redact_logged_texts(message)
            case Ready():
                worker.ready, worker.copies_at = True, message.copies_at
                return None if is_stopping else message
            case _:
                return None if is_stopping else message
        return None

    def _remove_dead_workers(self) -> Iterator[tuple[Worker, Message]]:
        """Kills the workers that are overdue to exit, never started, or are unhealthy."""
        exits = self.backend.exits()
        grace_s = _EXIT_GRACE_S if self.backend.has_processes else _THREAD_EXIT_GRACE_S
        for worker in list(self._workers.values()):
            if worker.stopping_since is not None:
                if self.now > worker.stopping_since + grace_s:
                    self._remove(worker, kill=True)
            # If the worker has connected, its last message or the end of its socket is about to arrive, and
            # says more than the backend does.
            elif worker.number in exits and worker.connection.heard_at is None:
                self._remove(worker, kill=True)
                yield worker, Lost(how=f"it did not start: {exits[worker.number]}")
            elif self.backend.has_processes and (how := self.health.check(worker)):
                self._remove(worker, kill=True)
                yield worker, Lost(how=how)

    def _remove(self, worker: Worker, *, kill: bool) -> None:
        del self._workers[worker.number]
        self._output.collect_rest(worker, is_killed=kill)
        self.server.forget(worker.number)
        if kill:
            hello = worker.hello
            self.backend.kill(worker.number, hello.node if hello else None, hello.process if hello else None)
        else:
            self.backend.release(worker.number)
