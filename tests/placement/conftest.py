import pytest

from orchestrator.checkpoint.tensors import info_of
from orchestrator.placement import ModelTensor
from orchestrator.planning import Inventory, make_plan
from orchestrator.spec import Job


@pytest.fixture
def plan_for():
    """Plans a model given as {name: tensor}. Tied names share a key, with spaces between."""

    def plan(model, source=None, *, pins=None, found=(), frozen=(), **settings):
        length = {} if "epochs" in settings else {"steps": 100}
        job = Job.model_validate({"name": "job", "recipe": "recipe.py:Model", **length, **settings})
        tensors = [
            ModelTensor(**dict(info_of(tensor)), names=names.split(), trainable=names not in frozen)
            for names, tensor in model.items()
        ]
        usual = {"train_length": 320, "eval_length": 32, "steps_per_epoch": 10, "hooks": ()}
        return make_plan(job, Inventory(tensors=tensors, **usual | dict(found)), source, pins)

    return plan
