"""Builds the recipe, and describes what came out, so that the controller can plan without the user's code."""

import platform
from dataclasses import dataclass
from itertools import chain
from typing import Any

import psutil
import torch
from torch import nn
from torch.utils.data import IterableDataset

from orchestrator.checkpoint.tensors import info_of
from orchestrator.errors import InputError
from orchestrator.placement import ModelTensor
from orchestrator.rank.seeding import seed_streams
from orchestrator.recipe import Context, Recipe
from orchestrator.runs.records import Platform
from orchestrator.spec import Job

_HOOKS = ("setup", "optimizer", "collate", "evaluate", "predict", "after_step", "extra_state", "export")
_METHODS = ("model", "dataset", "loss", "sample_length", "cuts", "initialize", *_HOOKS)


@dataclass
class Ingredients:
    """What the recipe makes. `datasets` has only the splits that exist."""

    job: Job
    recipe: Recipe
    model: nn.Module
    datasets: dict[str, Any]

    @property
    def device(self) -> torch.device:
        return self.recipe.context.device

    @property
    def hooks(self) -> tuple[str, ...]:
        methods = {name: getattr(getattr(self.recipe, name), "__func__", None) for name in _HOOKS}
        return tuple(name for name, method in methods.items() if method is not getattr(Recipe, name))

    def add_split(self, split: str) -> None:
        refuse_hidden(self.recipe, done=("model", "optimizer"))
        seed_streams(self.job.seed)
        dataset = self.recipe.dataset(split)
        if dataset is None:
            return
        indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if not indexed or isinstance(dataset, IterableDataset):
            raise InputError(
                f'dataset("{split}") returned a {type(dataset).__name__}, which has no len() and indexing. '
                "A run needs them to know its place in the data. Return a list or a map-style dataset.",
                setting="recipe",
            )
        self.datasets[split] = dataset


def build(job: Job, kind: type[Recipe], rank: int, world_size: int) -> Ingredients:
    recipe = kind.__new__(kind)
    recipe.context = Context(rank=rank, world_size=world_size, device=_device(job), step=0)
    seed_streams(job.seed)
    kind.__init__(recipe, **job.params)
    refuse_hidden(recipe)
    seed_streams(job.seed)
    model: object = recipe.model()
    if not isinstance(model, nn.Module):
        raise InputError(f"model() returned a {type(model).__name__}. Return an nn.Module.", setting="recipe")
    if lazy := next((name for name, p in model.named_parameters() if nn.parameter.is_lazy(p)), None):
        raise InputError(
            f"{lazy} is a lazy parameter with no shape yet. Run the model once inside model().",
            setting="recipe",
        )
    if hollow := next((name for name, buffer in model.named_buffers() if buffer.is_meta), None):
        raise InputError(
            f"The buffer {hollow} is on the meta device, so its values are lost. Build the model under "
            "orchestrator.meta_parameters(), which leaves buffers real.",
            setting="recipe",
        )
    model.train()  # A pretrained model arrives in eval mode.
    widen(model, job)
    ingredients = Ingredients(job, recipe, model, {})
    for split in ("train", "eval"):
        ingredients.add_split(split)
    if "train" not in ingredients.datasets:
        raise InputError('dataset("train") returned None. Return the training samples.', setting="recipe")
    return ingredients


def refuse_hidden(recipe: Recipe, done: tuple[str, ...] = ()) -> None:
    """Catches the likes of `self.model = name`. A method that is `done` is never called again."""
    for name, value in vars(recipe).items():
        if name == "context":
            hides = not isinstance(value, Context)
        else:  # A function can stand in for a method, as a library's collator does.
            hides = (
                name in _METHODS
                and name not in done
                and (isinstance(value, nn.Module) or not callable(value))
            )
        if hides:
            what = "context" if name == "context" else f"method {name}()"
            raise InputError(
                f"self.{name} is set to a {type(value).__name__}, which hides the recipe's {what}. "
                "Give the attribute another name.",
                setting="recipe",
            )


def widen(model: nn.Module, job: Job) -> None:
    """A 16-bit weight would round most updates away. Under autocast, frozen ones may stay small."""
    for tensor in chain(model.parameters(), model.buffers()):
        if tensor.dtype in (torch.float16, torch.bfloat16) and (
            tensor.requires_grad or job.precision == "fp32"
        ):
            tensor.data = tensor.data.float()


def named_tensors(model: nn.Module) -> dict[tuple[str, ...], torch.Tensor]:
    """The tensors of the model's state_dict, each once, under all of its names."""
    names: dict[torch.Tensor, list[str]] = {}
    for name, value in model.state_dict(keep_vars=True).items():
        if isinstance(value, torch.Tensor):
            names.setdefault(value, []).append(name)
    return {tuple(tied): tensor for tensor, tied in names.items()}


def describe_tensors(model: nn.Module) -> tuple[ModelTensor, ...]:
    return tuple(
        ModelTensor(
            **dict(info_of(tensor)),
            names=names,
            trainable=tensor.requires_grad,
            is_buffer=not isinstance(tensor, nn.Parameter),
        )
        for names, tensor in named_tensors(model).items()
    )


def describe_platform(device: torch.device) -> Platform:
    if device.type == "cuda":
        processor = torch.cuda.get_device_name(device)
    else:
        processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return Platform(processor=processor, threads=torch.get_num_threads(), torch=str(torch.__version__))


def device_bytes(job: Job, device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory * min(job.resources.gpus, 1))
    return psutil.virtual_memory().total


def _device(job: Job) -> torch.device:
    if not job.resources.gpus:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise InputError(
            f"resources.gpus is {job.resources.gpus:g}, but torch {torch.__version__} finds no GPU. "
            "Install a CUDA build of torch, or set resources.gpus to 0.",
            setting="resources.gpus",
        )
    torch.cuda.init()  # So that its generator is seeded with the others.
    return torch.device("cuda", torch.cuda.current_device())
