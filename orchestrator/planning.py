"""Resolve a job before launch. `plan` shows the very object that `run` executes."""

from collections.abc import Iterator
from typing import Any

from orchestrator.batching import most_ranks
from orchestrator.batching.shares import most_buffers
from orchestrator.errors import InputError
from orchestrator.placement import (
    ModelTensor,
    PlacedTensor,
    WeightLocation,
    WeightSource,
    place_built,
    place_loaded,
)
from orchestrator.schedules import LrSchedule
from orchestrator.spec import (
    AdaptiveBatching,
    DynamicBatching,
    FixedBatching,
    Job,
    MicroBatching,
    NoBatching,
    Optimizer,
    Resources,
)
from orchestrator.value import Value

_CURVE_POINTS = 60
_TORCH_DEFAULT_LR = 1e-3  # Of AdamW, Adam and SGD alike.
_FP32_BYTES = 4


class Inventory(Value):
    """What a worker found by building the recipe, so that planning needs none of the user's code."""

    tensors: tuple[ModelTensor, ...]
    train_length: int
    eval_length: int | None
    steps_per_epoch: int
    hooks: tuple[str, ...]  # The optional Recipe methods that the recipe overrides.


class Pins(Value):
    """Defaults that are fixed at first launch, so that a resize or a longer run changes no step."""

    splits: int
    horizon: int


class Memory(Value):
    """A rank's lasting bytes. Activations come on top."""

    weights: int
    gradients: int
    optimizer: int

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer


class RankPlan(Value):
    """One rank's part of the plan, which is all that the rank is sent."""

    rank: int
    resources: Resources
    source: WeightLocation | None
    tensors: tuple[PlacedTensor, ...]
    nbytes: int  # Of all its placements.
    memory: Memory

    @property
    def bytes_read(self) -> int:
        return 0 if self.source is None else self.nbytes


class Plan(Value):
    job: Job
    pins: Pins
    steps: int
    steps_per_epoch: int
    train_length: int
    eval_length: int | None
    most_ranks: int
    lr_curve: tuple[tuple[int, float], ...]  # (step, its LR), sampled. Empty if only the recipe knows.
    notes: tuple[str, ...]
    replica: RankPlan  # Every rank holds the whole model, so the parts differ only in their number.

    @property
    def steps_are_estimated(self) -> bool:
        return self.job.steps is None and isinstance(self.job.batching, DynamicBatching | AdaptiveBatching)

    def for_rank(self, rank: int) -> RankPlan:
        """Any rank below `most_ranks` has a part, since a run can be resized past `ranks.max`."""
        if not 0 <= rank < self.most_ranks:
            raise IndexError(f"A step has work for {self.most_ranks} ranks, so there is no rank {rank}.")
        return self.replica.model_copy(update={"rank": rank})

    def to_json(self) -> dict[str, Any]:
        """The object that `plan --json` prints. Equal ranks share their values."""
        replica = _part_to_json(self.replica)
        return {
            "name": self.job.name,
            "steps": self.steps,
            "steps_are_estimated": self.steps_are_estimated,
            "pins": self.pins.model_dump(),
            "batches": {
                **self.job.batching.model_dump(mode="json"),
                "micro_batches": self.most_ranks,
                "steps_per_epoch": self.steps_per_epoch,
                "train_length": self.train_length,
                "eval_length": self.eval_length,
            },
            "lr_curve": [{"step": step, "lr": lr} for step, lr in self.lr_curve],
            "notes": list(self.notes),
            "ranks": [{"rank": rank, **replica} for rank in range(self.job.ranks.max)],
        }


def make_plan(job: Job, inventory: Inventory, source: WeightSource | None, pins: Pins | None) -> Plan:
    """`pins` is None at first launch. Without a `source`, the plan reads no first weights."""
    _check_data(job, inventory)
    steps = job.steps or (job.epochs or 0) * inventory.steps_per_epoch
    pins = pins or Pins(splits=job.ranks.max, horizon=steps)
    schedule = None if job.schedule is None else LrSchedule(job.schedule, pins.horizon)
    _check_ranks(job, pins)
    _check_horizon(job, schedule)
    if source is None:
        tensors = place_built(inventory.tensors)
    else:
        tensors = place_loaded(
            inventory.tensors, source.tensors, job.init_from.rules if job.init_from else ()
        )
    return Plan(
        job=job,
        pins=pins,
        steps=steps,
        steps_per_epoch=inventory.steps_per_epoch,
        train_length=inventory.train_length,
        eval_length=inventory.eval_length,
        most_ranks=most_ranks(job.batching, pins.splits),
        lr_curve=_lr_curve(job, inventory, schedule, steps),
        notes=tuple(_notes(job, inventory, schedule, steps)),
        replica=RankPlan(
            rank=0,
            resources=job.resources,
            source=None if source is None else source.location,
            tensors=tensors,
            nbytes=sum(tensor.nbytes for tensor in tensors),
            memory=_memory(job, inventory, pins),
        ),
    )


