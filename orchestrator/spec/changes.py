"""How two jobs differ, and what each difference means for a run that is under way."""

import json
from collections.abc import Iterator
from typing import Any, Literal

from orchestrator.spec.job import Job
from orchestrator.spec.schedule import ComposedSchedule, PlateauSchedule, Schedule
from orchestrator.value import Value

Effect = Literal["none", "learning", "forbidden"]

# The effect of changing each setting. The longest name that matches a setting decides.
_EFFECTS: dict[str, Effect] = {
    "name": "forbidden",
    "command": "learning",
    "recipe": "learning",
    "params": "learning",
    "seed": "forbidden",
    "epochs": "learning",
    "steps": "learning",
    "backend": "none",
    "ranks": "none",
    "ranks_per_node": "none",
    "resources": "none",
    "priority": "none",
    "batching": "learning",
    "batching.kind": "forbidden",
    "batching.shuffle": "forbidden",
    "batching.drop_last": "forbidden",
    "data": "none",
    "data.lanes": "forbidden",
    "data.shuffle_buffer": "forbidden",
    "optimizer": "learning",
    "optimizer.kind": "forbidden",
    "schedule": "learning",
    "precision": "learning",
    "compile": "learning",
    # Apart from `spike`, these settings decide only whether the run goes on or fails.
    "guard": "none",
    "guard.spike": "learning",
    "skip_steps": "learning",
    "exact": "none",
    "init_from": "forbidden",
    "parallel": "none",
    "checkpoint": "none",
    "evaluate.every": "none",
    "evaluate.splits": "none",
    "evaluate.patience": "learning",
    "recovery": "none",
    "step_marker": "none",
    "profile": "none",
    "loggers": "none",
    "env": "none",
    "secrets": "none",
    "runtime": "none",
    "slurm": "none",
    "sweep": "forbidden",
    "sweep.trials": "learning",
    "sweep.parallel": "none",
    "storage": "none",
}
# A plateau schedule sets the LR from the evaluations, so under one these settings change what is learned.
_FOLLOWED_BY_PLATEAU = ("evaluate.every", "evaluate.splits", "checkpoint.best")


class Change(Value):
    """One setting that differs. A value of `None` means that the setting was not set.

    A change whose effect is `learning` alters the weights to come, so only `resume --set` may ask for it. A
    `forbidden` change would make the saved state meaningless.
    """

    setting: str
    old: Any
    new: Any
    effect: Effect

    @property
    def as_override(self) -> str:
        return f"{self.setting}={json.dumps(self.new, ensure_ascii=False)}"

    def __str__(self) -> str:
        return f"{self.setting}: {write_value(self.old)} -> {write_value(self.new)}"


def compare_jobs(old: Job, new: Job) -> list[Change]:
    changes = list(_compare((), json.loads(old.model_dump_json()), json.loads(new.model_dump_json())))
    if not (_has_plateau(old.schedule) or _has_plateau(new.schedule)):
        return changes
    return [
        each.model_copy(update={"effect": "learning"})
        if each.setting.startswith(_FOLLOWED_BY_PLATEAU)
        else each
        for each in changes
    ]


def _has_plateau(schedule: Schedule | None) -> bool:
    if isinstance(schedule, ComposedSchedule):
        return any(map(_has_plateau, schedule.schedules))
    return isinstance(schedule, PlateauSchedule)


def _compare(keys: tuple[str, ...], old: Any, new: Any) -> Iterator[Change]:
    # The values are compared as JSON text, because Python holds true and 1 equal and a recipe may not.
    if json.dumps(old, sort_keys=True) == json.dumps(new, sort_keys=True):
        return
    if isinstance(old, dict) and isinstance(new, dict) and not _null_param_differs(keys, old, new):
        for key in old | new:
            yield from _compare((*keys, key), old.get(key), new.get(key))
    else:
        effect = _EFFECTS.get(".".join(keys[:2])) or _EFFECTS[keys[0]]
        yield Change(setting=".".join(keys), old=old, new=new, effect=effect)


def _null_param_differs(keys: tuple[str, ...], old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Whether a parameter is `None` in one job and absent from the other.

    A recipe can tell the two apart, and only a change of the whole mapping can show the difference.
    """
    return keys[:1] == ("params",) and any((old | new)[key] is None for key in old.keys() ^ new.keys())


def write_value(value: Any) -> str:
    if isinstance(value, str) and value.isprintable() and value.strip():
        return value
    return json.dumps(value, ensure_ascii=False)
