"""Reads and collates a micro-batch's samples, the same way in a rank and in a loader process."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import TensorDataset

from orchestrator.batching import MicroBatchSpec
from orchestrator.batching.weighted import DrawnIndex
from orchestrator.data.batched_reads import agrees_with_indexing, read_together
from orchestrator.data.nested import clone_batch
from orchestrator.data.own_generators import GeneratorTracker, describe_own_generator
from orchestrator.data.sample_errors import GUARD_HINT, describe_failure, is_fault_of_sample
from orchestrator.errors import InputError
from orchestrator.model.builder import BuiltRecipe
from orchestrator.model.hooks import overrides
from orchestrator.model.seeding import seed_generators
from orchestrator.model.torch_private import worker_info_hidden
from orchestrator.recipe import Recipe
from orchestrator.spec import NoBatching

# Indexing these runs none of the user's code, and takes less time than seeding would.
_NEVER_RANDOM = (list, tuple, range, torch.Tensor, np.ndarray, np.memmap, TensorDataset)
# A process looks for the dataset's own generators in this many micro-batches of each split, and then no more.
_WATCHED_MICRO_BATCHES = 3


class Loaded(NamedTuple):
    batch: Any
    caveat: str | None = None  # A reason why another process might have made a different batch.


class MicroBatchReader:
    def __init__(self, built: BuiltRecipe) -> None:
        self._built = built
        self._watched: Counter[str] = Counter()
        self._reads_together: dict[str, bool] = {}

    def length(self, split: str, epoch: int, index: int) -> int:
        """A bad sample that the guard will leave out of its step has the length 0."""
        try:
            sample = self._sample(split, epoch, index)
        except Exception as error:
            is_guarded = split == "train" and self._built.job.guard.bad_samples
            if is_guarded and is_fault_of_sample(error) and self._try_sample(split, epoch, index):
                return 0
            raise
        with _explaining_default_hook(
            self._built.recipe, "sample_length", f"measure sample {index}", "sample_length(sample)"
        ):
            return self._built.recipe.sample_length(sample)

    def read(self, spec: MicroBatchSpec) -> Loaded:
        split = spec.split
        if self._watched[split] >= _WATCHED_MICRO_BATCHES:
            return Loaded(self._batch(spec))
        self._watched[split] += 1
        roots = {f'dataset("{split}")': self._built.datasets[split], "self": self._built.recipe}
        tracker = GeneratorTracker(roots)
        batch = self._batch(spec)
        if (name := tracker.find_history_dependent(partial(self._batch, spec))) is None:
            return Loaded(batch)
        self._watched[split] = _WATCHED_MICRO_BATCHES
        return Loaded(batch, describe_own_generator(name))

    def try_samples(self, spec: MicroBatchSpec, on_progress: Callable[[], None]) -> list[str | None]:
        """Returns why each sample cannot be loaded, or None if it can. Any other error is raised."""
        context, failures = self._built.recipe.context, []
        step, context.step = context.step, spec.step
        try:
            for index in spec.indices:
                failures.append(self._try_sample(spec.split, spec.epoch, index))
                on_progress()
        finally:
            context.step = step
        return failures

    def _try_sample(self, split: str, epoch: int, index: int) -> str | None:
        try:
            self._sample(split, epoch, index)
        except Exception as error:
            if not is_fault_of_sample(error):
                raise
            return describe_failure(error)
        return None

    def _batch(self, spec: MicroBatchSpec) -> Any:
        job, recipe = self._built.job, self._built.recipe
        recipe.context.step = spec.step  # A loader process runs ahead, on a copy of the recipe.
        dataset, is_collated = (
            self._built.datasets[spec.split],
            not isinstance(job.batching, NoBatching),
        )
        if is_collated and not overrides(recipe, "collate") and _is_table(dataset):
            rows = torch.from_numpy(np.array(spec.indices))
            return [column[rows] for column in dataset.tensors]  # This equals the stack of those rows.
        seeded = not is_collated or type(dataset) not in _NEVER_RANDOM
        samples = self._samples_together(spec) or [
            self._sample(spec.split, spec.epoch, index, seeded=seeded) for index in spec.indices
        ]
        # A pass may change its batch in place, which must not reach this rank's dataset.
        return collate(self._built, spec, samples if is_collated else [clone_batch(samples[0])])

    def _samples_together(self, spec: MicroBatchSpec) -> list[Any] | None:
        """Reads the samples with the dataset's `__getitems__`.

        Returns None if that cannot replace indexing.
        """
        if spec.order_version < 2 or len(spec.indices) == 1:
            return None
        split, dataset = spec.split, self._built.datasets[spec.split]
        if split not in self._reads_together:
            context = self._built.recipe.context
            context.step = 0  # Every process must make the same trial, whichever step it starts at.
            self._reads_together[split] = agrees_with_indexing(dataset, partial(self._sample, split, 0))
            context.step = spec.step
        return read_together(dataset, spec.indices) if self._reads_together[split] else None

    def _sample(self, split: str, epoch: int, index: int, *, seeded: bool = True) -> Any:
        if seeded:
            draw = (index.place,) if isinstance(index, DrawnIndex) else ()
            seed_generators(self._built.job.seed, "sample", split, epoch, index, *draw)
        try:
            return self._built.datasets[split][int(index)]
        except Exception as error:
            error.add_note(f'That was in sample {index} of dataset("{split}").')
            if split == "train" and not self._built.job.guard.bad_samples and is_fault_of_sample(error):
                error.add_note(GUARD_HINT)
            raise


def collate(built: BuiltRecipe, spec: MicroBatchSpec, samples: list[Any]) -> Any:
    if isinstance(built.job.batching, NoBatching):
        return samples[0]
    # Every evaluation draws the same numbers, so that they can be compared.
    seed_generators(built.job.seed, "collate", spec.split, spec.step * spec.trains, spec.number)
    with (
        _explaining_default_hook(
            built.recipe, "collate", "stack the samples", "a collate(samples) that pads them"
        ),
        worker_info_hidden(),
    ):
        return built.recipe.collate(samples)


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Limits torch to one thread, as in a loader process.

    A sum over several threads can round differently.
    """
    threads = torch.get_num_threads()
    if threads > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)


@contextlib.contextmanager
def _explaining_default_hook(recipe: Recipe, hook: str, task: str, remedy: str) -> Iterator[None]:
    """Turns an error in a default hook into an `InputError` that tells the user which hook to write.

    The traceback from a method that the recipe did not write would show none of the user's code.
    """
    try:
        yield
    except (TypeError, RuntimeError, KeyError) as error:
        if overrides(recipe, hook) or "allocate memory" in str(error):
            raise
        raise InputError(
            f"The default {hook}() cannot {task}: {error}. Give the recipe {remedy}.", setting="recipe"
        ) from None


def _is_table(dataset: Any) -> bool:
    return type(dataset) is TensorDataset and all(
        type(column) is torch.Tensor and column.layout == torch.strided and column.is_contiguous()
        for column in dataset.tensors
    )
