"""Faults that fire at a chosen rank, step and phase, for `drill` and for tests."""

import os
import signal
import threading
from typing import Literal, get_args

from orchestrator.value import Value

RankPhase = Literal[
    "heal",
    "forward",
    "backward",
    "reduce",
    "exchange",
    "update",
    "finish",
    "evaluate",
    "stage",
    "write",
    "written",
    "copy",
    "between",
]
ControllerPhase = Literal["commit", "manifest", "prune"]


class Fault(Value):
    """A fault that fires once, at the first chance from `step` on.

    A step has the number that it will have when it is done. The controller carries out the last three
    actions, at a step boundary: `stop` and `resize` act as they do from the command line, and
    `wait_for_all_workers` holds the run until every replacement worker has joined.

    The phase `backward` lies between the two passes of `backward_whole`.
    In the phase `copy`, a rank has sent half of a copy of its part to a peer.
    In the phase `finish`, the survivors of an earlier failure are finishing a recipe's own step.
    """

    action: Literal["kill", "freeze", "terminate", "hang", "raise", "stop", "resize", "wait_for_all_workers"]
    step: int
    phase: RankPhase | ControllerPhase = "between"
    # If several ranks are named, the fault fires on all of them at once. Its phase must then be one that
    # every rank goes through.
    rank: int | tuple[int, ...] = 0
    call: int = 0  # In a recipe's own step, the fault waits for this call. The first has the number 0.
    resize_to: int | None = None

    @property
    def pauses(self) -> bool:
        return self.action in ("stop", "resize", "wait_for_all_workers")

    @property
    def ranks(self) -> tuple[int, ...]:
        return (self.rank,) if isinstance(self.rank, int) else self.rank

    def is_due(self, phase: str, step: int, call: int = 0) -> bool:
        return phase == self.phase and (step, call) >= (self.step, self.call)

    def fire(self) -> None:
        match self.action:
            case "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            case "freeze":
                os.kill(os.getpid(), signal.SIGSTOP)
            case "terminate":
                os.kill(os.getpid(), signal.SIGTERM)
            case "hang":
                threading.Event().wait()
            case "raise":
                raise RuntimeError(f"a fault was injected at step {self.step}")

    def __str__(self) -> str:
        if self.pauses:
            return f"{self.action}{f' to {self.resize_to}' if self.resize_to else ''} at step {self.step}"
        who = " and ".join(f"rank {rank}" for rank in self.ranks)
        if self.phase in get_args(ControllerPhase):
            who = "the controller"
        return (
            f"{self.action} {who} at step {self.step} ({self.phase}{f', call {self.call}' * bool(self.call)})"
        )
