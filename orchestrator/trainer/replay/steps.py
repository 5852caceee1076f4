"""Takes steps as `Trainer` does, but records nothing and leaves the run's folder alone."""

from orchestrator.checkpoint.manifest import SaveId
from orchestrator.comm.attempt import Attempt
from orchestrator.errors import RunError
from orchestrator.model.losses import NON_FINITE_HINT
from orchestrator.protocol.replay import Handover, ReplayedStep, ReplayReport, ReplayTask
from orchestrator.store import open_store
from orchestrator.trainer.evaluation import Evaluator
from orchestrator.trainer.healing import heal
from orchestrator.trainer.periodic_evaluation import evaluate_and_act
from orchestrator.trainer.replay.observed_passes import ObservedPasses
from orchestrator.trainer.saver import Saver
from orchestrator.trainer.step import StepRunner
from orchestrator.trainer.step_source import StepSource
from orchestrator.trainer.triggers import is_due
from orchestrator.trainer.worker_state import WorkerState


class Replayer:
    def __init__(self, worker: WorkerState, attempt: Attempt, attempt_number: int) -> None:
        self._worker, self._state, self._attempt = worker, worker.train_state, attempt
        passes = worker.passes(attempt)
        self._passes = ObservedPasses(passes, worker, attempt.group)
        self._source = StepSource(worker, passes, attempt)
        self._step_runner = StepRunner(worker, self._passes, attempt, attempt_number)
        self._evaluator = Evaluator(self._state, passes, worker.loader, attempt)

    def run(self, task: ReplayTask, checkpoint: SaveId | None) -> ReplayReport:
        """Without a checkpoint, the replay starts from the first weights."""
        if task.checkpoint_url:
            self._worker.store = open_store(task.checkpoint_url)
        heal(self._worker, self._attempt, checkpoint)
        steps, refusal = [], None
        try:
            while self._state.progress.step < task.last_step:
                if is_due(self._state.job.evaluate.every, self._state.progress):
                    self._evaluate()
                is_last = self._state.progress.step + 1 == task.last_step
                steps.append(self._step(is_observed=is_last and not task.handover))
        except RunError as error:  # All ranks refuse such a step together, so they can still report.
            refusal, has_hint, _ = str(error).partition(NON_FINITE_HINT)
            if not (has_hint or self._passes.non_finite):
                raise
        if task.handover and not refusal:
            self._hand_over(task.handover)
        return ReplayReport(
            steps=tuple(steps),
            error=refusal and refusal.strip(),
            calls=self._passes.calls,
            non_finite=self._passes.non_finite,
        )

    def _step(self, *, is_observed: bool) -> ReplayedStep:
        step_batch = self._source.next_batch(self._state.progress)
        if is_observed:
            self._passes.observe(step_batch)
        row = self._step_runner.step(step_batch)
        self._worker.step_log.take()
        return ReplayedStep(
            step=row.step,
            loss=row.values["loss"],
            fingerprint=row.fingerprint,
            micro_batches=len(step_batch.micro_batches),
            skips=row.skips,
        )

    def _evaluate(self) -> None:
        """An evaluation may change the state, through a plateau schedule or through the recipe's hooks."""
        progress, splits = self._state.progress, self._worker.eval_splits
        if splits and progress.evaluated_step < progress.step:
            evaluate_and_act(self._evaluator, splits, self._state, lambda: None, self._attempt.warn)
            self._worker.step_log.take()

    def _hand_over(self, handover: Handover) -> None:
        worker, attempt = self._worker, self._attempt
        if handover.evaluates_first:
            self._evaluate()
        saver = Saver(
            self._state.job, worker.snapshots, worker.layout, open_store(handover.url), attempt.client
        )
        saver.begin(handover.save, {}, attempt)
        saver.wait()
