"""What the controller knows about one worker."""

from dataclasses import dataclass

from orchestrator.control.server import WorkerConnection
from orchestrator.protocol.messages import Address, Hello, Message, RendezvousOffer, WorkerHeartbeat


class Lost(Message):
    """The controller makes this message itself, for a worker that ended without reporting why."""

    how: str
    vanished: bool = False  # Whether its socket just closed, as when the process is killed.


@dataclass(eq=False)
class Worker:
    """The controller's record of a worker. A worker keeps its `number` for life, while its rank may change.

    Ranks are given out in the order of slots. A replacement takes the slot of the worker that it replaces.
    """

    number: int
    slot: int
    rank: int
    requested_at: float  # When the backend was asked to start it.
    connection: WorkerConnection
    hello: Hello | None = None  # None until the worker has connected.
    offer: RendezvousOffer | None = None
    heartbeat: tuple[WorkerHeartbeat, float] | None = None  # The last one, and when it arrived.
    spool_offset: int = 0  # How many bytes of its spool have been logged.
    ready: bool = False
    holds_state: bool = False  # Whether it holds the training state or a part of it, for others to heal from.
    copies_at: Address | None = None  # Where it serves its copies of the state, if the layout has any.
    is_preempted: bool = False  # It got a signal or its node is draining, so its process is about to end.
    is_outvoted: bool = False  # An audit has found that it computes wrongly.
    only_saves: bool = False  # After a failure it takes no more steps, but its state may yet be saved.
    stalled_at: float | None = None  # When it was found stalled, and asked for its stack.
    stopping_since: float | None = None  # When it was told to exit.

    @property
    def node(self) -> str:
        return self.hello.node if self.hello else ""

    @property
    def holds_copies(self) -> bool:
        """Whether the next attempt may need this worker's copies, even if it is no rank of that attempt."""
        return self.holds_state and self.copies_at is not None

    @property
    def leaving(self) -> bool:
        """Whether the worker is to be replaced. It is kept until it can go without any state being lost."""
        return self.is_preempted or self.only_saves
