"""One writer for each run.

A controller claims the next ownership number, which only one can win, and writes below that number alone.
So a controller that was paused, and wakes after another took over, can harm nothing.
"""

import contextlib
import shlex
import threading
import time
from typing import Self

from orchestrator.errors import InputError, RunError
from orchestrator.process import ProcessId
from orchestrator.runs.code import Code
from orchestrator.runs.folder import RunFolder, code_key, owner_key
from orchestrator.runs.records import Claim, Launch, Request, Status

_RENEW_EVERY_S = 0.25


class TakenOver(RunError):
    """Another controller owns the run now."""


def refuse_if_live(status: Status | None) -> None:
    if status and status.is_live:
        raise InputError(
            f"{status.name} is already {status.state}, at step {status.step}. "
            f"To end it: orchestrator stop {shlex.quote(status.path)}"
        )


class Ownership:
    """Holds the run during a `with` block, and keeps publishing `status`, which renews the claim."""

    def __init__(self, run: RunFolder, status: Status, lease_s: float) -> None:
        self.run = run
        self.status = status
        self.number = 0
        self._claim = Claim(controller=ProcessId.current(), time=time.time(), lease_s=lease_s)
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="ownership", daemon=True)

    def __enter__(self) -> Self:
        claim = self._claim.model_dump_json().encode()
        try:
            while True:
                last = max(self.run.owners(), default=0)
                refuse_if_live(self.run.status_under(last) if last else None)
                self.number = last + 1
                if self.run.store.put_if_absent(self.key("claim.json"), claim):
                    break
            self._publish(durable=False)
        except OSError as error:
            raise InputError(
                f"The run cannot be written to {self.run.store.url}: {error.strerror}. "
                "Make room or allow writing there, or set storage to another folder.",
                setting="storage",
            ) from None
        self._renewer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewer.join()
        with contextlib.suppress(TakenOver, OSError):  # Left unpublished, the run reads as lost.
            self._publish(durable=True)

    def key(self, name: str) -> str:
        return owner_key(self.number, name)

    def confirm(self) -> None:
        """Call before writing. Our own claim is gone if the folder was moved aside."""
        if self.run.claim(self.number + 1) or self.run.claim(self.number) != self._claim:
            raise TakenOver(f"{self.run.name} was taken over or moved, so this controller leaves it alone.")

    def record_launch(self, launch: Launch, code: Code) -> None:
        self.confirm()
        self.run.store.put(code_key(launch.code), code.model_dump_json().encode())
        self.run.store.put(self.key("launch.json"), launch.model_dump_json().encode())

    def take_requests(self) -> list[Request]:
        store = self.run.store
        keys = [key for key in store.list(self.key("requests")) if key.endswith(".json")]
        requests = [Request.model_validate_json(store.get(key)) for key in keys]
        for key in keys:
            store.delete(key)
        return requests

    def _publish(self, *, durable: bool) -> None:
        self.confirm()
        status = self.status.model_copy(update={"updated_at": time.time()})
        self.run.store.put(self.key("status.json"), status.model_dump_json().encode(), durable=durable)

    def _renew(self) -> None:
        # On a thread of its own, so that a slow commit does not look like a dead controller.
        while not self._released.wait(_RENEW_EVERY_S):
            with contextlib.suppress(TakenOver, OSError):
                self._publish(durable=False)
