"""What the controllers of recipes and of commands share: take the news, then move to the next state."""

import contextlib
import signal
import time
from abc import ABC, abstractmethod

from orchestrator.backends import Backend
from orchestrator.control.crew import Crew, Worker
from orchestrator.control.mandate import Mandate
from orchestrator.control.restarts import RestartPolicy
from orchestrator.control.signals import Interruption
from orchestrator.control.staffing import Staffing
from orchestrator.control.states import Ended, Gathering, State, Training, Waiting
from orchestrator.errors import Interrupted
from orchestrator.rank.messages import Message
from orchestrator.runs.journal import Journal
from orchestrator.runs.ownership import Ownership
from orchestrator.runs.records import Request

_CHORES_EVERY_S = 0.2


class ControlLoop(ABC):
    def __init__(self, mandate: Mandate, ownership: Ownership, journal: Journal) -> None:
        self._mandate = mandate
        self._ownership = ownership
        self._journal = journal
        self._build = mandate.build(ownership.run)
        self._restarts = RestartPolicy(mandate.job.recovery)
        self._state: State = Waiting()
        self._ending: Ended | None = None  # Where the run goes once it has saved.
        self._chores_at = 0.0
        self.has_launched = False  # Until then, nothing has happened to the run.

    @property
    def saved_step(self) -> int:
        return 0

    def run(self, backend: Backend, interruption: Interruption) -> Ended:
        crew = self._crew = Crew(backend, self._build, self._journal.output)
        self._staffing = Staffing(crew, self._mandate.running_job, self._journal)
        crew.attempt, at_once = self._journal.status.attempt, False
        try:
            while not isinstance(self._state, Ended):
                self._do_chores(interruption)
                for worker, message in crew.poll():
                    self._take(worker, message)
                self._state = self._advance(self._state)
            return self._state
        except Interrupted:
            at_once = True
            raise
        finally:
            crew.close(at_once=at_once)

    @abstractmethod
    def _take(self, worker: Worker, message: Message) -> None: ...

    @abstractmethod
    def _gather(self, state: Gathering) -> State: ...

    @abstractmethod
    def _train(self, state: Training) -> State: ...

    def _advance(self, state: State) -> State:
        match state:
            case Waiting():
                return self._ending or (Gathering() if self._staffing.await_room() else state)
            case Gathering():
                return self._gather(state)
            case Training():
                return self._train(state)
        return state

    def _do_chores(self, interruption: Interruption) -> None:
        if interruption.signal and not self._ending:
            self._stop(f"got {signal.Signals(interruption.signal).name}", " A second signal leaves at once.")
        if time.monotonic() < self._chores_at:
            return
        self._chores_at = time.monotonic() + _CHORES_EVERY_S
        with contextlib.suppress(OSError):  # Trouble with the store delays the record, and not the training.
            self._journal.flush()
            for request in self._ownership.take_requests():
                self._obey(request)
        self._staffing.notice_drains()

    def _obey(self, request: Request) -> None:
        if request.ranks is not None:
            self._staffing.resize(request.ranks)
        elif not self._ending:
            self._stop("was asked to stop")

    def _stop(self, why: str, more: str = "") -> None:
        self._ending = Ended("stopped", f"it {why}")
        self._journal.event("stop", f"Saving and stopping, since the run {why}.{more}")
