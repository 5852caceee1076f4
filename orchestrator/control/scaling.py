"""How many workers the run should have, and which of them make up the next attempt."""

from collections.abc import Callable

from orchestrator.backends import Capacity
from orchestrator.control.queueing import QueuedRun
from orchestrator.control.worker import Worker
from orchestrator.control.worker_group import WorkerGroup
from orchestrator.planning import layout_of
from orchestrator.runs.journal import Journal
from orchestrator.spec import Job, Parallel

_PLACEMENT_TIMEOUT_S = 60.0  # A worker that has not connected after this long is waiting behind another job.
_STARTUP_WAIT_S = 10.0
_GRANT_DELAY_S = 3.0  # Ray takes a moment to grant even resources that are free.


def order_by_rank(ready: list[Worker], parallel: Parallel, most: int) -> list[Worker]:
    """Returns up to `most` workers in rank order.

    They make up whole copies of the model, with each tensor group on one node.
    """
    open_groups: dict[str, list[Worker]] = {}
    ordered: list[Worker] = []
    for worker in ready:
        group = open_groups.setdefault(worker.node, [])
        group.append(worker)
        if len(group) == parallel.tensor:
            ordered += group
            group.clear()
    return ordered[: min(len(ordered), most) // parallel.ranks_per_copy * parallel.ranks_per_copy]


class ScalingPolicy:
    def __init__(self, worker_group: WorkerGroup, job: Job, journal: Journal) -> None:
        self._worker_group = worker_group
        self._journal = journal
        self._job = job
        self._queue = QueuedRun(worker_group.backend, job, journal)
        self._min_ranks = job.ranks.min
        self._requested = job.ranks.max if worker_group.backend.has_processes else 1
        self._backoff_until = self._lacked_capacity_at = 0.0
        # Whether the next attempt waits for every wanted worker. An injected fault can ask for that.
        self.waits_for_all_workers = False

    @property
    def _most(self) -> int:
        """The workers that the run could use: those requested, but no more than a step has work for.

        That limit comes from the plan, so it is not yet known to a resize that arrives earlier.
        """
        copy, most = self._job.parallel.ranks_per_copy, self._journal.status.most_ranks or self._requested
        return max(min(self._requested, most) // copy, 1) * copy

    @property
    def _required(self) -> int:
        return min(self._min_ranks, self._most)

    @property
    def _wanted(self) -> int:
        """The number of workers to aim for: as many as the run could use and the other jobs leave it."""
        allotted = self._queue.allotment.ranks
        return self._most if allotted is None else max(min(allotted, self._most), self._required)

    @property
    def _staying(self) -> list[Worker]:
        """The workers that are not to be replaced. If the run shrinks, it keeps the first of them."""
        return self._queue.order_to_keep([w for w in self._worker_group.workers if not w.leaving])

    @property
    def lacks_capacity(self) -> bool:
        """Whether the minimum number of ranks is out of reach. Workers that are starting are in reach."""
        if self._queue.allotment.ranks == 0:
            return True
        worker_group = self._worker_group
        unplaced = sum(
            w.hello is None and worker_group.now > w.requested_at + _PLACEMENT_TIMEOUT_S
            for w in worker_group.workers
        )
        return min(worker_group.backend.capacity().ranks, self._wanted - unplaced) < self._required

    @property
    def needs_new_members(self) -> bool:
        """Whether an attempt that started now would have another number of ranks than the present one."""
        return len(self._worker_group.members) != len(self._usable())

    @property
    def expects_more(self) -> bool:
        """Whether a worker's start is put off, or one that the cluster has capacity for is still starting."""
        worker_group, staying = self._worker_group, self._staying
        is_coming = any(not w.ready and worker_group.now < w.requested_at + _STARTUP_WAIT_S for w in staying)
        has_capacity = sum(worker.ready for worker in staying) < worker_group.backend.capacity().ranks
        is_put_off = worker_group.now < self._backoff_until or worker_group.waits_for_room
        return is_put_off or (is_coming and has_capacity)

    def share_cluster(self) -> None:
        """Keeps the run's entry in the cluster's queue up to date, and learns what the run may hold."""
        staying, status = self._staying, self._journal.status
        self._queue.update(self._required, self._most, staying)
        # Surplus workers that have not connected go at once, or Ray would give them the room that is freed.
        surplus = len(staying) - (0 if self._queue.allotment.ranks == 0 else self._wanted)
        for worker in [worker for worker in reversed(staying) if not worker.hello][: max(surplus, 0)]:
            self._worker_group.stop_worker(worker)
        if (
            status.state == "running"
            and (reason := self._queue.why_small(len(status.ranks))) != status.reason
        ):
            self._journal.update(reason=reason)

    def poll_capacity(self) -> bool:
        """Returns whether the minimum number of ranks can start now. If not, it records why the run waits."""
        backend, least, allotment = self._worker_group.backend, self._required, self._queue.allotment
        capacity = backend.capacity()
        if not allotment.shows_demand:
            backend.release_scheduling_lock()
        elif backend.fits_now(least):
            if capacity.ranks >= least and allotment.ranks != 0:
                self._journal.update(queue_place=None)
                return True
            # The room is another job's, or on a node that `capacity` does not show yet.
            backend.release_scheduling_lock()
        self._record_wait(capacity)
        return False

    def _record_wait(self, capacity: Capacity) -> None:
        least, now, status = self._required, self._worker_group.now, self._journal.status
        if capacity.ranks < least:
            self._lacked_capacity_at = now
            why = f"the cluster has room for {capacity.ranks}. {capacity.description}"
        elif named := self._queue.why_waiting():
            self._lacked_capacity_at, why = now, named
        elif now > self._lacked_capacity_at + _GRANT_DELAY_S:
            why = f"other work is using the cluster. {capacity.description}"
        else:
            return
        reason, place = f"Waiting for {least} rank{'s' * (least > 1)}: {why}", self._queue.allotment.place
        if (reason, place) != (status.reason, status.queue_place):
            self._journal.update(state="pending", reason=reason, queue_place=place, ranks=())
        if reason != status.reason:
            self._journal.event("waiting", reason)

    def back_off(self, delay_s: float) -> None:
        self._backoff_until = self._worker_group.now + delay_s

    def replenish(self) -> None:
        """Starts missing workers and stops surplus ones.

        It spares members, so it is safe in an attempt. A surplus worker stays while its copies may be needed.
        """
        members, surplus = set(self._worker_group.members), len(self._staying) - self._wanted
        for worker in self._worker_group.workers:
            if worker not in members and (worker.leaving or (surplus > 0 and not worker.holds_copies)):
                self._worker_group.stop_worker(worker)
                surplus -= not worker.leaving
        for worker in self._misplaced():
            self._worker_group.stop_worker(worker)
        if self._worker_group.now >= self._backoff_until:
            self._worker_group.start_workers(self._wanted)
        if sum(worker.hello is not None for worker in self._worker_group.workers) >= self._required:
            self._worker_group.backend.release_scheduling_lock()

    def _misplaced(self) -> list[Worker]:
        """Returns the workers to start again, if all have connected but some tensor groups are split up.

        The backend sends a replacement to another node if the node of its group is slow to answer.
        """
        staying, size = self._staying, self._job.parallel.tensor
        if size == 1 or len(staying) < self._wanted or not all(worker.hello for worker in staying):
            return []
        needed = {worker for worker in staying if worker.holds_state}.union(self._worker_group.members)
        on_node: dict[str, list[Worker]] = {}
        for worker in sorted(staying, key=lambda worker: worker in needed):
            on_node.setdefault(worker.node, []).append(worker)
        left_over = [own[: len(own) % size] for own in on_node.values() if len(own) % size]
        movable = [own for own in left_over if needed.isdisjoint(own)]
        return min(movable, key=len, default=[]) if len(left_over) > 1 else []

    def adjust(self) -> None:
        """Like `replenish`, but between attempts. Workers that hold the state are the last to be stopped."""
        usable = set(self._usable())
        by_use = sorted(self._staying, key=lambda w: (not w.holds_state, w not in usable, not w.ready))
        for worker in by_use[self._wanted :]:
            if not worker.holds_copies:
                self._worker_group.stop_worker(worker)
        self._worker_group.members = ()
        self.replenish()

    def select_members(self, fits: Callable[[int], bool] = lambda _: True) -> list[Worker]:
        """Returns the members of the next attempt, or an empty list if the attempt should wait.

        Survivors that hold the state go on at once, if their number changes no bit and the model `fits` on so
        few. Any other group waits for the minimum number of ranks, and for any workers that have connected
        and are not yet ready.
        """
        ready, layout = self._usable(), layout_of(self._job)
        if self.waits_for_all_workers:
            self.waits_for_all_workers = len(ready) < self._wanted
            return [] if self.waits_for_all_workers else ready
        if layout.same_bits_at_any_size and any(worker.holds_state for worker in ready) and fits(len(ready)):
            return ready
        if not layout.keeps_model and len(ready) < self._wanted and self.expects_more:
            # Fewer ranks would have to build the model again to grow, and might round differently.
            return []
        is_complete = len(ready) >= self._required and all(w.ready or w.hello is None for w in self._staying)
        return ready if is_complete else []

    def _usable(self) -> list[Worker]:
        return order_by_rank(
            [worker for worker in self._staying if worker.ready], self._job.parallel, self._wanted
        )

    def stop_all_workers(self) -> None:
        self._lacked_capacity_at = self._worker_group.now
        for worker in self._worker_group.workers:
            self._worker_group.stop_worker(worker)
        self._worker_group.backend.release_scheduling_lock()

    def resize(self, ranks: int) -> None:
        self._requested = ranks if self._worker_group.backend.has_processes else 1
        self._journal.event(
            "resize", f"Resizing to {self._most} rank{'s' * (self._most > 1)}.", ranks=self._most
        )

    def check_draining_nodes(self) -> None:
        capacity = self._worker_group.backend.capacity()
        for worker in self._worker_group.workers:
            if worker.hello and worker.hello.node in capacity.draining:
                self.mark_preempted(worker, "is on a node that is draining")
            elif worker.hello and worker.hello.node in capacity.avoided and not worker.leaving:
                self.mark_preempted(worker, "is on a node that has computed wrongly")

    def avoid_node_of(self, worker: Worker, got_wrong: str) -> None:
        """Names the node of a rank that an audit has outvoted, and keeps the run off it if it can."""
        backend, address = self._worker_group.backend, worker.connection.address
        backend.avoid(worker.node)
        then = (
            "The run now avoids that node."
            if worker.node in backend.capacity().avoided
            else "The run stays on that node, since the other nodes have no room for ranks.min."
        )
        text = f"Rank {worker.rank} on {address} computed {got_wrong} wrongly, and is replaced. {then}"
        self._journal.event("audit", text, "warning", rank=worker.rank, node=address, node_id=worker.node)
        if self._job.guard.audit < 1:
            self._journal.caveat(f"{address} has computed wrongly, and not all of its steps were audited")

    def mark_preempted(self, worker: Worker, why: str) -> None:
        if not worker.is_preempted:
            worker.is_preempted = True
            self._journal.event(
                "preemption", f"Rank {worker.rank} {why}, and leaves after a save.", rank=worker.rank
            )
