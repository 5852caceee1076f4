"""The same loop under Ray Train, with its default settings: `with_ray_train.py FOLDER`."""

import os
import sys
import tempfile
from pathlib import Path

from orchestrator.cluster.embedded import embedded_node, private_variables


def loop() -> None:
    import torch
    from ray import train
    from work import train_with_ddp

    def save(state: dict) -> None:
        with tempfile.TemporaryDirectory() as folder:
            if is_first := train.get_context().get_world_rank() == 0:
                torch.save(state, Path(folder, "checkpoint.pt"))
            train.report({}, checkpoint=train.Checkpoint.from_directory(folder) if is_first else None)

    saved = None
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            saved = torch.load(Path(folder, "checkpoint.pt"))
    train_with_ddp(saved, save)


# Our way of starting a head asks no cloud metadata address. Ray's habit of starting spare workers stays on.
variables = {name: value for name, value in private_variables().items() if "prestart" not in name}
os.environ.update(variables, PYTHONPATH=str(Path(__file__).parent))
with embedded_node(variables, {"num_cpus": 2}) as address:
    import ray
    from ray import train
    from ray.train.torch import TorchTrainer

    ray.init(address())
    settings = train.RunConfig(
        storage_path=sys.argv[1],
        failure_config=train.FailureConfig(max_failures=-1),
        checkpoint_config=train.CheckpointConfig(num_to_keep=3),
    )
    TorchTrainer(loop, scaling_config=train.ScalingConfig(num_workers=2), run_config=settings).fit()
