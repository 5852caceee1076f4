"""A rank's training state, and the one snapshot of it that checkpoints and healing share."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from orchestrator.batching import Batcher
from orchestrator.checkpoint.manifest import Progress, State
from orchestrator.checkpoint.tree import Flattener, unflatten
from orchestrator.errors import InputError
from orchestrator.rank.buffers import Buffers, is_writable
from orchestrator.rank.building import Ingredients, refuse_hidden
from orchestrator.rank.layouts.interface import Layout
from orchestrator.rank.loader import Portion
from orchestrator.rank.messages import Prepare
from orchestrator.rank.optimizers import Optimizers
from orchestrator.rank.scores import Score, read_loss
from orchestrator.rank.seeding import seed_streams
from orchestrator.schedules import LrSchedule

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
_ELSEWHERE = object()  # Stands for a tensor that another stage holds.


@dataclass(frozen=True)
class Snapshot:
    """Its tensors are the live ones, not copies."""

    state: State
    tensors: Mapping[str, torch.Tensor]
    trainable: frozenset[str] = frozenset()
    frozen: frozenset[str] = frozenset()  # Those that seldom or never change.


class Replica:
    def __init__(self, ingredients: Ingredients, layout: Layout, batcher: Batcher, order: Prepare) -> None:
        self.job, self.recipe, self.model = ingredients.job, ingredients.recipe, ingredients.model
        self.device = ingredients.device
        self.layout = layout
        self.batcher = batcher
        self.schedule = LrSchedule(self.job.schedule, order.horizon) if self.job.schedule else None
        self._schedule_changed = order.schedule_changed
        self._progress = Progress(position=batcher.start())
        self.is_current = False  # Whether it has held the run's state, and not only the first weights.

        assert order.plan is not None
        layout.place(ingredients, order.plan)
        seed_streams(self.job.seed, "setup")
        _set_up(self.recipe.setup, self.model)
        refuse_hidden(self.recipe, done=("model", "dataset"))
        self.runner = layout.wrap(ingredients)  # What `loss` is given.
        self.buffers = Buffers(self.model)
        self.parameters = dict(self.model.named_parameters())
        self.optimizers = Optimizers(ingredients, self.parameters)
        self.snapshot()  # State that cannot be saved is refused now, not after an hour of training.

    @property
    def progress(self) -> Progress:
        return self._progress

    @property
    def loss_scale(self) -> float:
        return self.progress.loss_scale.scale if self.job.precision == "fp16" else 1.0

    def loss(self, portion: Portion, batch: Any, stage: int = 0) -> tuple[torch.Tensor, Score]:
        """Each stage has a stream of its own, or its blocks would draw the dropout of the first stage's."""
        seed_streams(self.job.seed, "pass", portion.step, portion.number, *([stage] if stage else []))
        with self.autocast():
            return read_loss(self.recipe.loss(self.runner, batch), len(portion.indices), "loss")

    def drop_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def advance(self, **changes: Any) -> None:
        self._progress = self._progress.model_copy(update=changes)
        self.recipe.context.step = self._progress.step

    def after_step(self) -> None:
        self.recipe.after_step(self.model)
        now, first = dict(self.model.named_parameters()), self.parameters
        if changed := [name for name in now | first if now.get(name) is not first.get(name)]:
            raise InputError(
                f"The parameter {changed[0]} was added, removed or replaced in step {self.progress.step}, so "
                "the run could not be resumed. Make every parameter in model() or setup(), and change it "
                "in place. One that is needed later can wait frozen.",
                setting="recipe",
            )

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        dtype = _AUTOCAST.get(self.job.precision)
        return torch.autocast(self.device.type, dtype) if dtype else contextlib.nullcontext()

    @contextlib.contextmanager
    def in_eval_mode(self) -> Iterator[None]:
        """Afterwards each module has its own mode again, so a frozen BatchNorm stays frozen."""
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.model.train()  # Some modules do more on a change of mode than set the flag.
            for module, training in modes.items():
                module.training = training

    def snapshot(self) -> Snapshot:
        flat = Flattener()
        weights = self.model.state_dict(keep_vars=True)
        unlisted = {
            name: buffer
            for name, buffer in self.model.named_buffers()
            if name not in weights and buffer.layout == torch.strided
        }
        parts = {
            "model": weights,
            "buffers": unlisted,
            "frozen": [name for name, parameter in self.parameters.items() if not parameter.requires_grad],
            "eval_mode": [name for name, module in self.model.named_modules() if not module.training],
            "extra_state": {name: held.state_dict() for name, held in self._extra_state().items()},
            "optimizers": self.optimizers.state(),
        }
        tree = {part: flat.flatten(value, part) for part, value in parts.items()}

        def keys(tensors: Mapping[str, Any], part: str) -> dict[str, str]:
            return {n: flat.key(t, f"{part}/{n}") for n, t in tensors.items() if isinstance(t, torch.Tensor)}

        of_weights = keys(weights, "model")
        trains = {
            of_weights[name]: p.requires_grad for name, p in self.parameters.items() if name in of_weights
        }
        records = self.schedule.records(self.progress.step) if self.schedule else ()
        return Snapshot(
            State(
                progress=self.progress.model_copy(update={"schedule": records}), tree=tree, weights=of_weights
            ),
            flat.tensors,
            trainable=frozenset(key for key in trains if trains[key]),
            frozen=frozenset(
                [*(key for key in trains if not trains[key]), *keys(unlisted, "buffers").values()]
            ),
        )

    def restore(self, snapshot: Snapshot) -> None:
        """Takes the snapshot's tensors over. They must be this rank's own, and used for nothing else."""
        progress, tree = snapshot.state.progress, snapshot.state.tree
        if (
            self.schedule
            and not self._schedule_changed
            and self.schedule.position(progress.schedule) != progress.step
        ):
            raise InputError(
                f"The schedule saved at step {progress.step} is at another position.", setting="schedule"
            )
        tensors = {key: tensor.to(self.device) if key.startswith("extra_state/") else tensor
                   for key, tensor in snapshot.tensors.items()}  # fmt: skip
        parts = {
            part: unflatten(value, defaultdict(lambda: _ELSEWHERE, tensors)) for part, value in tree.items()
        }
        frozen, in_eval_mode = set(parts["frozen"]), set(parts["eval_mode"])
        self._load_model(_held(parts["model"]), _held(parts["buffers"]))
        for name, parameter in self.parameters.items():
            parameter.requires_grad_(name not in frozen)
        for name, module in self.model.named_modules():
            module.training = name not in in_eval_mode
        self.optimizers.load(parts["optimizers"])
        self.advance(**dict(progress))
        for name, held in self._extra_state().items():
            if name in parts["extra_state"]:  # One that is new to the recipe starts as it was built.
                held.load_state_dict(parts["extra_state"][name])

    @torch.no_grad()
    def _load_model(self, weights: Mapping[str, Any], unlisted: Mapping[str, torch.Tensor]) -> None:
        for name, parameter in self.parameters.items():
            if name in weights and weights[name].dtype != parameter.dtype:  # Unfrozen, and so widened.
                parameter.data = parameter.data.to(torch.promote_types(parameter.dtype, weights[name].dtype))
        own = self.model.state_dict()  # For the modules' version numbers, which ride along on it.
        own.clear()
        own.update(weights)
        try:
            self.model.load_state_dict(own)
        except RuntimeError as error:
            raise InputError(
                f"The checkpoint does not fit the recipe's model. {error}\n"
                "Put the model back, or start a new run.",
                setting="recipe",
            ) from None
        for name, buffer in self.model.named_buffers():
            # One of another shape is a cache, and regrows.
            if name in unlisted and unlisted[name].shape == buffer.shape and is_writable(buffer):
                buffer.copy_(unlisted[name])

    def _extra_state(self) -> Mapping[str, Any]:
        extra = self.recipe.extra_state()
        for name, held in extra.items():
            if not (hasattr(held, "state_dict") and hasattr(held, "load_state_dict")):
                raise InputError(
                    f"extra_state() gives {name} as a {type(held).__name__}, which lacks state_dict and "
                    "load_state_dict. Give an object that has both.",
                    setting="recipe",
                )
        return extra


def _held(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not _ELSEWHERE}


def _set_up(setup: Callable[[Any], object], model: nn.Module) -> None:
    if isinstance(result := setup(model), nn.Module) and result is not model:
        raise InputError(
            f"setup() returned a {type(result).__name__}, which would not be trained. "
            "Change the model in place, or wrap it in model().",
            setting="recipe",
        )
