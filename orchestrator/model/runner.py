"""Runs the recipe's methods on a model that is ready to train."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from orchestrator.batching import MicroBatchSpec
from orchestrator.errors import InputError
from orchestrator.model.buffers import BufferTracker
from orchestrator.model.builder import BuiltRecipe, refuse_hidden
from orchestrator.model.losses import LossValues, read_loss
from orchestrator.model.seeding import seed_generators
from orchestrator.planning import layout_of
from orchestrator.planning.inventory import ARITHMETIC
from orchestrator.spec import Job

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


class PassFunction(NamedTuple):
    """What a training step runs on each of its micro-batches."""

    run: Callable[[Any, Any, MicroBatchSpec], Any]  # It takes the model, the batch, and which batch that is.
    name: str  # The recipe's name for it, for error messages.
    call: int = 0  # How often the step has gone over its micro-batches before. Each time has its own seeds.
    # These two ask for measures of each micro-batch's own gradient, which only the exact layouts have.
    wants_norms: bool = False
    wants_checksums: bool = False


def as_if_whole(job: Job) -> contextlib.AbstractContextManager[object]:
    """Surrounds code that all ranks run outside the passes, so that sharding changes none of its bits."""
    if not (job.parallel.shard and layout_of(job).same_bits_at_any_size):
        return contextlib.nullcontext()
    from orchestrator.model.whole_tensors import WholeTensorMode  # It imports DTensor, which is slow.

    return WholeTensorMode()


def run_setup(built: BuiltRecipe) -> None:
    """Calls the recipe's `setup`, once the model has its first weights and is on its device."""
    setup: Callable[[Any], object] = built.recipe.setup
    seed_generators(built.job.seed, "setup")
    with as_if_whole(built.job):
        result = setup(built.model)
    if isinstance(result, torch.nn.Module) and result is not built.model:
        raise InputError(
            f"setup() returned a {type(result).__name__}, which would not be trained. "
            "Change the model in place, or wrap it in model().",
            setting="recipe",
        )
    refuse_hidden(built.recipe, done=("model", "dataset"))


class ModelRunner:
    """Calls the recipe's methods with the right seeds and precision.

    `wrapped` is the model as the recipe's methods receive it, which may be its compiled form.
    """

    def __init__(self, built: BuiltRecipe, wrapped: Any, arithmetic: int = ARITHMETIC) -> None:
        self.job, self.recipe, self.model, self.device = built.job, built.recipe, built.model, built.device
        self.wrapped, self.arithmetic = wrapped, arithmetic
        self.hooks, self.adapter = built.optional_hooks, built.adapter
        self.step_log = built.context.step_log
        self.has_train_step = "train_step" in self.hooks
        self.buffers = BufferTracker(self.model)
        self.parameters = dict(self.model.named_parameters())

    def run_pass(self, function: PassFunction, spec: MicroBatchSpec, batch: Any, stage: int = 0) -> Any:
        """Runs a function on one micro-batch of a training step.

        Each pipeline stage gets its own seed. Otherwise all stages would draw the same dropout masks.
        """
        stages, calls = [stage] * bool(stage), [f"call {function.call}"] * bool(function.call)
        seed_generators(self.job.seed, "pass", spec.step, spec.number, *stages, *calls)
        self.adapter.micro_batch = spec
        with self.step_log.micro_batch(spec, function.call), self.autocast():
            return function.run(self.wrapped, batch, spec)

    def loss(
        self, function: PassFunction, spec: MicroBatchSpec, batch: Any, stage: int = 0
    ) -> tuple[torch.Tensor, LossValues]:
        return read_loss(self.run_pass(function, spec, batch, stage), len(spec.indices), function.name)

    def after_step(self, step: int) -> None:
        with as_if_whole(self.job):
            self.recipe.after_step(self.model)
        self._refuse_new_parameters(step)

    def after_evaluate(self, metrics: Mapping[str, Any]) -> None:
        if hook := self.hooks.get("after_evaluate"):
            seed_generators(self.job.seed, "after_evaluate", metrics["step"])
            with as_if_whole(self.job):
                hook(self.model, dict(metrics))
            self._refuse_new_parameters(metrics["step"])

    def _refuse_new_parameters(self, step: int) -> None:
        now, first = dict(self.model.named_parameters()), self.parameters
        if changed := [name for name in now | first if now.get(name) is not first.get(name)]:
            raise InputError(
                f"The parameter {changed[0]} was added, removed or replaced in step {step}, so "
                "the run could not be resumed. Make every parameter in model() or setup(), and change it "
                "in place. If a parameter is needed only later, create it frozen.",
                setting="recipe",
            )

    def drop_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        dtype = _AUTOCAST.get(self.job.precision)
        return torch.autocast(self.device.type, dtype) if dtype else contextlib.nullcontext()

    @contextlib.contextmanager
    def in_eval_mode(self) -> Iterator[None]:
        """Puts the model in eval mode, with gradients off.

        Afterwards each module has its own mode again, so a BatchNorm that was in eval mode stays in it.
        """
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.model.train()  # Some modules do more on a change of mode than set the flag.
            for module, training in modes.items():
                module.training = training
