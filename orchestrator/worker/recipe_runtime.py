"""Runs a recipe in a worker: builds it, and then takes part in each attempt that the controller orders."""

import contextlib
import gc
from collections.abc import Iterator
from functools import reduce
from operator import or_

import psutil

from orchestrator.checkpoint.manifest import Damaged, SaveId
from orchestrator.comm.attempt import Attempt
from orchestrator.comm.group import Group, GroupBroken
from orchestrator.data.loader import Loader
from orchestrator.errors import InputError, RunError
from orchestrator.layouts.interface import Layout
from orchestrator.layouts.registry import layout_class
from orchestrator.layouts.replicated import shapes_vary
from orchestrator.model.builder import BuiltRecipe, build, describe_platform, describe_tensors, device_bytes
from orchestrator.model.cuts import find_cuts
from orchestrator.model.determinism import torch_configured
from orchestrator.model.user_code import UserCode
from orchestrator.model.versions import loaded_versions
from orchestrator.planning import Inventory, layout_of
from orchestrator.planning.arithmetic import arithmetic_of
from orchestrator.planning.mismatch import find_mismatch
from orchestrator.protocol import messages as m
from orchestrator.protocol.client import ControlClient, OrderSignals, Superseded
from orchestrator.protocol.phase_timer import PhaseTimer
from orchestrator.runs.outputs import open_output_folder
from orchestrator.store import Store, open_store
from orchestrator.trainer.copies.copier import Copier
from orchestrator.trainer.copies.network import CopyClient, CopyServer
from orchestrator.trainer.copies.reader import find_copies
from orchestrator.trainer.copies.saving import save_copies
from orchestrator.trainer.healing import Healer
from orchestrator.trainer.inference import run_checkpoint_task
from orchestrator.trainer.loop import Trainer
from orchestrator.trainer.worker_state import WorkerState
from orchestrator.tuning import keep_freed_memory
from orchestrator.worker.runtime import describe_error


