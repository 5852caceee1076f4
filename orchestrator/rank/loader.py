"""Turns sample indices into batches on the device, here or ahead of time in loader processes."""

import contextlib
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

from orchestrator.batching import Batcher, make_batcher
from orchestrator.errors import InputError
from orchestrator.rank.building import Ingredients
from orchestrator.rank.nested import move, own_copy
from orchestrator.rank.seeding import seed_streams
from orchestrator.recipe import Recipe
from orchestrator.spec import NoBatching

# Indexing these runs none of the user's code, and takes less time than seeding would.
_NEVER_RANDOM = (list, tuple, range, torch.Tensor, np.ndarray, np.memmap, TensorDataset)


class Portion(NamedTuple):
    """All that one micro-batch's content depends on."""

    split: str
    epoch: int
    step: int  # The steps done before it.
    number: int
    indices: tuple[int, ...]
    trains: bool = True


class Loader:
    def __init__(self, ingredients: Ingredients, splits: int) -> None:
        self._ingredients = ingredients
        self._splits = splits
        self._kitchen = _Kitchen(ingredients)
        self._queue = _Queue()
        self._processes: DataLoader[Any] | None = None
        self._batches: Iterator[Any] = iter(())

    def batcher(self, split: str) -> Batcher:
        job = self._ingredients.job
        return make_batcher(
            job.batching,
            seed=job.seed,
            length=len(self._ingredients.datasets[split]),
            splits=self._splits,
            sample_length=partial(self._kitchen.length, split),
        )

    def load(self, portion: Portion, forecast: Callable[[], Iterable[Portion]]) -> Any:
        """`forecast` lists the portions from this one on. A wrong forecast costs time and changes nothing."""
        if not self._ingredients.job.data.workers:
            with _one_thread():
                batch = self._kitchen[portion]
        else:
            if not self._queue.ordered or self._queue.ordered[0] != portion:
                self._prefetch(forecast())
            self._queue.ordered.popleft()
            batch = next(self._batches)
        if isinstance(batch, InputError):
            raise batch
        device = self._ingredients.device
        return batch if device.type == "cpu" else move(batch, device)

    def close(self) -> None:
        self._processes, self._batches = None, iter(())  # torch ends its processes with their last reference.
        self._queue.ordered.clear()

    def _prefetch(self, portions: Iterable[Portion]) -> None:
        self._queue.portions = portions
        if self._processes is None:
            self._processes = DataLoader(
                self._kitchen,
                batch_size=None,
                sampler=self._queue,
                collate_fn=lambda batch: batch,
                num_workers=self._ingredients.job.data.workers,
                persistent_workers=True,
                multiprocessing_context="fork",  # A recipe need not survive pickling.
                worker_init_fn=_die_with_parent,
            )
        self._batches = iter(self._processes)


class _Kitchen(Dataset[Any]):
    def __init__(self, ingredients: Ingredients) -> None:
        self._ingredients = ingredients

    def length(self, split: str, epoch: int, index: int) -> int:
        sample = self._sample(split, epoch, index)
        with self._blaming_default("sample_length", f"measure sample {index}", "sample_length(sample)"):
            return self._ingredients.recipe.sample_length(sample)

    def __getitem__(self, portion: Portion) -> Any:
        """Returns an `InputError` unraised, because torch would turn its message into a traceback."""
        try:
            return self._batch(portion)
        except InputError as error:
            return error

    def _batch(self, portion: Portion) -> Any:
        job, recipe = self._ingredients.job, self._ingredients.recipe
        recipe.context.step = portion.step  # A loader process runs ahead, on a copy of the recipe.
        dataset, is_collated = (
            self._ingredients.datasets[portion.split],
            not isinstance(job.batching, NoBatching),
        )
        if is_collated and self._is_default("collate") and _is_table(dataset):
            rows = torch.from_numpy(np.array(portion.indices))
            return [column[rows] for column in dataset.tensors]  # As its rows would stack.
        seeded = not is_collated or type(dataset) not in _NEVER_RANDOM
        samples = [self._sample(portion.split, portion.epoch, i, seeded=seeded) for i in portion.indices]
        if not is_collated:
            # A pass may change its batch in place, which must not reach this rank's dataset.
            return own_copy(samples[0])
        # Every evaluation draws the same numbers, so that they can be compared.
        seed_streams(job.seed, "collate", portion.split, portion.step * portion.trains, portion.number)
        with self._blaming_default("collate", "stack the samples", "a collate(samples) that pads them"):
            return recipe.collate(samples)

    def _sample(self, split: str, epoch: int, index: int, *, seeded: bool = True) -> Any:
        if seeded:
            seed_streams(self._ingredients.job.seed, "sample", split, epoch, index)
        try:
            return self._ingredients.datasets[split][index]
        except Exception as error:
            error.add_note(f'That was in sample {index} of dataset("{split}").')
            raise

    def _is_default(self, hook: str) -> bool:
        return getattr(getattr(self._ingredients.recipe, hook), "__func__", None) is getattr(Recipe, hook)

    @contextlib.contextmanager
    def _blaming_default(self, hook: str, task: str, remedy: str) -> Iterator[None]:
        """The traceback from a method that the recipe did not write would show none of the user's code."""
        try:
            yield
        except (TypeError, RuntimeError, KeyError) as error:
            if not self._is_default(hook) or "allocate memory" in str(error):
                raise
            raise InputError(
                f"The default {hook}() cannot {task}: {error}. Give the recipe {remedy}.", setting="recipe"
            ) from None


def _is_table(dataset: Any) -> bool:
    return type(dataset) is TensorDataset and all(
        type(column) is torch.Tensor and column.layout == torch.strided and column.is_contiguous()
        for column in dataset.tensors
    )


class _Queue:
    """A sampler that can be pointed at other portions, and remembers those that it has handed out."""

    def __init__(self) -> None:
        self.portions: Iterable[Portion] = ()
        self.ordered: deque[Portion] = deque()

    def __iter__(self) -> Iterator[Portion]:
        self.ordered.clear()
        for portion in self.portions:
            self.ordered.append(portion)
            yield portion


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """A loader process has one thread, and a sum over several can round differently."""
    threads = torch.get_num_threads()
    if threads > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)


def _die_with_parent(_: int) -> None:
    """A forked process holds copies of its rank's sockets, which would hide the rank's death.

    It outlasts a signal to the whole process group, because the rank needs it in order to finish and save.
    """
    parent, signals = os.getppid(), {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)

    def watch() -> None:
        while os.getppid() == parent:
            if (received := signal.sigtimedwait(signals, 0.05)) and received.si_pid == parent:
                break
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
