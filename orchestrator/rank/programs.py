"""Carries out a worker's orders, one after another."""

import contextlib
import os
from collections.abc import Iterator

import torch

from orchestrator.checkpoint.manifest import Damaged
from orchestrator.errors import InputError
from orchestrator.planning import Inventory
from orchestrator.rank.attempt import Attempt
from orchestrator.rank.building import Ingredients, build, describe_platform, describe_tensors
from orchestrator.rank.errands import run_errand
from orchestrator.rank.group import Group, GroupBroken
from orchestrator.rank.healing import load_checkpoint
from orchestrator.rank.layout import Replicated, shapes_vary
from orchestrator.rank.link import Link, Signals, Superseded
from orchestrator.rank.loader import Loader
from orchestrator.rank.messages import (
    Broken,
    Build,
    Built,
    Errand,
    Finished,
    Prepare,
    Ready,
    Task,
    Train,
    Unreadable,
)
from orchestrator.rank.replica import Replica
from orchestrator.rank.training import Loop, Trainer
from orchestrator.rank.user_code import UserCode
from orchestrator.spec import Job
from orchestrator.store import open_store


class Programs:
    def __init__(self, link: Link, order: Build, code: UserCode) -> None:
        self._link = link
        self._build = order
        self._code = code
        self._trainer: Trainer | None = None
        self.attempt = 0

    @property
    def step(self) -> int | None:
        """The steps done, once this worker has held the run's state."""
        replica = self._trainer.replica if self._trainer else None
        return replica.progress.step if replica and replica.is_current else None

    def run(self) -> None:
        order = self._build
        with _torch_configured(order.job):
            ingredients = build(order.job, self._code.recipe_class(), order.rank, order.world_size)
            with contextlib.closing(Loader(ingredients, order.splits)) as loader:
                self._serve(ingredients, loader)

    def _serve(self, ingredients: Ingredients, loader: Loader) -> None:
        link, batcher = self._link, loader.batcher("train")
        link.send(
            _describe(ingredients, batcher.steps_per_epoch() if len(ingredients.datasets["train"]) else 0)
        )
        while next_order := link.next_order():
            order, signals = next_order
            link.progress(warm=False)
            if isinstance(order, Prepare):
                assert self._build.witness is not None
                replica = Replica(ingredients, Replicated(), batcher, order)
                store = open_store(self._build.witness.run)
                self._trainer = Trainer(replica, loader, store, link, "eval" in ingredients.datasets)
                link.send(Ready())
            elif isinstance(order, Train | Errand):
                self._take_part(order, signals, ingredients)

    def _take_part(self, order: Train | Errand, signals: Signals, ingredients: Ingredients) -> None:
        link, trainer, context = self._link, self._trainer, ingredients.recipe.context
        assert trainer is not None
        self.attempt, context.rank, context.world_size = order.attempt, order.rank, order.world_size
        try:
            with contextlib.closing(
                Group(link, signals, order.attempt, order.rank, order.world_size)
            ) as group:
                if isinstance(order, Train):
                    Loop(trainer, Attempt(link, group, list(order.faults)), order, signals).run()
                else:
                    attempt = Attempt(link, group)
                    _require_split(order.task, ingredients)
                    load_checkpoint(trainer.replica, attempt, trainer.store, order.checkpoint)
                    link.send(
                        Finished(result=run_errand(order.task, trainer.replica, trainer.loader, attempt))
                    )
                # Gloo takes a closed socket for an error, even in a slower peer that has all it needs.
                link.wait(lambda: False)
        except Superseded:
            pass
        except GroupBroken as error:
            link.send(Broken(attempt=order.attempt, error=str(error)))
        except Damaged as error:
            assert order.checkpoint is not None
            link.send(Unreadable(attempt=order.attempt, checkpoint=order.checkpoint, reason=str(error)))


def _describe(ingredients: Ingredients, steps_per_epoch: int) -> Built:
    lengths = {split: len(dataset) for split, dataset in ingredients.datasets.items()}
    inventory = Inventory(
        tensors=describe_tensors(ingredients.model),
        train_length=lengths["train"],
        eval_length=lengths.get("eval"),
        steps_per_epoch=steps_per_epoch,
        hooks=ingredients.hooks,
    )
    caveats = []
    if ingredients.job.compile and shapes_vary(ingredients):
        caveats.append(
            "with batches of varying shape, compile tunes its kernels to the first that a rank sees"
        )
    return Built(inventory=inventory, platform=describe_platform(ingredients.device), caveats=tuple(caveats))


def _require_split(task: Task, ingredients: Ingredients) -> None:
    if task.action != "export" and task.split not in ingredients.datasets:
        ingredients.add_split(task.split)
        if task.split not in ingredients.datasets:
            raise InputError(f'The recipe\'s dataset("{task.split}") is None. Name another with --split.')


@contextlib.contextmanager
def _torch_configured(job: Job) -> Iterator[None]:
    """A pooled worker, or the user's own process, gets its thread count back."""
    threads = torch.get_num_threads()
    torch.set_num_threads(job.resources.torch_threads)
    if job.resources.gpus:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS repeats its sums only with this.
        torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