class RecipeRuntime:
    def __init__(self, client: ControlClient, build: m.Build, code: UserCode) -> None:
        self._client = client
        self._build = build
        self._code = code
        self._layout_info = layout_of(build.job)
        self._cleanup = contextlib.ExitStack()
        self._state: WorkerState | None = None
        self._is_model_used = False  # Whether a layout that serves only one attempt has taken the model.
        self._copies: CopyServer | None = None  # Such a layout passes its state on through copies.
        self._last_save = SaveId(0, 0, 0)  # The last save that a discarded model began.
        self._attempt = 0
        self._has_failed = False
        self._outputs = open_output_folder(
            open_store(build.storage_check.run_url) if build.storage_check else None,
            build.job.recovery.stall_timeout_s,
            lambda: client.progress(warm=False),
            is_copy=build.copies_outputs,
        )

    def run(self) -> m.Failed | None:
        job = self._build.job
        if self._client.config.own_process and not job.parallel.splits_model:  # A split model needs memory.
            keep_freed_memory()
        try:
            with (
                torch_configured(job, arithmetic_of(self._build.pins)),
                contextlib.closing(self._outputs),
                self._cleanup,
            ):
                self._follow_orders()
        except (Exception, SystemExit) as error:
            return self._describe_failure(error)
        finally:
            if self._copies:
                self._copies.close()
        # A worker that goes back to Ray's pool must not keep the model and its groups.
        if self._is_model_used:
            self._discard_model()
        return None

    def _follow_orders(self) -> None:
        client = self._client
        self._recipe_class = self._code.recipe_class()
        self._build_recipe(self._build.rank, self._build.world_size)
        self._loader.pin(self._build.pins)
        self._first_build = _describe_build(self._built, self._loader)
        client.send(self._first_build)
        while next_order := client.next_order():
            client.progress(warm=False)
            match next_order:
                case m.Prepare() as order, _:
                    self._prepare(order)
                case m.Train(only_to_save=False), _ if self._has_failed:
                    pass  # The controller sent this order before it heard of the failure.
                case m.Train() as order, signals:
                    self._train(order, signals)
                case m.Donate() as order, _ if self._copies:
                    self._copies.begin_attempt(order.attempt)
                case m.RunCheckpointTask() as order, signals:
                    self._run_task(order, signals)

    def _build_recipe(self, rank: int, world_size: int) -> None:
        order = self._build
        self._built = build(order.job, self._recipe_class, rank, world_size, self._outputs, order.known_hooks)
        self._loader = Loader(self._built, self._build.splits)
        self._loader.report_to(self._client)
        self._cleanup.callback(self._loader.close)

    def _discard_model(self) -> None:
        """Frees the model with the garbage collector, since torch's wrappers leave it in cycles."""
        if self._state:
            self._last_save = max(self._last_save, self._state.saver.last_begun)
        self._state, self._is_model_used = None, False
        del self._built, self._loader
        self._cleanup.close()
        gc.collect()

    def _prepare(self, order: m.Prepare) -> None:
        self._preparation = order.model_copy(update={"code_hash": self._build.code.digest})
        # The class is imported now, so that no peer has to wait for the import later.
        self._layout_class = layout_class(self._layout_info)
        if order.plan:
            self._make_state(self._layout_class(order.plan, self._built.device), with_first_weights=True)
        else:
            self._copies = CopyServer(self._client.address, self._client.config.token)
        self._client.send(m.Ready(copies_at=self._copies.address if self._copies else None))

    def _make_state(self, layout: Layout, *, with_first_weights: bool) -> WorkerState:
        self._is_model_used = not self._layout_info.keeps_model
        self._loader.pin(self._preparation.pins)
        layout.place(self._built, with_first_weights=with_first_weights or "setup" in self._built.hooks)
        store = self._open_store()
        self._state = WorkerState(self._built, layout, self._loader, store, self._client, self._preparation)
        return self._state

    def _open_store(self) -> Store:
        assert self._build.storage_check is not None
        return open_store(self._build.storage_check.run_url)

    def _train(self, order: m.Train, signals: OrderSignals) -> None:
        """Trains in one attempt.

        If an error leaves sound state here, the worker stays to save it, since no other may have it.
        """
        if self._state:
            self._state.is_sound = False
        try:
            if self._copies:
                self._train_from_copies(self._copies, order, signals)
            else:
                self._train_kept_model(order, signals)
            return
        except (Exception, SystemExit) as error:
            if self._has_failed or not self._holds_sound_state():
                raise
            self._has_failed = True
            self._client.send(self._describe_failure(error).model_copy(update={"stays_to_save": True}))
        # If the rank ran out of memory, the save needs the memory that the failed pass still holds.
        if self._state:
            self._state.train_state.runner.drop_gradients()
        gc.collect()

    def _holds_sound_state(self) -> bool:
        if self._copies:
            return bool(self._copies.store.names(self._attempt))
        return self._state is not None and self._state.is_sound

    def _train_kept_model(self, order: m.Train, signals: OrderSignals) -> None:
        state = self._state
        assert state is not None
        with self._carrying_out(order), self._joined(order, signals, state.layout) as attempt:
            Trainer(state, attempt, order, signals, Healer(state, attempt, order)).run()

    def _train_from_copies(self, server: CopyServer, order: m.Train, signals: OrderSignals) -> None:
        """Builds the model for this rank's place in the attempt, or with `only_to_save` builds none."""
        server.begin_attempt(order.attempt)
        client = CopyClient(self._client, signals, order.attempt)
        with self._carrying_out(order), contextlib.closing(client):
            if order.only_to_save:
                with self._joined(order, signals, layout=None) as attempt:
                    save_copies(self._open_store(), server, client, attempt, order, signals)
                return
            layout = self._new_layout(order)
            with self._joined(order, signals, layout) as attempt:
                found = find_copies(server, client, attempt, order)
                state = self._make_state(
                    layout, with_first_weights=not (found.generation or order.checkpoint)
                )
                if found.generation and self._last_save.step <= found.generation.step:
                    state.saver.last_begun = self._last_save  # If it was cut short, the ranks owe a save.
                healer = Copier(state, attempt, order, found, server, client)
                Trainer(state, attempt, order, signals, healer).run()

    def _run_task(self, order: m.RunCheckpointTask, signals: OrderSignals) -> None:
        with self._carrying_out(order):
            kept = None if order.plan else self._state
            layout = kept.layout if kept else self._new_layout(order)
            with self._joined(order, signals, layout) as attempt:
                state = kept or self._make_state(layout, with_first_weights=not order.checkpoint)
                _require_split(order.task, self._built)
                result = run_checkpoint_task(order, state, attempt)
                self._outputs.upload()
                self._client.send(m.Finished(result=result))

    def _new_layout(self, order: m.Train | m.RunCheckpointTask) -> Layout:
        """Returns a layout that serves one attempt, and leaves a model that no layout has taken yet."""
        assert order.plan is not None
        if self._is_model_used:  # The recipe is built anew too, since it may refer to parts of the model.
            self._discard_model()
            self._build_recipe(order.rank, order.world_size)
            if isinstance(order, m.Train):
                self._refuse_another_build()
        return self._layout_class(order.plan, self._built.device)

    def _refuse_another_build(self) -> None:
        """Checks a survivor's new build as the controller checks that of a new worker."""
        self._loader.pin(self._preparation.pins)
        first, now = self._first_build.inventory, _describe_build(self._built, self._loader).inventory
        if mismatch := find_mismatch(first, now, "For a new attempt, a rank"):
            raise RunError(mismatch)

    @contextlib.contextmanager
    def _joined(
        self, order: m.Train | m.RunCheckpointTask, signals: OrderSignals, layout: Layout | None
    ) -> Iterator[Attempt]:
        """Joins an attempt's process group for the block, and then waits for the next order."""
        client = self._client
        if layout:  # Without one, the worker may have no recipe, since its last build may have failed.
            context = self._built.recipe.context
            context.rank, context.world_size = order.rank, order.world_size
        with (
            contextlib.closing(Group(client, signals, order.attempt, order.rank, order.world_size)) as group,
            layout.joined(client, signals, group) if layout else contextlib.nullcontext(),
        ):
            if isinstance(order, m.Train):
                timer = PhaseTimer(client.send, order.attempt, order.rank, self._build.job.step_marker)
                yield Attempt(client, group, list(order.faults), timer)
            else:
                yield Attempt(client, group)
            # The group stays open until the next order. Gloo takes a closed socket for an error, even in a
            # slower peer that already has all that it needs.
            client.wait(lambda: False)

    @contextlib.contextmanager
    def _carrying_out(self, order: m.Train | m.RunCheckpointTask) -> Iterator[None]:
        """Ends an order on the errors that leave this worker fit for the next one."""
        client, self._attempt = self._client, order.attempt
        try:
            yield
        except Superseded:
            pass
        except GroupBroken as error:
            client.send(m.GroupFailed(attempt=order.attempt, error=str(error)))
        except Damaged as error:
            assert order.checkpoint is not None
            client.send(
                m.CheckpointUnreadable(attempt=order.attempt, checkpoint=order.checkpoint, reason=str(error))
            )

    def _describe_failure(self, error: BaseException) -> m.Failed:
        """Describes an error, with the attempt and, if this worker held the run's state, the steps done."""
        state = self._state.train_state if self._state else None
        step = state.progress.step if state and state.is_current else None
        changes: dict[str, object] = {"attempt": self._attempt, "step": step}
        if self._state and self._state.has_lost_unsaved_steps:
            # Even an error that will come back is retried, so that the steps before it are redone and saved.
            changes |= {"kind": "exception", "has_lost_unsaved_steps": True}
        return describe_error(error, self._build.job).model_copy(update=changes)


