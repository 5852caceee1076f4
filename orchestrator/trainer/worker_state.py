"""What a worker keeps from one attempt to the next."""

from orchestrator.comm.attempt import Attempt
from orchestrator.data.loader import Loader
from orchestrator.layouts.interface import Layout, Passes
from orchestrator.model.builder import BuiltRecipe
from orchestrator.model.runner import ModelRunner, run_setup
from orchestrator.planning.arithmetic import arithmetic_of
from orchestrator.protocol.client import ControlClient
from orchestrator.protocol.messages import Prepare
from orchestrator.store import Store
from orchestrator.trainer.audit import AuditedPasses
from orchestrator.trainer.reporter import MetricsReporter
from orchestrator.trainer.saver import Saver
from orchestrator.trainer.snapshot import Snapshotter
from orchestrator.trainer.state import TrainState


class WorkerState:
    """Runs the recipe's `setup` and builds the optimizers. The layout must have placed the model."""

    def __init__(
        self,
        built: BuiltRecipe,
        layout: Layout,
        loader: Loader,
        store: Store,
        client: ControlClient,
        order: Prepare,
    ) -> None:
        self.layout = layout
        self.loader = loader
        self.store = store
        self.eval_splits = built.eval_splits
        batcher = loader.batcher("train")
        built.adapter.set_length(batcher.steps_per_epoch, order.horizon)
        run_setup(built)
        runner = ModelRunner(built, layout.wrap(built), arithmetic_of(order.pins))
        self.train_state = TrainState(runner, batcher, order.horizon)
        self.snapshots = Snapshotter(
            self.train_state, order.code_hash, schedule_changed=order.schedule_changed
        )
        self.saver = Saver(built.job, self.snapshots, layout, store, client)
        context = built.context
        context.is_built = True
        self.step_log = context.step_log
        self.reporter = MetricsReporter(built.model, context.step_log, context.outputs)
        self.is_sound = False  # Whether the last attempt ended between two updates, so that a save is safe.
        # Whether an error inside one of the recipe's hooks has spoiled a state that no checkpoint holds.
        self.has_lost_unsaved_steps = False

    def passes(self, attempt: Attempt) -> Passes:
        self.step_log.share_again()
        attempt.group.piggyback = self.step_log
        runner = self.train_state.runner
        passes = self.layout.passes(runner, self.loader, self.train_state.batcher, attempt)
        return AuditedPasses(passes, runner, attempt) if runner.job.guard.audit else passes
