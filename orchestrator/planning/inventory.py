"""What a plan is made from, besides the job."""

from orchestrator.placement import ModelCuts, ModelTensor
from orchestrator.value import Value


class Inventory(Value):
    """What a worker found by building the recipe, so that planning needs none of the user's code."""

    tensors: tuple[ModelTensor, ...]
    train_length: int
    eval_length: int | None
    steps_per_epoch: int
    hooks: tuple[str, ...]  # The optional Recipe methods that the recipe overrides.
    cuts: ModelCuts = ModelCuts()


class Pins(Value):
    """Defaults that are fixed at first launch, so that a resize or a longer run changes no step."""

    splits: int
    horizon: int
