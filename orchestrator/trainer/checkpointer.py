"""Decides when a rank saves during one attempt, and waits for the controller's commits."""

import time

from orchestrator.checkpoint.manifest import SaveId
from orchestrator.checkpoint.retention import is_irreplaceable
from orchestrator.comm.attempt import Attempt
from orchestrator.protocol.client import OrderSignals
from orchestrator.protocol.messages import RETRY_AFTER_S, SaveResult, Train
from orchestrator.trainer.saver import Saver
from orchestrator.trainer.state import TrainState
from orchestrator.trainer.triggers import is_due


class Checkpointer:
    """All ranks make the same calls at the same steps. Only one save is in flight at a time."""

    def __init__(
        self, state: TrainState, saver: Saver, attempt: Attempt, order: Train, signals: OrderSignals
    ) -> None:
        self._state = state
        self._saver = saver
        self._attempt = attempt
        self._order = order
        self._signals = signals
        self._saved_step = order.checkpoint.step if order.checkpoint else 0
        self._step_in_flight: int | None = None
        self._last_result = SaveResult(step=self._saved_step, is_committed=True, frozen=order.frozen)

    @property
    def has_unsaved_steps(self) -> bool:
        return self._state.progress.step > self._saved_step

    def was_interrupted(self) -> bool:
        """Asks all ranks whether the end of an earlier attempt cut a save short."""
        begun = max(SaveId(*each) for each in self._attempt.group.gather(self._saver.last_begun))
        if begun <= (self._order.checkpoint or SaveId(0, 0, 0)):
            return False
        # If a checkpoint has that step already, it is from before the step's evaluation.
        self._saved_step = min(self._saved_step, begun.step - 1)
        return True

    def is_due(self) -> bool:
        """Whether the job's settings ask for a save of this step."""
        policy, progress = self._state.job.checkpoint, self._state.progress
        return self.has_unsaved_steps and (
            is_irreplaceable(progress, policy) or is_due(policy.every, progress)
        )

    def save_if_due(self, *, requested: bool, was_evaluated: bool = False) -> None:
        """An evaluation changes the state, so after one a step is saved even if it was saved before."""
        policy, progress = self._state.job.checkpoint, self._state.progress
        must_keep = is_irreplaceable(progress, policy)
        if (self.has_unsaved_steps or was_evaluated) and (
            requested or must_keep or is_due(policy.every, progress)
        ):
            self.wait_for_commit()
            self._begin()
            if must_keep:  # Training waits, so that this step's state is still there if the save fails.
                self.wait_for_commit()
                if self._last_result.lost_a_file:
                    self._begin()
                    self.wait_for_commit()
                while not (self._last_result.is_committed or self._last_result.is_pending):
                    self._retry()

    def save_now(self) -> None:
        self.save_if_due(requested=True)
        self.wait_for_commit()

    def wait_for_commit(self) -> None:
        """Returns when the save in flight is committed or has failed."""
        signals, step = self._signals, self._step_in_flight
        if step is not None:
            with self._attempt.timer.during("checkpoint"):
                self._attempt.client.wait(lambda: signals.save_result and signals.save_result.step == step)
            assert signals.save_result is not None
            self._last_result, self._step_in_flight = signals.save_result, None

    def retry_until_committed(self) -> None:
        while not self._last_result.is_committed:
            self._retry()

    def _retry(self) -> None:
        time.sleep(RETRY_AFTER_S)
        self._begin()
        self.wait_for_commit()

    def _begin(self) -> None:
        save = SaveId(self._state.progress.step, self._order.owner, self._order.attempt)
        self._signals.save_result = None
        with self._attempt.timer.during("checkpoint"):
            self._saver.begin(save, self._last_result.frozen, self._attempt)
        self._saved_step = self._step_in_flight = save.step
