"""Runs one worker on a thread of this process, so that a debugger can use the terminal."""

import threading
from collections.abc import Callable
from typing import Any

from orchestrator.backends.interface import Capacity
from orchestrator.process import ProcessId
from orchestrator.protocol.messages import WorkerConfig
from orchestrator.sharing import Allotment, Demand
from orchestrator.worker.main import serve


class InProcess:
    address = "127.0.0.1"
    has_processes = False
    heals = False

    def __init__(self) -> None:
        self._threads: dict[int, threading.Thread] = {}

    def capacity(self) -> Capacity:
        return Capacity(ranks=1, description="This process has room for one rank.")

    def avoid(self, node: str) -> None:
        """Does nothing, since there is no other node."""

    def allotment(self, demand: Demand) -> Allotment:
        return Allotment()

    def leave_queue(self) -> None:
        pass

    def fits_now(self, ranks: int) -> bool:
        return ranks <= 1

    def release_scheduling_lock(self) -> None:
        pass

    def start(self, config: WorkerConfig) -> None:
        thread = threading.Thread(target=serve, args=(config, "this process"), name="rank", daemon=True)
        self._threads[config.worker] = thread
        thread.start()

    def exits(self) -> dict[int, str]:
        ended = [worker for worker, thread in self._threads.items() if not thread.is_alive()]
        return {worker: "its thread ended" for worker in ended if self._threads.pop(worker)}

    def release(self, worker: int) -> None:
        if thread := self._threads.pop(worker, None):
            thread.join()

    def kill(self, worker: int, node: str | None, process: ProcessId | None) -> None:
        """A thread cannot be killed. It exits at its next step, since its socket is closed."""
        self._threads.pop(worker, None)

    def run_on(self, node: str, call: Callable[[], Any], then: Callable[[Any], None]) -> None:
        then(call())

    def await_calls(self, timeout_s: float) -> None:
        pass

    def close(self) -> None:
        pass
