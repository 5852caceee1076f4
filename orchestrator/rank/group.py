"""The ranks of one attempt, as a Gloo group that any of them can walk away from.

A collective that a frozen peer blocks cannot be aborted. So each one is started, then polled, and if a new
order comes first it is left running: it and its buffers are parked, and never used again.
"""

import contextlib
import json
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from orchestrator.rank.link import Link, Signals
from orchestrator.rank.messages import Rendezvous

_POLL = timedelta(milliseconds=20)
_FORMING = timedelta(seconds=30)
_FOREVER = timedelta(days=7)  # Whether a peer is slow or gone is for the controller to say.
_LENGTH_BYTES = 8


class GroupBroken(Exception):
    """A peer is gone. This rank's own state is sound."""


class Group:
    def __init__(self, link: Link, signals: Signals, attempt: int, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._link = link
        self._slot_bytes = 1024
        self._work: Any = None
        self.board = _Board(link, signals, attempt)  # Gloo holds only its C++ half.
        self._gloo: Any = self._form(self.board) if size > 1 else None

    def close(self) -> None:
        """Closing the sockets frees any peer that waits for this rank."""
        parked = [self._work, self._gloo]
        self._work = self._gloo = None
        if parked[1] is not None:
            threading.Thread(target=_release, args=(parked,), name="parked group", daemon=True).start()

    def gather(self, value: Any) -> list[Any]:
        """Every rank's JSON value, in rank order. Floats arrive with all their bits."""
        if self.size == 1:
            return [value]
        data = json.dumps(value).encode()
        while True:  # Twice at most: the slots grow to the longest value, on all ranks alike.
            framed = (len(data).to_bytes(_LENGTH_BYTES) + data).ljust(self._slot_bytes)[: self._slot_bytes]
            slots = torch.empty(self.size, self._slot_bytes, dtype=torch.uint8)
            self.all_gather(slots.view(-1), torch.frombuffer(bytearray(framed), dtype=torch.uint8))
            rows = [row.tobytes() for row in slots.numpy()]
            ends = [_LENGTH_BYTES + int.from_bytes(row[:_LENGTH_BYTES]) for row in rows]
            fitted, self._slot_bytes = max(ends) <= self._slot_bytes, max(1024, 2 * max(ends))
            if fitted:
                return [json.loads(row[_LENGTH_BYTES:end]) for row, end in zip(rows, ends, strict=True)]

    def broadcast(self, tensor: torch.Tensor, source: int) -> None:
        if self.size > 1 and tensor.numel():
            options = dist.BroadcastOptions()
            options.rootRank = source
            self._run(lambda: self._gloo.broadcast([tensor], options))

    def all_to_all(self, received: torch.Tensor, sent: torch.Tensor, from_each: Sequence[int]) -> None:
        """Sends each rank an even share of `sent`. `from_each` counts the elements that come back."""
        to_each = [sent.numel() // self.size] * self.size
        self._run(
            lambda: self._gloo.alltoall_base(received, sent, from_each, to_each, dist.AllToAllOptions())
        )

    def all_gather(self, whole: torch.Tensor, part: torch.Tensor) -> None:
        self._run(lambda: self._gloo.allgather([list(whole.view(self.size, -1))], [part]))

    def _run(self, start: Callable[[], Any]) -> None:
        with self._link.doing("waiting for peers"):
            try:
                self._work = start()
                while not self._work.is_completed():
                    with contextlib.suppress(RuntimeError):  # The poll ran out, or the wait below will say.
                        self._work.wait(_POLL)
                        break
                    self._link.check()
                self._work.wait()
            except RuntimeError as error:
                raise GroupBroken(str(error)) from None
            self._work = None

    def _form(self, board: "_Board") -> Any:
        # First wait for the slowest to arrive, so that the short timeout covers only the connecting.
        board.set(f"here {self.rank}", b"")
        self._link.wait(
            lambda: all(board.has(f"here {rank}") for rank in range(self.size)), "waiting for peers"
        )
        formed: Future[Any] = Future()

        def connect() -> None:
            gloo: Any = dist.ProcessGroupGloo
            try:
                options = gloo._Options()
                options._devices = [gloo.create_device(hostname=self._link.address)]
                options._timeout = _FORMING
                group = gloo(board, self.rank, self.size, options)
                group.set_timeout(_FOREVER)
                formed.set_result(group)
            except Exception as error:
                formed.set_exception(GroupBroken(str(error)))
            self._link.wake()

        threading.Thread(target=connect, name="rendezvous", daemon=True).start()
        self._link.wait(formed.done, "waiting for peers")
        return formed.result()


def _release(parked: list[Any]) -> None:
    if parked[0] is not None:
        with contextlib.suppress(RuntimeError):
            parked[0].wait()
    parked.clear()


class _Board(dist.Store):  # type: ignore[name-defined, misc]
    """Where ranks leave their addresses for each other. The controller relays them, so no port is opened."""

    def __init__(self, link: Link, signals: Signals, attempt: int) -> None:
        super().__init__()
        self._link = link
        self._values = signals.rendezvous
        self._attempt = attempt

    def has(self, key: str) -> bool:
        return (self._attempt, key) in self._values

    def set(self, key: str, value: Any) -> None:
        self._link.send(Rendezvous(attempt=self._attempt, values={key: bytes(value)}))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._values[self._attempt, key]

    def wait(self, keys: list[str], timeout: timedelta = _FORMING) -> None:
        if not self._link.await_news(lambda: all(map(self.has, keys)), _FORMING.total_seconds()):
            raise RuntimeError(f"No peer published {keys}.")
