"""surface.txt is what users may rely on. Lines are added to it, and never changed or removed."""

import inspect
from pathlib import Path

import orchestrator
from orchestrator.checkpoint.catalog import Checkpoint
from orchestrator.cli import main
from orchestrator.control.drill import DrillResult
from orchestrator.control.replay_verdict import ReplayResult
from orchestrator.planning.hooks import OPTIONAL_HOOKS
from orchestrator.recipe import Context, Step
from orchestrator.runs.comparison import DiffResult
from orchestrator.runs.records import LogLine, Status
from orchestrator.spec.outline import all_settings


def surface():
    for name in dir(orchestrator):
        yield f"python {name}"
        if inspect.isfunction(thing := getattr(orchestrator, name)) or name in ("Cuts", "Loss"):
            for place, each in enumerate(inspect.signature(thing).parameters.values()):
                yield f"python {name}({each.name})" + f" at {place}" * (each.kind != each.KEYWORD_ONLY)
    for kind in (orchestrator.Recipe, orchestrator.Stream, Context, Step):
        yield from (f"python {kind.__name__}.{name}" for name in vars(kind) if not name.startswith("_"))
    yield from (f"hook {name}({', '.join(parameters)})" for name, parameters in OPTIONAL_HOOKS.items())
    for name, command in main.commands.items():
        yield from (
            f"command {name} {word}" for each in command.params for word in each.opts + each.secondary_opts
        )
    yield from (f"setting {name}" for name in all_settings())
    for model in (Status, Checkpoint, LogLine, DrillResult, ReplayResult, DiffResult):
        schema = model.model_json_schema(mode="serialization")
        for name, part in {model.__name__: schema, **schema.get("$defs", {})}.items():
            yield from (f"json {name}.{key}" for key in part.get("properties", ()))


def test_the_public_surface_is_the_listed_one():
    assert set(surface()) == set(Path(__file__).with_name("surface.txt").read_text().splitlines())


def test_the_json_keys_that_no_model_has(unbroken):
    row = {"step", "loss", "lr", "grad_norm", "epoch", "samples", "weight", "eval/loss", "eval/samples"}
    assert unbroken.metrics[-1].keys() >= row
    (rank,) = orchestrator.plan(unbroken.job).to_json()["ranks"]
    assert rank.keys() >= {"rank", "coordinates", "bytes", "tensors"}
    assert {tensor["placement"] for tensor in rank["tensors"].values()} == {"materialize"}