def _describe_build(built: BuiltRecipe, loader: Loader) -> m.BuildResult:
    job, model, device = built.job, built.model, built.device
    facts = {split: loader.describe(split) for split in built.datasets}
    length = facts["train"].length
    inventory = Inventory(
        tensors=describe_tensors(model),
        train_length=length,
        eval_length=next((facts[split].length for split in built.eval_splits), None),
        steps_per_epoch=length and loader.batcher("train").steps_per_epoch(),
        streams=reduce(or_, (each.streams for each in facts.values())),
        hooks=built.hooks,
        hook_warnings=built.hook_warnings,
        cuts=find_cuts(model, built.recipe.cuts(model), job),
    )
    caveats = []
    if job.compile and shapes_vary(built):
        caveats.append(
            "with batches of varying shape, compile tunes its kernels to the first that a rank sees"
        )
    return m.BuildResult(
        inventory=inventory,
        platform=describe_platform(device),
        device_bytes=device_bytes(job, device),
        caveats=tuple(caveats),
        node_bytes=psutil.virtual_memory().total,
        versions=loaded_versions(),
    )


def _require_split(task: m.CheckpointTask, built: BuiltRecipe) -> None:
    if task.action != "export" and task.split not in built.datasets:
        built.add_split(task.split)
        if task.split not in built.datasets:
            raise InputError(f'The recipe\'s dataset("{task.split}") is None. Name another with --split.')
