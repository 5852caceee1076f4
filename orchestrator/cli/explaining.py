"""The commands that explain a run."""

import json
import sys
from typing import Any

import click

import orchestrator
from orchestrator.cli import completion, options
from orchestrator.cli.reply import Reply, command


@command
@options.run_or_job
@click.option("--step", type=int, required=True, metavar="N", help="The step to compute again.")
@options.overrides
@options.storage
@options.address
@options.in_process
def replay(reply: Reply, **arguments: Any) -> None:
    """Compute a step again, and show what it was made of.

    It starts from the nearest earlier checkpoint, and changes nothing in the run. If the result does not
    match the run's record, it exits 1.
    """
    from orchestrator.reporting.replay_view import describe_replay

    result = orchestrator.replay(**arguments)
    # JSON has no NaN or infinity, so they become null.
    reply.give(json.loads(result.model_dump_json(), parse_constant=lambda _: None), describe_replay(result))
    sys.exit(1 if result.match is False else 0)


@command
@options.run
@click.argument("other", shell_complete=completion.runs)
@options.storage
def diff(reply: Reply, run: str, other: str, storage: str) -> None:
    """Show where two runs first part, and what differs between them.

    If they part, it exits 1.
    """
    from orchestrator.reporting.diff_view import describe_diff

    result = orchestrator.diff(run, other, storage=storage)
    reply.give(result, describe_diff(result, (run, other)))
    sys.exit(0 if result.same else 1)


COMMANDS = [replay, diff]
