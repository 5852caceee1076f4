"""What users subclass: plain PyTorch, with no distributed code in it."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import torch
    from torch import nn

    Number = float | torch.Tensor


@dataclass(frozen=True)
class Loss:
    """A micro-batch's mean loss, and how much it counts.

    `weight` is what the mean was taken over, such as the unmasked tokens; it defaults to the number of
    samples. A step's loss and gradient are then those of the whole batch, however it was cut. A weight
    of zero drops the micro-batch, even if its mean is NaN. `metrics` are means under the same weight,
    unless one is given as a pair of a mean and its own weight.

    `evaluate` may also give `outputs`: a tensor, list or mapping with a row for each sample. The recipe's
    `compute_metrics` then gets the rows of the whole split.
    """

    mean: torch.Tensor
    weight: float | torch.Tensor | None = None
    metrics: Mapping[str, Number | tuple[Number, Number]] = field(default_factory=dict)
    outputs: Any = None


class Step(Protocol):
    """What a recipe's `train_step` receives. Each call goes over all of the step's micro-batches."""

    @property
    def optimizers(self) -> Sequence[torch.optim.Optimizer]:
        """The optimizers, in the order in which the recipe's `optimizer` gave them."""

    def backward(self, fn: Callable[..., torch.Tensor | Loss], *given: Any) -> torch.Tensor:
        """Replaces every `.grad` with the whole batch's mean gradient, and returns the mean loss.

        `fn(model, batch, *given)` returns what `loss` would. Each of `given` has a row for each sample of the
        step, and `fn` gets the rows of its micro-batch.
        """

    def update(self, *optimizers: torch.optim.Optimizer) -> None:
        """Clips the gradients of these optimizers, and steps them. The default is all optimizers."""

    def gather(self, fn: Callable[[Any, Any], Any]) -> Any:
        """Runs `fn(model, batch)` without gradients, and returns the results joined in sample order."""

    def backward_whole(
        self, encode: Callable[[Any, Any], Any], loss: Callable[[Any, Any], torch.Tensor | Loss]
    ) -> torch.Tensor:
        """Works like `backward`, for a loss that compares the step's samples with each other.

        `encode(model, batch)` gives a row for each sample, and `loss(model, encoded)` sees the rows of the
        whole step. Only one micro-batch's activations are in memory at a time.
        """


@dataclass(frozen=True, kw_only=True)
class Cuts:
    """Where the job's `parallel` may cut the model. It names modules, and `*` matches anything.

    `blocks` are sharded one by one, and divided among the pipeline's stages. By default they are the items of
    the model's lists of similar modules. `stages` are the blocks that begin the second stage and later ones;
    by default each stage gets equally many blocks. `columns` are linear layers that a tensor group splits by
    output, and `rows` are those that take such an output and are split by input. By default both follow a
    Hugging Face model's own tensor-parallel plan. `heads` is the number of attention heads, which the size of
    a tensor group must divide.
    """

    blocks: Sequence[str] | None = None
    stages: Sequence[str] = ()
    columns: Sequence[str] = ()
    rows: Sequence[str] = ()
    heads: int | None = None


