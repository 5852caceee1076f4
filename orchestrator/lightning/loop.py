"""Calls a module's training hooks in Lightning's order. Every rank runs them alike, between the passes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from orchestrator.batching import StepBatch
from orchestrator.checkpoint.manifest import Progress
from orchestrator.errors import InputError
from orchestrator.lightning.automatic import AutomaticOptimization
from orchestrator.lightning.data_changes import warning_of_data_changes
from orchestrator.lightning.evaluation import EvaluationLoop
from orchestrator.lightning.logged import Entry, Tally
from orchestrator.lightning.manual import ManualOptimization
from orchestrator.lightning.packing import unpack
from orchestrator.lightning.state import Effects, ModuleState
from orchestrator.lightning.support import check_schedulers
from orchestrator.lightning.trainer import Trainer, is_overridden
from orchestrator.model.adapter import Adapter
from orchestrator.model.seeding import seed_generators
from orchestrator.recipe import Step
from orchestrator.trainer.triggers import is_due


class FitLoop(Adapter):
    """`start` completes it."""

    internal_hooks = ("extra_state", "evaluating")

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self._place = trainer, trainer.place
        self._packed_effects: list[str] = []  # Those of the present step, until they are applied.
        self._loss = torch.tensor(torch.nan)
        self._is_skipped = False
        self._told: set[str] = set()

    @property
    def has_begun_step(self) -> bool:
        return self._place.has_begun_step

    def set_length(self, steps_per_epoch: Callable[[], int | None], horizon: int) -> None:
        batches = steps_per_epoch() or math.inf  # Lightning says so of data with no known length.
        vars(self.trainer).update(num_training_batches=batches, estimated_stepping_batches=horizon)

    def start(self) -> None:
        """Builds the optimizers and runs the start hooks. Each process does, before it restores any state."""
        trainer = self.trainer
        trainer.configure_optimizers()
        check_schedulers(trainer)
        trainer.call("on_fit_start")
        trainer.call("on_train_start")
        self.state = ModuleState(trainer)
        self._tally(trainer.take_entries())
        self.evaluation = EvaluationLoop(trainer, self.state)
        self.automatic = None
        if trainer.lightning_module.automatic_optimization:
            self.automatic = AutomaticOptimization(trainer, self.state, self._apply_effects)
        else:
            self._manual = ManualOptimization(trainer, self.state, lambda: self.micro_batch)

    def begin_step(self, step_batch: StepBatch) -> None:
        trainer, place = self.trainer, self._place
        if self.automatic:
            self.automatic.own_effects.clear()
        self._is_skipped = False
        is_first_try = not place.has_begun_step
        if is_first_try:
            seed_generators(trainer.job.seed, "begin", trainer.context.step)
            # A resumed job's new settings may have dropped an evaluation, or the rest of the epoch.
            self.finish_batch()
            if place.batch_idx >= 0 and step_batch.epoch != place.epoch:
                self._end_epoch()
        place.epoch, place.is_last_batch = step_batch.epoch, step_batch.after.at_epoch_start
        after = Progress(step=trainer.context.step + 1, position=step_batch.after)
        self._evaluates_next = is_due(trainer.job.evaluate.every, after)
        trainer.batch_size = sum(map(len, step_batch.micro_batches))
        if not is_first_try:
            return
        if place.batch_idx < 0:
            self._call("on_train_epoch_start")
        place.batch_idx, place.has_begun_step = place.batch_idx + 1, True
        if self._call("on_train_batch_start", _Unavailable("the batch"), place.batch_idx) == -1:
            raise InputError(
                "on_train_batch_start() returned -1, but a run cannot skip the rest of an epoch. "
                "Shorten the dataset.",
                setting="recipe",
            )
        self._tally(trainer.take_entries())

    def manual_step(self, model: Any, step: Step) -> None:
        self._packed_effects = self._manual.train_step(step)

    def share(self, gather: Callable[[Any], Sequence[Any]]) -> None:
        if self.automatic:
            self._packed_effects = self.automatic.share(gather)

    def skip_step(self) -> None:
        """Keeps the step's loss, which may be NaN, from any state that the module builds from it."""
        self._is_skipped = True
        if self.automatic:
            self._packed_effects = []

    def after_step(self) -> None:
        trainer, place, state = self.trainer, self._place, self.state
        outputs = _Outputs(loss=self._apply_effects())
        place.global_step += bool(self.automatic)
        self._step_schedulers("step", on_plateau=False)
        if place.is_last_batch:
            self._step_schedulers("epoch", on_plateau=False)
        if not self._is_skipped:
            self._call("on_train_batch_end", outputs, _Unavailable("the batch"), place.batch_idx)
        self._tally(trainer.take_entries())
        self._report(state.step_log, "step")
        state.step_log.entries = {}
        if place.is_last_batch:
            self._report(state.epoch_log, "epoch")
        trainer.batch_size = 1
        place.has_begun_step, place.awaits_evaluation = False, True
        if not self._evaluates_next:
            self.finish_batch()

    def finish_batch(self) -> None:
        """Runs what Lightning runs after a batch's validation. An extra one at the run's end gets nothing."""
        if self._place.awaits_evaluation:
            self._place.awaits_evaluation = False
            self._step_schedulers("step", on_plateau=True)
            if self._place.is_last_batch:
                self._end_epoch()

    def begin_split(self, split: str, *, predicts: bool) -> None:
        self.evaluation.begin(split, predicts=predicts)

    def abandon_evaluation(self) -> None:
        self.evaluation.abandon()

    def take_warnings(self) -> list[str]:
        new = [text for text in dict.fromkeys(self.trainer.warnings) if text not in self._told]
        self._told.update(new)
        self.trainer.warnings.clear()
        return new

    def _call(self, hook: str, *arguments: Any) -> Any:
        if not is_overridden(self.trainer.lightning_module, hook):
            return self.trainer.call(hook, *arguments)
        with warning_of_data_changes(self.trainer, hook):
            return self.trainer.call(hook, *arguments)

    def _apply_effects(self) -> torch.Tensor:
        """Applies the effects of the step's micro-batches, once. Returns the step's mean loss."""
        state, device = self.state, self.trainer.context.device
        effects: list[Effects] = [unpack(text, device) for text in self._packed_effects]
        if not effects:
            return self._loss
        self._packed_effects = []
        state.repeat(effects)
        self._tally([entry for each in effects for entry in each.entries])
        if state.step_log.metric_names:
            with state.with_only_metrics_of(effects):
                state.step_log.settle(state.metrics.compute)
        losses = [(each.loss, each.samples) for each in effects if each.loss is not None]
        total = torch.tensor(sum(loss * samples for loss, samples in losses), device=device)
        self._loss = total / sum(samples for _, samples in losses)
        return self._loss

    def _end_epoch(self) -> None:
        trainer, state, place = self.trainer, self.state, self._place
        self._call("on_train_epoch_end")
        own_log = Tally()
        own_log.add(trainer.take_entries())
        self._report(own_log, "epoch")
        for name in (*state.epoch_log.metric_names, *own_log.metric_names):
            state.metrics.reset(name)
        state.epoch_log.entries = {}
        self._step_schedulers("epoch", on_plateau=True)
        place.epoch, place.batch_idx = place.epoch + 1, -1

    def _step_schedulers(self, interval: str, *, on_plateau: bool) -> None:
        if self.automatic:
            self.automatic.step_schedulers(interval, on_plateau=on_plateau)

    def _tally(self, entries: list[Entry]) -> None:
        self.state.step_log.add(entry for entry in entries if entry.on_step)
        # A metric that is logged only on steps is reset with the epoch too.
        self.state.epoch_log.add(entries)

    def _report(self, log: Tally, level: str) -> None:
        """A name that is logged on both levels gets the level as a suffix. Callbacks also see it without."""
        wanted = Tally({name: each for name, each in log.entries.items() if level == "step" or each.on_epoch})
        values = wanted.values(self.state.metrics.compute)
        on_both = {name for name, entry in log.entries.items() if entry.on_step and entry.on_epoch}
        named = {f"{name}_{level}" if name in on_both else name: value for name, value in values.items()}
        self.trainer.publish(values | named)
        self.trainer.logger.log_metrics(named)


class _Unavailable:
    """Takes the place of a hook's argument that no rank has, and raises if the hook uses it."""

    def __init__(self, what: str) -> None:
        self._what = what

    def refuse(self, *arguments: object) -> NoReturn:
        raise InputError(
            f"on_train_batch_start() or on_train_batch_end() uses {self._what}. They run once for the whole "
            "step, whose micro-batches are on several ranks. Move that code into training_step().",
            setting="recipe",
        )

    __getattr__ = __getitem__ = __setitem__ = __iter__ = __len__ = refuse


class _Outputs(dict[str, torch.Tensor]):
    def __missing__(self, key: str) -> NoReturn:
        _Unavailable(f"outputs[{key!r}]").refuse()
