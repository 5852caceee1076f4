"""Runs the real controller against a fake clock, server, backend and workers.

Nothing here opens a socket, starts a process or sleeps. Each time that the controller polls the server, the
clock moves on by one tick and the workers do that tick's work. The run's folder is in memory.
"""

import contextlib
from dataclasses import dataclass, field

from orchestrator.api.launch_requests import to_start
from orchestrator.backends import Capacity
from orchestrator.batching import Position
from orchestrator.checkpoint.manifest import Part, Progress, SaveId, State
from orchestrator.control.server import WorkerConnection
from orchestrator.control.session import run_controller
from orchestrator.placement import ModelTensor
from orchestrator.planning import Inventory, layout_of
from orchestrator.process import ProcessId
from orchestrator.protocol import messages as m
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records import Platform, Request
from orchestrator.sharing import allot
from orchestrator.spec import load_job
from tests.control.memory_store import MemoryStore

TICK_S = 0.25
STEP_S = 1.0
STARTUP_S = 2.0  # From the start of a worker until it connects.
_LONGEST_RUN_S = 600.0  # Turns a controller that never ends into a failure.

RECIPE_JOB = {"recipe": "unused:Recipe", "steps": 20, "batching": {"size": 24, "splits": 4}}
BUILT = m.BuildResult(
    inventory=Inventory(
        tensors=[ModelTensor(dtype="F32", shape=(8,), names=("weight",), trainable=True)],
        train_length=240,
        eval_length=None,
        steps_per_epoch=10,
        hooks=(),
    ),
    platform=Platform(processor="fake", threads=1, torch="none"),
    device_bytes=2**30,
    caveats=(),
)
_EMPTY_TREE = {part: {"dict": []} for part in ("model", "buffers", "extra_state")}
_EMPTY_TREE |= {part: {"list": []} for part in ("frozen", "eval_mode", "optimizers")}


class FakeClock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


class FakeServer:
    """Stands in for `ControlServer`. It hands messages straight to the fake workers."""

    port, token = 0, "token"

    def __init__(self, cluster):
        self._cluster = cluster
        self._inbox = []
        self.connections = {}
        self.is_closed = False

    @property
    def now(self):
        return self._cluster.clock.now

    def expect(self, worker):
        return self.connections.setdefault(worker, WorkerConnection(address="10.0.0.1"))

    def send(self, worker, message):
        message = m.Message.decode(message) if isinstance(message, bytes) else message
        self._cluster.workers[worker].receive(message)

    def deliver(self, worker, message):
        """Queues a message from a worker. None is the end of its socket."""
        if connection := self.connections.get(worker):
            connection.heard_at = connection.message_at = self.now
            self._inbox.append((worker, message))

    def receive(self, timeout_s):
        self._cluster.tick()
        arrived, self._inbox = self._inbox, []
        return iter(arrived)

    def acknowledge(self, recorded, *, now=False):
        pass

    def close_sending_side(self, worker):
        self._cluster.workers[worker].die()

    def forget(self, worker):
        del self.connections[worker]

    def close(self):
        self.is_closed = True


