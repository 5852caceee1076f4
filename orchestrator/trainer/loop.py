"""The training loop of one rank."""

import contextlib

from orchestrator.comm.attempt import Attempt
from orchestrator.comm.group import GroupBroken, PeerFailed
from orchestrator.comm.nccl import uses_nccl
from orchestrator.errors import ReplicasDiffer, RunError, WrongResult
from orchestrator.planning import layout_of
from orchestrator.protocol.client import ControlFlags, OrderSignals, Superseded
from orchestrator.protocol.messages import Paused, Started, Train
from orchestrator.runs.records import Row
from orchestrator.spec.periodic import metric_prefix
from orchestrator.trainer.catch_up import CatchUp, begin_catch_up
from orchestrator.trainer.checkpointer import Checkpointer
from orchestrator.trainer.evaluation import Evaluator
from orchestrator.trainer.healing import Healer
from orchestrator.trainer.periodic_evaluation import evaluate_and_act
from orchestrator.trainer.profiler import Profiler
from orchestrator.trainer.step import StepRunner
from orchestrator.trainer.step_source import StepSource
from orchestrator.trainer.triggers import finish_reason, is_due
from orchestrator.trainer.worker_state import WorkerState


class Trainer:
    """Trains for one attempt.

    Whatever is due between two steps follows from the state, so the next attempt can take up what this one
    left undone.
    """

    def __init__(
        self, worker: WorkerState, attempt: Attempt, order: Train, signals: OrderSignals, healer: Healer
    ) -> None:
        self._worker, self._state = worker, worker.train_state
        self._job = self._state.job
        self._attempt = attempt
        self._order = order
        self._signals = signals
        self._healer = healer
        self._keeps_model = layout_of(self._job).keeps_model
        self._passes = worker.passes(attempt)
        self._steps = StepSource(worker, self._passes, attempt)
        self._step_runner = StepRunner(worker, self._passes, attempt, order.attempt)
        self._evaluator = Evaluator(self._state, self._passes, worker.loader, attempt)
        self._checkpointer = Checkpointer(self._state, worker.saver, attempt, order, signals)
        self._profiler = Profiler(self._job.profile, worker.store, attempt, order)
        self._has_joined = False
        self._catch_up: CatchUp | None = None  # It is set while new ranks get the state in the background.

    def run(self) -> None:
        timer = self._attempt.timer
        try:
            with contextlib.closing(self._profiler):
                finished = self._train()
                is_at_stop = not (finished or self._catch_up) and self._is_at_stop()
                evaluation = self._evaluate_at_stop() if is_at_stop else None
        except GroupBroken:
            raise
        except (Exception, SystemExit):
            with contextlib.suppress(Superseded):  # A save in flight is sound, and may be all that is left.
                self._checkpointer.wait_for_commit()
            raise
        finally:
            self._worker.is_sound = (
                self._has_joined and self._state.is_current and not self._state.is_changing
            )
            self._healer.leave()
            timer.switch(None)
            timer.report()
        step, pauses = (self._catch_up or self._state.progress).step, timer.take_pauses()
        self._attempt.client.send(
            Paused(
                attempt=self._order.attempt,
                step=step,
                finished=finished,
                pauses=pauses,
                is_at_stop=is_at_stop,
                evaluation=evaluation,
            )
        )

    def _train(self) -> str | None:
        """Trains until the run is finished or the controller asks for a pause. Returns why it is finished."""
        if (flags := self._train_while_newcomers_catch_up(self._join())) is None:
            return None
        (save, pause), finished = flags, None
        while True:
            if self._state.progress.step == self._order.save_at and self._save_before_evaluation():
                break
            was_evaluated = self._evaluate_if_due()
            for fault in self._attempt.fire_due_faults("between", self._state.progress.step):
                save, pause = save or fault.action == "stop", pause or fault.pauses
            if self._is_at_stop():
                save = pause = True
            finished = self._finish_reason()
            save = save or bool(finished) or self._state.progress.step == self._order.save_at
            if pause and not save:
                self._healer.before_pause()
            elif not (finished or pause):
                self._healer.between_steps()
            self._checkpointer.save_if_due(requested=save, was_evaluated=was_evaluated)
            if finished or pause:
                break
            save, pause = self._step()
        self._checkpointer.wait_for_commit()
        return finished

    def _join(self) -> ControlFlags:
        """Brings all ranks to the same state, and tells the controller that the attempt has started."""
        attempt, order = self._attempt, self._order
        self._catch_up = begin_catch_up(self._worker, attempt, order, self._signals)
        source = "memory" if self._catch_up else self._healer.heal()
        attempt.timer.at_step = step = self._state.progress.step
        unconfirmed = self._worker.reporter.collect_from_peers(attempt, syncs_outputs=not order.only_to_save)
        owes_a_save = self._checkpointer.was_interrupted()
        if attempt.group.rank == 0:
            catching_up = attempt.group.size - attempt.group.working_size
            started = Started(attempt=order.attempt, step=step, source=source, catching_up=catching_up)
            for message in (started, *unconfirmed):
                attempt.client.send(message)
        attempt.client.progress(warm=False)  # The first step may include compilation, so it gets longer.
        self._has_joined = True
        return ControlFlags(save=owes_a_save or order.only_to_save, pause=order.only_to_save)

    def _train_while_newcomers_catch_up(self, flags: ControlFlags) -> ControlFlags | None:
        """Returns None if the attempt is to pause before all ranks hold the state."""
        if not self._catch_up:
            return flags
        if then := self._catch_up.run(flags, self._step_runner, self._steps, self._step, self._is_work_due):
            self._catch_up = None
        return then

    def _is_work_due(self) -> bool:
        """Whether the ranks have more to do at this step boundary than to take the next step."""
        is_save_due = self._checkpointer.is_due() or self._state.progress.step == self._order.save_at
        return is_save_due or self._is_at_stop() or self._is_evaluation_due() or bool(self._finish_reason())

    def _is_at_stop(self) -> bool:
        return self._order.stop_at is not None and self._state.progress.step >= self._order.stop_at

    def _step(self) -> ControlFlags:
        """Takes one step. Only rank 0 hears from the controller, and passes its flags on in the step."""
        state, attempt = self._state, self._attempt
        step, step_batch = state.progress.step + 1, None
        try:
            with self._profiler.step(step), attempt.timer.step(step):
                step_batch = self._steps.next_batch(state.progress)
                # After a change of settings, a stream's last epoch may turn out to have no step left.
                if self._job.epochs and step_batch.epoch >= self._job.epochs:
                    state.advance(position=state.progress.position.next_epoch())
                    return ControlFlags(save=False, pause=False)
                with attempt.group.attached_to_next_gather(self._before_update) as flags:
                    if not step_batch.micro_batches:  # No pass will carry the flags.
                        attempt.group.gather(None)
                    row = self._step_runner.step(step_batch)
        except ReplicasDiffer:
            state.is_changing = True
            raise
        except (Exception, SystemExit) as error:
            if not self._keeps_model and state.progress.step < step:
                # The step's error is the one to report, whatever becomes of the save.
                with contextlib.suppress(Exception, Superseded):
                    self._save_after_failed_pass(error, has_begun=step_batch is not None)
            if state.runner.has_train_step and state.progress.step < step:
                self._ask_to_redo_unsaved_steps("train_step()", warns=not isinstance(error, WrongResult))
            raise
        self._worker.reporter.report(row, attempt, self._order)
        attempt.client.check()  # After a failure, the survivors may have finished the step without the rest.
        return ControlFlags(*flags.value)

    def _before_update(self) -> ControlFlags:
        self._healer.before_update()
        return self._signals.take_flags()

    def _ask_to_redo_unsaved_steps(self, where: str, *, warns: bool = True) -> None:
        """An error in a hook that may change the state leaves a state that must not be saved."""
        if self._state.is_changing and self._checkpointer.has_unsaved_steps:
            self._worker.has_lost_unsaved_steps = True
            if warns and self._keeps_model:  # In the other layouts, a peer may only have been lost.
                self._attempt.warn(
                    f"An error in {where} has spoiled the state of step {self._state.progress.step}. Unless "
                    "another rank has it, the run goes back to its last checkpoint, redoes the steps, and "
                    "saves."
                )

    def _save_after_failed_pass(self, error: BaseException, *, has_begun: bool) -> None:
        """Has all ranks save the last completed step, since they may have no copies of it.

        `has_begun` is False if the step's samples were still being drawn, so that no rank is in a pass.
        """
        runner, group = self._state.runner, self._attempt.group
        if self._state.is_changing or not self._checkpointer.has_unsaved_steps:
            return
        # A peer that waits inside NCCL cannot be woken safely. A loss or a gradient that is not finite
        # raises `RunError` on all ranks at once, so in that case no peer is waiting.
        is_on_nccl = group.size > 1 and uses_nccl(runner.device, self._job.resources.gpus)
        if is_on_nccl and has_begun and not isinstance(error, RunError | PeerFailed):
            return
        runner.drop_gradients()
        if not isinstance(error, PeerFailed):
            self._passes.abandon()
            group.announce_failure()
        self._checkpointer.save_now()

    def _save_before_evaluation(self) -> bool:
        """Saves a step whose evaluation may spoil it again. Returns whether it did.

        The attempt must then end, because it could not save the same step a second time.
        """
        if not (self._is_evaluation_due() and self._checkpointer.has_unsaved_steps):
            return False
        self._checkpointer.save_now()
        self._checkpointer.retry_until_committed()
        return True

    def _is_evaluation_due(self) -> bool:
        progress = self._state.progress
        if not self._worker.eval_splits or progress.evaluated_step >= progress.step:
            return False
        return is_due(self._job.evaluate.every, progress) or bool(self._finish_reason())

    def _evaluate_if_due(self) -> bool:
        """Returns whether it evaluated."""
        if not self._is_evaluation_due():
            return False
        splits, save_now = self._worker.eval_splits, self._checkpointer.save_now
        try:
            with self._attempt.timer.during("evaluation"):
                row = evaluate_and_act(self._evaluator, splits, self._state, save_now, self._attempt.warn)
        except (Exception, SystemExit):
            self._ask_to_redo_unsaved_steps("evaluating() or after_evaluate()")
            raise
        self._worker.reporter.report(row, self._attempt, self._order)
        return True

    def _evaluate_at_stop(self) -> Row | None:
        """Scores the step at which the run was told to stop, if the job has no evaluation there.

        Nothing acts on the score, and the state is saved first, so the run goes on as if it had not happened.
        """
        progress, splits = self._state.progress, self._worker.eval_splits
        if not (splits and progress.evaluated_step < progress.step == self._order.stop_at):
            return None
        self._checkpointer.retry_until_committed()
        with self._attempt.timer.during("evaluation"):
            row = self._evaluator.evaluate({split: metric_prefix(split) for split in splits})
        return self._worker.reporter.with_logged_numbers(row)

    def _finish_reason(self) -> str | None:
        return finish_reason(self._job, self._state.progress, self._state.batcher)
