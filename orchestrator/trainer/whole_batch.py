"""Differentiates a loss that compares all of a step's samples, with one micro-batch's activations at a time.

First every micro-batch is encoded, and its activations are dropped. Every rank then differentiates the loss
with respect to the rows. Last, each micro-batch is encoded again, and its rows' gradients go back through it.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from orchestrator.batching import MicroBatchSpec, StepBatch
from orchestrator.batching.batcher import MicroBatch
from orchestrator.data.nested import map_tensors, tensors_in
from orchestrator.data.rows import join_rows
from orchestrator.layouts.interface import Passes
from orchestrator.model.losses import LossValues, find_non_finite_loss, read_loss, refuse_detached
from orchestrator.model.runner import ModelRunner
from orchestrator.model.seeding import seed_generators
from orchestrator.recipe import Loss


def encode_detached(encode: Callable[[Any, Any], Any], model: Any, batch: Any, _: MicroBatchSpec) -> Any:
    """Makes a micro-batch's first pass.

    Gradients stay on, so that it runs the same kernels as the second pass, and shows which rows need one.
    """
    return map_tensors(encode(model, batch), lambda each: each.detach().requires_grad_(each.requires_grad))


class WholeBatchLoss:
    """`parts` are the rows of each of the step's micro-batches."""

    def __init__(
        self, runner: ModelRunner, step_batch: StepBatch, parts: Sequence[Any], encoder: str
    ) -> None:
        self._runner, self._parts, self._encoder = runner, parts, encoder
        self._samples = [index for indices in step_batch.micro_batches for index in indices]
        self._row_gradients: list[list[torch.Tensor | None]] = []
        self._direct_gradients: dict[nn.Parameter, torch.Tensor] = {}
        self.values = LossValues(0, {})
        self.buffers: Mapping[str, torch.Tensor] = {}  # Those that the loss itself has changed.

    def differentiate(
        self, passes: Passes, loss: Callable[[Any, Any], Any], name: str, call: int, loss_scale: float
    ) -> list[torch.Tensor]:
        """Computes and returns the gradients of the rows, and of the parameters that `loss` uses."""
        runner, step = self._runner, self._runner.recipe.context.step + 1
        leaves = [map_tensors(part, _as_leaf) for part in self._parts]
        encoded = join_rows(leaves, f"the result of {self._encoder}()")
        runner.drop_gradients()
        runner.buffers.mark()
        seed_generators(runner.job.seed, "whole", step, call)

        def forward() -> torch.Tensor | None:
            with runner.autocast():
                mean, values = read_loss(loss(runner.wrapped, encoded), len(self._samples), name)
            self.values = values.fetched()
            if not values.weight or self.non_finite:
                return None
            refuse_detached(mean, step, "")
            return mean.float() * loss_scale

        try:
            passes.differentiate(forward)
            self.buffers = runner.buffers.changes()
        finally:
            runner.buffers.rewind()  # The second passes must see what the first ones saw.

        def unscaled(tensor: torch.Tensor) -> torch.Tensor | None:
            return (
                None
                if (grad := tensor.grad) is None
                else (grad.to_dense() if grad.is_sparse else grad) / loss_scale
            )

        self._row_gradients = [list(map(unscaled, tensors_in(part))) for part in leaves]
        direct = {parameter: unscaled(parameter) for parameter in runner.parameters.values()}
        self._direct_gradients = {each: gradient for each, gradient in direct.items() if gradient is not None}
        of_rows = [each for part in self._row_gradients for each in part if each is not None]
        return [*of_rows, *self._direct_gradients.values()]

    @property
    def non_finite(self) -> tuple[float, MicroBatch] | None:
        """The loss and its samples, if it is not finite. It then has no gradient."""
        return find_non_finite_loss([self.values], [tuple(self._samples)])

    def encode_again(
        self, encode: Callable[[Any, Any], Any], model: Any, batch: Any, spec: MicroBatchSpec
    ) -> Loss:
        """Makes a micro-batch's second pass. The weighted mean over these passes has the loss's gradient."""
        pairs = zip(tensors_in(encode(model, batch)), self._row_gradients[spec.number], strict=True)
        share = len(spec.indices) / len(self._samples)
        terms = [_with_gradient(rows, gradient / share) for rows, gradient in pairs if gradient is not None]
        # If no row needs a gradient, the loss may still train the parameters that it uses itself.
        mean = torch.stack(terms).sum() if terms else torch.zeros((), requires_grad=True)
        return Loss(mean, weight=self.values.weight * share)

    def add_direct_gradients(self) -> None:
        for parameter, gradient in self._direct_gradients.items():
            if parameter.grad is None:
                parameter.grad = torch.empty_like(parameter).copy_(gradient)
            else:
                parameter.grad.add_(gradient)


def _as_leaf(rows: torch.Tensor) -> torch.Tensor:
    """Widens 16-bit rows, since their gradients are kept without the loss scale."""
    if not rows.requires_grad:
        return rows.clone()
    return rows.detach().to(torch.promote_types(rows.dtype, torch.float32), copy=True).requires_grad_()


class _WithGradient(torch.autograd.Function):
    """Is zero, and has the given gradient. A product with that gradient would be NaN for an infinite row."""

    @staticmethod
    def forward(context: Any, rows: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(gradient)
        return torch.zeros((), device=rows.device)

    @staticmethod
    def backward(context: Any, factor: torch.Tensor) -> tuple[torch.Tensor, None]:
        return context.saved_tensors[0] * factor, None


_with_gradient: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = _WithGradient.apply