class FakeBackend:
    """A cluster with a capacity of `slots` ranks, which a test may change at any time."""

    address, has_processes = "10.0.0.1", True

    def __init__(self, cluster):
        self._cluster = cluster
        self.slots = 8
        self.reserved = 0  # How many of the slots other jobs are using.
        self.heals = True
        self.draining = self.avoided = frozenset()
        self.failure = None
        self.start_error = None  # While this is set, workers end before they connect.
        self.held = set()  # The workers that were started, and neither killed nor released.
        self.killed = []
        self.other_jobs = []  # The `Demand` of each job that arrived after this one. All are on one node.
        self.demand = None  # What this job has in the queue.

    def capacity(self):
        return Capacity(self.slots, "It is fake.", {}, self.draining, self.avoided, self.failure)

    def avoid(self, node):
        self.avoided |= {node}

    def allotment(self, demand):
        self.demand = demand
        own = demand.model_copy(update={"held": {"node": demand.connected} if demand.held else {}})
        return allot(own.id, {"node": {"CPU": self.slots}}, {}, [own, *self.other_jobs])

    def leave_queue(self):
        self.demand = None

    def fits_now(self, ranks):
        return ranks <= self.slots - self.reserved

    def release_scheduling_lock(self):
        pass

    def start(self, config):
        self.held.add(config.worker)
        self._cluster.workers[config.worker] = FakeWorker(self._cluster, config.worker)

    def exits(self):
        waiting = [number for number in self.held if self._cluster.workers[number].state == "queued"]
        return dict.fromkeys(waiting, self.start_error) if self.start_error else {}

    def release(self, worker):
        self.held.remove(worker)
        self._cluster.workers[worker].state = "dead"

    def kill(self, worker, node, process):
        self.killed.append(worker)
        self.release(worker)

    def run_on(self, node, call, then):
        then(call())

    def await_calls(self, timeout_s):
        pass


class FakeWorker:
    """Answers orders as a real worker does. Tests call `die`, `freeze`, `hang` and `fail` on it."""

    def __init__(self, cluster, number):
        self._cluster = cluster
        self.number = number
        self.node = f"node-{number}"
        self.spool = cluster.folder / f"spool-{number}"
        self.started_at = cluster.clock.now
        self.state = "queued"  # Later "running", "hung", "frozen" or "dead".
        self.step = None  # The step of the state that it holds in memory.
        self.order = None  # The `Train` or `Execute` that it is carrying out.
        self.received = []
        self._activity = ("idle", 0.0, True)

    def send(self, message):
        self._cluster.server.deliver(self.number, message)

    def die(self):
        if self.state != "dead":
            self.state = "dead"
            self.send(None)

    def freeze(self):
        self.state = "frozen"

    def hang(self, *, warm=True):
        self.state = "hung"
        self.set_activity("working", warm=warm)

    def fail(self, summary, *, kind="exception", stays_to_save=False):
        attempt = self.order.attempt if self.order else 0
        self.send(
            m.Failed(kind=kind, summary=summary, attempt=attempt, step=self.step, stays_to_save=stays_to_save)
        )
        self.order = None
        if not stays_to_save:
            self.die()

    def exit_script(self, status):
        self.order = None
        self.send(m.Exited(status=status))
        self._offer()

    def set_activity(self, doing, *, warm=True):
        if doing != self._activity[0]:
            self._activity = (doing, self._cluster.clock.now, warm)

    def tick(self):
        cluster, now = self._cluster, self._cluster.clock.now
        if self.state == "queued":
            has_room = len(cluster.running) < cluster.backend.slots - cluster.backend.reserved
            if now >= self.started_at + STARTUP_S and has_room:
                self.state = "running"
                process = ProcessId(host=self.node, pid_space="fake", pid=self.number, started_s=0)
                self.send(m.Hello(process=process, node=self.node, spool=str(self.spool)))
        elif self.state in ("running", "hung"):
            doing, since, warm = self._activity
            self.send(m.WorkerHeartbeat(doing=doing, for_s=now - since, warm=warm))

    def receive(self, message):
        self.received.append(message)
        if self.state != "running":
            return
        cluster = self._cluster
        match message:
            case m.Build() if cluster.job.command:
                self._offer()
            case m.Build():
                cluster.on_build(self)
            case m.Prepare():
                self.send(m.Ready(copies_at=None if message.plan else m.Address(self.node, self.number)))
            case m.Donate():
                self.order = None
            case m.Train():
                self.order = message
                cluster.attempts.setdefault(message.attempt, FakeAttempt(cluster)).members.append(self)
            case m.Execute():
                self.order = message
                cluster.on_execute(self)
            case m.Pause() if isinstance(self.order, m.Execute):
                self.exit_script(128 + 15)
            case m.Pause() | m.Save() | m.SaveResult() if isinstance(self.order, m.Train):
                cluster.attempts[self.order.attempt].receive(message)

    def _offer(self):
        self.send(m.RendezvousOffer(address=self.node, port=29500, gpus=()))
        self.send(m.Ready())


