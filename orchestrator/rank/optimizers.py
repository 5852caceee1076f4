"""The run's optimizers as one: their learning rates, their step, and their state by parameter name."""

import contextlib
import copy
import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from orchestrator.errors import InputError
from orchestrator.rank.building import Ingredients

_KINDS: dict[str, type[Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "sgd": torch.optim.SGD,
}


class Optimizers:
    def __init__(self, ingredients: Ingredients, parameters: Mapping[str, nn.Parameter]) -> None:
        self._parameters = parameters
        self._names = {parameter: name for name, parameter in parameters.items()}
        self._all = _make(ingredients)
        self._first_settings = [[_settings(group) for group in each.param_groups] for each in self._all]
        self._default_lr = float(self._all[0].defaults.get("lr") or 0)
        if ingredients.job.schedule and not self._default_lr:
            raise InputError(
                "The schedule drives the first optimizer's default LR, which is 0. Pass it an lr above 0.",
                setting="schedule",
            )
        self.state()  # Refuses a parameter that is not the model's.

    @contextlib.contextmanager
    def at_lr(self, scheduled: float | None, growth: float) -> Iterator[float]:
        """Sets every group's LR for one step, and yields the one to report.

        Between steps a group holds its own LR, unscheduled. So a schedule that passes through zero loses no
        ratio, and a change that the recipe makes lasts.
        """
        moved = []
        for optimizer in self._all:
            for group in optimizer.param_groups:
                if scheduled is not None or growth != 1:
                    own = group["lr"]
                    lr = own if scheduled is None else scheduled * (own / self._default_lr)
                    group["lr"] = lr * _rescaling(optimizer, growth)
                    moved.append((group, own, group["lr"]))
        try:
            yield self._reported_lr(scheduled, growth)
        finally:
            for group, own, applied in moved:
                group["lr"] = own * (group["lr"] / applied) if applied else own

    def step(self) -> None:
        for optimizer in self._all:
            if isinstance(optimizer, torch.optim.SparseAdam):  # The exact sum is dense.
                for parameter in _parameters_of(optimizer):
                    parameter.grad = None if parameter.grad is None else parameter.grad.to_sparse(1)
            optimizer.step()

    def state(self) -> list[dict[str, Any]]:
        """Of a group's settings, only what changed in training. The rest follow the job, as amended."""
        states = []
        for optimizer, firsts in zip(self._all, self._first_settings, strict=True):
            names = [self._name(parameter) for parameter in _parameters_of(optimizer)]
            state = dict(optimizer.state_dict())
            by_name = {names[index]: moments for index, moments in sorted(state.pop("state").items())}
            groups = state.pop("param_groups")
            changed = [
                _changed(_settings(group), first) for group, first in zip(groups, firsts, strict=False)
            ]
            added = [
                _settings(group) | {"params": [names[index] for index in group["params"]]}
                for group in groups[len(firsts) :]
            ]
            kind = type(optimizer).__name__
            states.append({"kind": kind, "state": by_name, "changed": changed, "added": added, "rest": state})
        return states

    def load(self, states: Sequence[Mapping[str, Any]]) -> None:
        saved, built = [state["kind"] for state in states], [type(each).__name__ for each in self._all]
        if saved != built:
            raise InputError(
                f"The checkpoint holds the state of {' and '.join(saved)}, but the recipe builds "
                f"{' and '.join(built)}. Put the optimizer back, or start a new run.",
                setting="recipe",
            )
        for optimizer, firsts, state in zip(self._all, self._first_settings, states, strict=True):
            del optimizer.param_groups[len(firsts) :]
            for group, first, changed in zip(optimizer.param_groups, firsts, state["changed"], strict=False):
                group.update(copy.deepcopy(first) | changed)
            for group in state["added"]:
                own = [self._parameters[name] for name in group["params"] if name in self._parameters]
                optimizer.add_param_group(group | {"params": own})
            names = map(self._name, _parameters_of(optimizer))
            by_index = {
                index: state["state"][name] for index, name in enumerate(names) if name in state["state"]
            }
            optimizer.load_state_dict(optimizer.state_dict() | state["rest"] | {"state": by_index})

    def _reported_lr(self, scheduled: float | None, growth: float) -> float:
        """The default LR. Without a schedule, the recipe may be moving it, which the first group shows."""
        if scheduled is not None:
            return scheduled * _rescaling(self._all[0], growth)
        now, first = self._all[0].param_groups[0].get("lr"), self._first_settings[0][0].get("lr")
        return float(now * (self._default_lr / first) if first else now or 0)

    def _name(self, parameter: nn.Parameter) -> str:
        if parameter not in self._names:
            raise InputError(
                f"An optimizer has a parameter of shape {list(parameter.shape)} that is not the model's, "
                "so it would be neither shared nor saved. Make it part of what model() returns.",
                setting="recipe",
            )
        return self._names[parameter]


def _make(ingredients: Ingredients) -> list[Optimizer]:
    job, model = ingredients.job, ingredients.model
    if next(model.parameters(), None) is None:
        raise InputError("model() returned a module with no parameters to train.", setting="recipe")
    made: object = ingredients.recipe.optimizer(model)
    if made is None:
        arguments = job.optimizer.arguments()
        if job.schedule:
            arguments.pop("lr", None)
        if job.parallel.tensor > 1:  # On a GPU, torch would batch split tensors with whole ones, and fail.
            arguments["foreach"] = False
        # Frozen parameters too: they cost nothing until the recipe unfreezes them.
        return [_KINDS[job.optimizer.kind](model.parameters(), **arguments)]
    optimizers: list[Any] = list(made) if isinstance(made, list | tuple) else [made]
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        kinds = ", ".join(type(each).__name__ for each in optimizers) or "an empty list"
        raise InputError(
            f"optimizer() returned {kinds}. Return one torch optimizer or a list of them; "
            "the job's schedule takes the place of an LR scheduler.",
            setting="recipe",
        )
    for optimizer in optimizers:
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            raise InputError(
                f"{type(optimizer).__name__} needs a closure to compute the loss again, but a step has one "
                "gradient. Choose another optimizer.",
                setting="recipe",
            )
    return optimizers


def _rescaling(optimizer: Optimizer, growth: float) -> float:
    return growth if isinstance(optimizer, torch.optim.SGD) else math.sqrt(growth)


def _parameters_of(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return copy.deepcopy({key: value for key, value in group.items() if key not in ("params", "param_names")})


def _changed(now: Mapping[str, Any], first: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in now.items()
        if key not in first or isinstance(value, torch.Tensor) or value != first[key]
    }
