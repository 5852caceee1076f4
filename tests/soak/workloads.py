"""The jobs that the soak trains."""

from dataclasses import dataclass, field

from orchestrator.spec import Job
from tests.workspace import JOB

HEARTBEAT_TIMEOUT_S, STALL_TIMEOUT_S = 3, 10

_COMMON = {
    "evaluate": {"every": 3},
    "ranks": 3,
    "recovery": {
        "max_restarts": 1000,
        "heartbeat_timeout": HEARTBEAT_TIMEOUT_S,
        "stall_timeout": STALL_TIMEOUT_S,
        "copy_every": 1,
    },
}
_SHARDED = {"parallel": {"shard": True}}
_LAYERED = {
    "params": {"layers": 3, "dropout": 0.2},
    "batching": {"kind": "micro-batch", "size": 6, "micro_size": 2},
}


@dataclass(frozen=True)
class Workload:
    recipe: str  # A module of tests/recipes, and a class in it.
    settings: dict = field(default_factory=dict)
    on_odd_seeds: dict = field(default_factory=dict)


WORKLOADS = {
    "replicated": Workload("toys.Noisy"),
    "sharded": Workload("toys.Noisy", _SHARDED),
    "stream": Workload("streamed.Records", {"data": {"lanes": 5, "shuffle_buffer": 10}}, _SHARDED),
    "own_step": Workload("own_steps.Gan", {"params": {"noisy": True}, "evaluate": None}, _SHARDED),
    "ddp": Workload("toys.Noisy", {"exact": False}),
    "pipeline": Workload("layered.Layered", _LAYERED | {"parallel": {"pipeline": 3}}),
    "tensor": Workload("layered.Layered", _LAYERED | {"ranks": 2, "parallel": {"tensor": 2}}),
}


@dataclass(frozen=True)
class Part:
    """One run of the soak. It is stored on a disk if its seed is even, and else in S3."""

    workload: str
    seed: int

    def __str__(self):
        return f"{self.workload}-{self.seed}"

    @property
    def is_on_s3(self):
        return self.seed % 2 == 1

    @property
    def recipe(self):
        return WORKLOADS[self.workload].recipe

    @property
    def settings(self):
        workload = WORKLOADS[self.workload]
        recipe = {"recipe": self.recipe.replace(".", ".py:")}
        return _COMMON | recipe | workload.settings | (workload.on_odd_seeds if self.seed % 2 else {})

    @property
    def job(self):
        settings = {"name": "run"} | JOB | self.settings
        return Job.model_validate({key: value for key, value in settings.items() if value is not None})


def parts(seeds=(0, 1)):
    return [Part(workload, seed) for seed in seeds for workload in WORKLOADS]