@dataclass
class FakeAttempt:
    """The ranks of one attempt, which take their steps together."""

    cluster: "FakeCluster"
    members: list[FakeWorker] = field(default_factory=list)
    order: m.Train | None = None  # Rank 0's order, once the group has formed.
    step: int = 0
    saved_step: int = 0
    failed_step: int | None = None  # The step whose save failed last.
    next_step_at: float = 0.0
    pause: m.Pause | None = None
    wants_save: bool = False
    is_saving: bool = False
    is_over: bool = False

    def receive(self, message):
        match message:
            case m.Pause():
                self.pause = message
            case m.Save():
                self.wants_save = True
            case m.SaveResult():
                self.is_saving = False
                self.saved_step = message.step if message.is_committed else self.saved_step
                self.failed_step = None if message.is_committed else message.step

    def tick(self, number):
        if self.is_over:
            return
        present = [w for w in self.members if w.state != "dead" and w.order and w.order.attempt == number]
        running = [worker for worker in present if worker.state == "running"]
        if len(present) < len(self.members):
            self.is_over = True
            for worker in running:
                worker.send(m.GroupFailed(attempt=number, error="a peer closed its connection"))
        elif len(running) < len(self.members) or self.cluster.is_partitioned:
            for worker in running:
                worker.set_activity("waiting for peers")
        elif self.order is None:
            self._start()
        elif not self.is_saving and self.cluster.clock.now >= self.next_step_at:
            self._work()

    def _start(self):
        order = self.order = self.members[0].order
        holders = [*self.members, *(self.cluster.workers[donor.port] for donor in order.donors)]
        in_memory = [worker.step for worker in holders if worker.step is not None]
        self.saved_step = order.checkpoint.step if order.checkpoint else 0
        if in_memory and layout_of(self.cluster.job).heals_from_memory:
            self.step, source = max(in_memory) - self.cluster.copies_lag, "memory"
            self.cluster.copies_lag = 0
        else:
            self.step, source = self.saved_step, "checkpoint" if order.checkpoint else "first weights"
        for worker in self.members:
            worker.step = self.step
            worker.set_activity("idle")
        self.pause = m.Pause(save=True) if order.only_to_save else self.pause
        self.next_step_at = self.cluster.clock.now + STEP_S
        self.members[0].send(m.Started(attempt=order.attempt, step=self.step, source=source))

    def _work(self):
        is_finished = self.step == self.cluster.job.steps
        if is_finished or self.pause:
            if (is_finished or self.pause.save) and self.step not in (self.saved_step, self.failed_step):
                self._save()
                return
            self.is_over = True
            finished = "all steps are done" if is_finished else None
            for worker in self.members:
                worker.send(
                    m.Paused(attempt=self.order.attempt, step=self.step, finished=finished, pauses={})
                )
            return
        self.step += 1
        self.next_step_at = self.cluster.clock.now + STEP_S
        for worker in self.members:
            worker.step = self.step
        row = {"step": self.step, "loss": 1 / self.step, "lr": 0.1, "samples": 24, "weight": 24}
        self.members[0].send(m.StepMetrics(attempt=self.order.attempt, values=row, seconds=STEP_S))
        every = self.cluster.job.checkpoint.every
        if self.wants_save or (every and every.unit == "steps" and self.step % every.count == 0):
            self._save()

    def _save(self):
        self.wants_save, self.is_saving = False, True
        save = SaveId(self.step, self.order.owner, self.order.attempt)
        progress = Progress(step=self.step, position=Position(kind="fixed"))
        state = State(progress=progress, tree=_EMPTY_TREE, weights={})
        nothing = {"tensors": {}, "frozen": (), "unchanged": {}, "files": {}, "replica": {}, "non_finite": ()}
        error = self.cluster.save_error
        self.cluster.save_times.append(self.cluster.clock.now)
        for rank, worker in enumerate(self.members):
            part = Part(id=save, rank=rank, state=None if rank else state, **nothing)
            worker.send(m.SaveReport(id=save, part=None if error else part, error=error))