def _check_data(job: Job, inventory: Inventory) -> None:
    if inventory.train_length == 0:
        raise InputError(
            'The recipe\'s dataset("train") is empty. Check the paths and filters that it uses.',
            setting="recipe",
        )
    if inventory.steps_per_epoch == 0:
        budget = "max_tokens" if isinstance(job.batching, DynamicBatching) else "size"
        raise InputError(
            f"batching.drop_last leaves no step, since {inventory.train_length:,} samples do not fill one. "
            f"Lower batching.{budget}, or set batching.drop_last to false.",
            setting="batching.drop_last",
        )
    if inventory.eval_length == 0:
        raise InputError(
            'The recipe\'s dataset("eval") is empty. Give it samples, or return None to skip evaluation.',
            setting="recipe",
        )
    wanting_eval = {
        "evaluate.patience": job.evaluate.patience,
        "evaluate.every": job.evaluate.every,
        "checkpoint.best": job.checkpoint.best,
    }
    given = [setting for setting, value in wanting_eval.items() if value is not None]
    if given and inventory.eval_length is None:
        raise InputError(
            'There is nothing to evaluate: the recipe\'s dataset("eval") is None. '
            f"Return a dataset from it, or remove {' and '.join(given)}.",
            setting=given[0],
        )


def _check_ranks(job: Job, pins: Pins) -> None:
    ranks, most = job.ranks.max, most_ranks(job.batching, pins.splits)
    if ranks <= most:
        return
    match job.batching:
        case MicroBatching(size=size) | AdaptiveBatching(size=size) if size >= ranks:
            remedy = f"lower batching.micro_size to {(size - 1) // (ranks - 1)}"
        case MicroBatching(micro_size=micro_size) | AdaptiveBatching(micro_size=micro_size):
            remedy = f"raise batching.size to {ranks * micro_size}"
        case FixedBatching(size=size) if size < ranks:
            remedy = f"raise batching.size and batching.splits to at least {ranks}"
        case FixedBatching() | DynamicBatching():
            remedy = f"set batching.splits to {ranks}"
        case NoBatching():
            remedy = f"raise batching.size to {ranks}"
    raise InputError(
        f"{ranks} ranks cannot share a step of {most} micro-batch{'es' * (most != 1)}. "
        f"Lower ranks to {most}, or {remedy}, which changes what the run learns.",
        setting="ranks",
    )


def _check_horizon(job: Job, schedule: LrSchedule | None) -> None:
    if job.epochs and isinstance(job.batching, AdaptiveBatching) and schedule and schedule.needs_horizon:
        raise InputError(
            f"The schedule needs the run's length in steps, and with adaptive batches epochs: {job.epochs} "
            "does not tell it. Give steps in place of epochs, or set the schedule's num_iters.",
            setting="schedule",
        )


def _notes(job: Job, inventory: Inventory, schedule: LrSchedule | None, steps: int) -> Iterator[str]:
    if "optimizer" in inventory.hooks:
        kind = ["kind"] if job.optimizer.kind != Optimizer().kind else []
        if unused := [f"optimizer.{name}" for name in (*kind, *job.optimizer.arguments())]:
            verb = "has" if len(unused) == 1 else "have"
            yield f"{', '.join(unused)} {verb} no effect, because the recipe builds its own optimizer."
    elif schedule and job.optimizer.lr is not None:
        yield "optimizer.lr has no effect, because the schedule sets the LR."
    if schedule and schedule.needs_horizon and schedule.horizon != steps:
        yield (
            f"The schedule ends at step {schedule.horizon:,}, as fixed at first launch, though the run now "
            f"has {steps:,} steps. To fit it to the run, set its num_iters to {steps} less the steps before "
            "its decay, as in resume --set schedule.num_iters=N. The LR will jump."
        )


def _lr_curve(
    job: Job, inventory: Inventory, schedule: LrSchedule | None, steps: int
) -> tuple[tuple[int, float], ...]:
    done = sorted({(steps - 1) * point // (_CURVE_POINTS - 1) for point in range(_CURVE_POINTS)})
    if schedule:
        return tuple((t + 1, schedule.lr_at(t)) for t in done)
    if "optimizer" in inventory.hooks:
        return ()
    return tuple((t + 1, _TORCH_DEFAULT_LR if job.optimizer.lr is None else job.optimizer.lr) for t in done)


def _memory(job: Job, inventory: Inventory, pins: Pins) -> Memory:
    trainable = [tensor for tensor in inventory.tensors if tensor.trainable]
    nbytes = sum(tensor.nbytes for tensor in trainable)
    flat_buffer = _FP32_BYTES * sum(tensor.numel for tensor in trainable)
    return Memory(
        weights=sum(tensor.nbytes for tensor in inventory.tensors),
        gradients=nbytes + flat_buffer * _reduce_buffers(job, pins),
        optimizer=nbytes * _optimizer_copies(job, inventory),
    )


def _reduce_buffers(job: Job, pins: Pins) -> int:
    if job.exact is False:
        return 1
    batching = job.batching
    if isinstance(batching, AdaptiveBatching):
        batching = batching.model_copy(update={"size": batching.max_size})
    return most_buffers(most_ranks(batching, pins.splits), range(job.ranks.min, job.ranks.max + 1))


def _optimizer_copies(job: Job, inventory: Inventory) -> int:
    if "optimizer" in inventory.hooks:
        return 2  # Unknown, so counted as Adam's two moments.
    if job.optimizer.kind == "sgd":
        return 1 if job.optimizer.momentum else 0
    return 3 if job.optimizer.amsgrad else 2


def _part_to_json(part: RankPlan) -> dict[str, Any]:
    return {
        "resources": {**part.resources.model_dump(mode="json"), "threads": part.resources.torch_threads},
        "bytes": part.nbytes,
        "bytes_read": part.bytes_read,
        "memory": part.memory.model_dump(),
        "tensors": {
            tensor.name: {
                **tensor.placement.model_dump(mode="json", exclude_none=True),
                **tensor.info.model_dump(mode="json"),
                "bytes": tensor.nbytes,
                "source_name": tensor.source_name,
            }
            for tensor in part.tensors
        },
    }