@contextlib.contextmanager
def meta_parameters() -> Iterator[None]:
    """Puts the parameters of modules that are built inside the `with` block on the meta device.

    Such parameters have no values, so a rank can fill in only its own part. Unlike under
    `torch.device("meta")`, buffers get their real values.
    """
    from torch import nn

    def hollow(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(hollow):
        yield


@dataclass
class Context:
    """Where and when the recipe is running. `rank` and `world_size` change when the run heals or resizes."""

    rank: int
    world_size: int
    device: torch.device
    step: int  # The steps done so far.

    def log(self, name: str, value: Any) -> None:
        """Records a number, a text or an image for the step or the evaluation that is under way.

        An image is a PIL image, or a tensor or an array of floats from 0 to 1 or of uint8. In a function that
        runs for each micro-batch, numbers are averaged over the samples, and the first text or image is kept.
        In any other hook, every rank should log the same value.
        """
        raise NotImplementedError("Only the context of a run can log.")

    @property
    def output_dir(self) -> Path:
        """A local folder whose files are kept with the run. Let only one rank write each file."""
        raise NotImplementedError("Only the context of a run has an output folder.")


class Recipe(ABC):
    """A model, its data and its loss. The job's `params` are the constructor's keyword arguments.

    A recipe may also define the following methods. This class does not, so that it never hides a recipe's own
    attribute or helper of the same name.

    - `train_step(model, step)` takes a whole training step by calling the methods of `Step`.
    - `sample_weights()` returns a weight for each training sample.
    - `compute_metrics(split, outputs)` returns metrics, given the `outputs` of `evaluate` for a whole split.
    - `evaluating(model)` returns a context manager that surrounds evaluation, prediction and export.
    - `after_evaluate(model, metrics)` runs on every rank after each evaluation during training.
    """

    context: Context

    @abstractmethod
    def model(self) -> nn.Module:
        """Builds the model on the CPU. The random generators are seeded from the job's seed."""

    @abstractmethod
    def dataset(self, split: str) -> Any:
        """Returns the split "train", "eval" or another that the job names, or None if there is none.

        A split is anything with `len()` and indexing, a `Stream`, or another iterable.
        """

    def loss(self, model: Any, batch: Any) -> torch.Tensor | Loss:
        """Returns the mean loss of one micro-batch, which is already on the device.

        Every recipe needs this method, unless it has a `train_step`.
        """
        raise NotImplementedError

    def cuts(self, model: Any) -> Cuts:
        """Returns where the job's `parallel` may cut the model."""
        return Cuts()

    def initialize(self, model: Any, module: Any) -> None:
        """Sets one module's parameters, if they were built on the meta device and `init_from` lacks them."""
        if hasattr(model, "_init_weights"):  # A Hugging Face model.
            model._init_weights(module)
        elif reset := getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None)):
            reset()

    def setup(self, model: Any) -> None:  # noqa: B027
        """Runs after the first weights are loaded and on the device, and before saved state is restored."""

    def optimizer(self, model: Any) -> torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None:
        """Returns one optimizer or several. With None, the default, the job file's optimizer is built.

        The schedule sets the first optimizer's default LR, and every parameter group keeps its ratio to that
        LR.
        """
        return None

    def collate(self, samples: list[Any]) -> Any:
        """Makes a micro-batch from its samples."""
        from torch.utils.data import default_collate

        return default_collate(samples)

    def sample_length(self, sample: Any) -> int:
        """Returns the sample's length in tokens, for `dynamic` batching.

        The default is the length of the sample's `input_ids`, or else of its first field.
        """
        if isinstance(sample, Mapping):
            return len(sample["input_ids"] if "input_ids" in sample else next(iter(sample.values())))
        return len(sample[0] if isinstance(sample, tuple) else sample)

    def evaluate(self, model: Any, batch: Any) -> torch.Tensor | Loss:
        """Works like `loss`, but runs in eval mode and without gradients.

        Its results are reported as `eval/loss` and `eval/<metric>`.
        """
        return self.loss(model, batch)

    def predict(self, model: Any, batch: Any) -> Any:
        """Returns one output for each sample, as a sequence, a tensor, or a mapping of those.

        Each output must be convertible to JSON.
        """
        raise NotImplementedError

    def after_step(self, model: Any) -> None:  # noqa: B027
        """Runs on every rank after each step, which `context.step` already counts."""

    def extra_state(self) -> Mapping[str, Any]:
        """Names the objects, each with `state_dict` and `load_state_dict`, that are saved with the model."""
        return {}

    def export(self, model: Any, directory: Path) -> None:
        """Writes the whole, unwrapped model, in place of the default `model.safetensors`."""
        raise NotImplementedError
