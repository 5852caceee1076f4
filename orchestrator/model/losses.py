"""Reads what a recipe's `loss` or `evaluate` returned as plain numbers, and takes their weighted means."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import torch

from orchestrator.batching.batcher import MicroBatch
from orchestrator.errors import InputError
from orchestrator.recipe import Loss
from orchestrator.runs.rows import BUILT_IN_METRICS

NON_FINITE_HINT = (
    "No update was made from it, and no checkpoint is spoiled. Check those samples, or lower the LR. "
    "`orchestrator replay` shows where it began, and guard.non_finite can skip such steps."
)


class LossValues(NamedTuple):
    weight: float
    # The loss and the recipe's metrics. Values on a GPU stay there until `fetched` is called.
    values: dict[str, Any]
    own_weights: Mapping[str, float] = {}  # For the metrics that do not share the weight of the loss.

    def fetched(self) -> "LossValues":
        """Returns the values as floats. That waits for the device, so a step calls it after its last pass."""
        return self._replace(values={name: float(value) for name, value in self.values.items()})


def read_loss(result: object, samples: int, method: str) -> tuple[torch.Tensor, LossValues]:
    loss = result if isinstance(result, Loss) else Loss(result)  # type: ignore[arg-type]
    weight = samples if loss.weight is None else _weight(loss.weight, method)
    values, own_weights = {"loss": read_number(loss.mean, f"The loss from {method}()")}, {}
    metrics: Mapping[str, Any] = loss.metrics
    for name, value in metrics.items():
        refuse_taken_name(name, method)
        if isinstance(value, tuple) and len(value) == 2:
            value, own_weights[str(name)] = value[0], _weight(value[1], method)
        values[str(name)] = read_number(value, f"The metric {name} from {method}()")
    return loss.mean, LossValues(weight, values, own_weights)


def refuse_taken_name(name: str, method: str) -> None:
    if name in BUILT_IN_METRICS or str(name).startswith("eval/"):
        raise InputError(
            f"{method}() gave a metric called {name}, which is taken. Rename it.", setting="recipe"
        )


def _weight(value: Any, method: str) -> float:
    weight = float(read_number(value, f"The weight from {method}()"))
    if not 0 <= weight < math.inf:
        raise InputError(f"{method}() gave the weight {weight}. Give a count of 0 or more.", setting="recipe")
    return weight


def refuse_detached(mean: object, step: int, more: str) -> None:
    if not getattr(mean, "requires_grad", False):
        raise InputError(
            f"At step {step} the loss depends on no trainable parameter. Return it without detach() or "
            f"item(){more}.",
            setting="recipe",
        )


def find_non_finite_loss(
    losses: Sequence[LossValues], micro_batches: Sequence[MicroBatch]
) -> tuple[float, MicroBatch] | None:
    """Returns the first loss that counts and is not finite, and its samples."""
    for values, samples in zip(losses, micro_batches, strict=True):
        if values.weight and not math.isfinite(loss := float(values.values["loss"])):
            return loss, samples
    return None


def name_samples(indices: Sequence[int]) -> str:
    more = f" and {len(indices) - 64} more" if len(indices) > 64 else ""
    return f"sample{'s' * (len(indices) > 1)} {', '.join(map(str, indices[:64]))}{more}"


def read_number(value: Any, what: str) -> float | torch.Tensor:
    if isinstance(value, torch.Tensor) and value.is_cuda and value.numel() == 1:
        return value.detach().clone()
    try:
        return float(value.detach() if isinstance(value, torch.Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        shape = f" of shape {list(value.shape)}" if hasattr(value, "shape") else ""
        raise InputError(
            f"{what} is a {type(value).__name__}{shape}. Give one number, such as a mean.", setting="recipe"
        ) from None


def step_means(losses: Sequence[LossValues]) -> dict[str, float | None]:
    if len(losses) > 1:
        return WeightedMeans(losses).result()
    # The values of a single micro-batch are their own mean, which saves the cost of exact fractions.
    weight, values, own_weights = losses[0]
    return {
        name: value + 0.0 if own_weights.get(name, weight) and math.isfinite(value) else None
        for name, value in values.items()
    }


class WeightedMeans:
    """Weighted means that are summed without rounding, so they do not depend on which rank added what."""

    def __init__(self, losses: Iterable[LossValues] = ()) -> None:
        self._sums: dict[str, Fraction] = defaultdict(Fraction)
        self._weights: dict[str, Fraction] = defaultdict(Fraction)
        self._non_finite: set[str] = set()
        for micro_batch in losses:
            self.add(micro_batch)

    def add(self, micro_batch: LossValues) -> None:
        for name, value in micro_batch.values.items():
            weight = Fraction(micro_batch.own_weights.get(name, micro_batch.weight))
            self._weights[name] += weight
            if math.isfinite(value):
                self._sums[name] += weight * Fraction(value)
            elif weight:
                self._non_finite.add(name)

    def to_json(self) -> dict[str, Any]:
        return {
            n: (str(self._sums[n]), str(weight), n in self._non_finite) for n, weight in self._weights.items()
        }

    def merge(self, other: Mapping[str, Any]) -> None:
        for name, (total, weight, is_non_finite) in other.items():
            self._sums[name] += Fraction(total)
            self._weights[name] += Fraction(weight)
            self._non_finite.update([name] if is_non_finite else [])

    def result(self) -> dict[str, float | None]:
        """Returns the means.

        A mean is None if one of its values was not finite, or if its total weight is 0.
        """
        return {
            name: float(self._sums[name] / weight) if weight and name not in self._non_finite else None
            for name, weight in self._weights.items()
        }
