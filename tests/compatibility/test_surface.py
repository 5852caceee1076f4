"""surface.txt is what users may rely on. Lines are added to it, and never changed or removed."""

import inspect
from pathlib import Path

import orchestrator
from orchestrator.cli import main
from orchestrator.spec.outline import all_settings


def surface():
    for name in dir(orchestrator):
        yield f"python {name}"
        if inspect.isfunction(thing := getattr(orchestrator, name)) or name in ("Cuts", "Loss"):
            for place, each in enumerate(inspect.signature(thing).parameters.values()):
                yield f"python {name}({each.name})" + f" at {place}" * (each.kind != each.KEYWORD_ONLY)
    yield from (f"python Recipe.{name}" for name in vars(orchestrator.Recipe) if not name.startswith("_"))
    for name, command in main.commands.items():
        yield from (
            f"command {name} {word}" for each in command.params for word in each.opts + each.secondary_opts
        )
    yield from (f"setting {name}" for name in all_settings())


def test_the_public_surface_is_the_listed_one():
    assert set(surface()) == set(Path(__file__).with_name("surface.txt").read_text().splitlines())


def test_the_documented_json_keys(unbroken):
    status = unbroken.status.model_dump(mode="json")
    assert status.keys() >= {"state", "reason", "step", "layout", "seconds_left", "time", "advice", "ranks"}
    assert status["time"].keys() >= {"training", "evaluation", "startup", "checkpoints", "recovery", "redone"}
    assert unbroken.metrics[-1].keys() >= {"step", "loss", "lr", "eval/loss"}
    assert dict(next(orchestrator.logs(unbroken.path))).keys() >= {"time", "rank", "text"}
    assert dict(orchestrator.checkpoints(unbroken.path)[0]).keys() >= {"step", "path", "best", "damage"}