class FakeCluster:
    """One run of a controller. A test schedules what happens with `at_step`, `at_time` and `when`."""

    def __init__(self, folder):
        self.folder = folder
        self.clock = FakeClock()
        self.server = FakeServer(self)
        self.backend = FakeBackend(self)
        self.run_folder = RunFolder(MemoryStore())
        self.job = None
        self.workers = {}  # Every worker that was ever started, by number.
        self.attempts = {}
        self.on_build = lambda worker: worker.send(BUILT)
        self.on_execute = lambda worker: None
        self.is_partitioned = False  # Whether the ranks are cut off from each other, but not from us.
        self.save_error = None  # While this is set, every save fails with it.
        self.copies_lag = 0  # The next attempt finds copies from this many steps ago.
        self.save_times = []
        self.status = None
        self.output = []
        self._events = []
        self._triggers = []

    def run(self, **settings):
        """Runs a job to its end. Checks that every scheduled action happened, and that no worker is left."""
        usual = {} if "command" in settings else RECIPE_JOB | {"checkpoint": {"every": "never"}}
        with contextlib.chdir(self.folder):
            request = to_start(load_job({"name": "run", "ranks": 2} | usual | settings))
        self.job = request.job
        try:
            return run_controller(
                self.run_folder,
                request,
                lambda: contextlib.nullcontext(self.backend),
                self,
                open_server=lambda host, ping_every_s: self.server,
                clock=self.clock,
            )
        finally:
            assert not self._triggers, "a scheduled action never happened"
            assert not self.backend.held and not self.backend.demand and self.server.is_closed

    def tick(self):
        self.clock.now += TICK_S
        assert self.clock.now < _LONGEST_RUN_S, "the controller never ended"
        if self._triggers and self._triggers[0][0]():
            self._triggers.pop(0)[1]()
        for worker in self.workers.values():
            worker.tick()
        for number, attempt in self.attempts.items():
            attempt.tick(number)

    # Scheduling what happens. Actions happen once each, in the order in which they were scheduled.

    def when(self, condition, action):
        self._triggers.append((condition, action))

    def at_step(self, step, action):
        """Acts once the controller has recorded this step of a running attempt."""
        self.when(lambda: self.status.state == "running" and self.status.step == step, action)

    def at_time(self, time_s, action):
        self.when(lambda: self.clock.now >= time_s, action)

    def request(self, action, ranks=None):
        """Does what `orchestrator stop` and `orchestrator resize` do."""
        self.run_folder.request(Request(action=action, ranks=ranks))

    # Looking at what happened.

    @property
    def running(self):
        return [worker for worker in self.workers.values() if worker.state not in ("queued", "dead")]

    def rank(self, rank):
        return self.workers[self.status.ranks[rank].pid]

    def events(self, kind):
        return [event for event in self._events if event.kind == kind]

    @property
    def starts(self):
        """The number of ranks, the source of the state and the first step of each attempt."""
        return [(e.facts["ranks"], e.facts["source"], e.facts["step"]) for e in self.events("attempt")]

    @property
    def saved_steps(self):
        return [event.facts["step"] for event in self.events("checkpoint")]

    @property
    def recorded_steps(self):
        return [row["step"] for row in self.run_folder.metrics()]

    # The journal calls these.

    def on_status(self, status):
        self.status = status

    def on_event(self, event):
        self._events.append(event)

    def on_output(self, line):
        self.output.append((line.rank, line.text))
