"""A backend starts, polls and ends single workers. Everything else goes over each worker's own socket."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from orchestrator.process import ProcessId
from orchestrator.protocol.messages import WorkerConfig
from orchestrator.sharing import Allotment, Demand


@dataclass(frozen=True)
class Capacity:
    """How many ranks the cluster could hold if no other job were using it."""

    ranks: int
    description: str  # A sentence that compares what a rank needs with what the nodes have.
    nodes: Mapping[str, int] = field(default_factory=dict)  # The ranks of each node that could hold one.
    draining: frozenset[str] = frozenset()  # The nodes that are about to shut down.
    avoided: frozenset[str] = frozenset()  # The nodes that `Backend.avoid` has left out.
    failure: str | None = None  # Why no worker can ever start again, as when the embedded Ray has died.
    is_shutting_down: bool = False  # Whether the head or the controller's node is draining.

    def without(self, nodes: Collection[str]) -> "Capacity":
        rest = {node: ranks for node, ranks in self.nodes.items() if node not in nodes}
        return replace(
            self, ranks=sum(rest.values()), nodes=rest, avoided=frozenset(self.nodes.keys() - rest)
        )


class Backend(Protocol):
    """The contract of a backend. No method may block for long, since failures must be handled at once."""

    @property
    def address(self) -> str:
        """The address at which workers reach this machine."""

    @property
    def has_processes(self) -> bool:
        """Whether workers run outside this process, so that one can die or freeze by itself."""

    @property
    def heals(self) -> bool:
        """Whether the survivors of a failure go on. If not, all ranks start anew from a checkpoint."""

    def capacity(self) -> Capacity: ...

    def avoid(self, node: str) -> None:
        """Leaves a node out of the capacity from now on, whenever the others can hold the fewest ranks."""

    def allotment(self, demand: Demand) -> Allotment:
        """Tells the other jobs on the cluster what this one wants and holds, and returns what it may hold.

        The first call joins the cluster's queue. A later call may answer from an earlier call's demand.
        """

    def leave_queue(self) -> None:
        """Gives up this job's place in the queue, if it has one."""

    def fits_now(self, ranks: int) -> bool:
        """Returns whether so many ranks could start together.

        Asking holds no resources, and shows the demand to an autoscaler. If the answer is True, this job
        holds the cluster's scheduling lock, and other jobs wait until `release_scheduling_lock`.
        """

    def release_scheduling_lock(self) -> None:
        """Lets other jobs schedule. Call it once the workers are placed, or are no longer wanted."""

    def start(self, config: WorkerConfig) -> None:
        """Starts a worker, which runs `serve(config, node)` once there is capacity. That may be never."""

    def exits(self) -> dict[int, str]:
        """Returns the workers that have ended by themselves since the last call, and how each ended."""

    def release(self, worker: int) -> None:
        """Frees the resources of a worker that has exited by itself, or is about to."""

    def kill(self, worker: int, node: str | None, process: ProcessId | None) -> None:
        """Ends a worker in any state: waiting for capacity, stuck or frozen."""

    def run_on(self, node: str, call: Callable[[], Any], then: Callable[[Any], None]) -> None:
        """Runs `call` on a node. If the node answers, a later `exits` or `await_calls` gives `then` the
        result.
        """

    def await_calls(self, timeout_s: float) -> None:
        """Waits up to `timeout_s` for the calls that `run_on` has made."""

    def close(self) -> None: ...
