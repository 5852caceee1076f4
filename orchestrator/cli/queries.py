"""The commands that inspect, stop or resize a run, through its folder or through its cluster."""

import sys
import time
from typing import Any

import click

import orchestrator
from orchestrator.cli import completion, options
from orchestrator.cli.reply import Reply, command
from orchestrator.errors import InputError


@command
@options.run
@click.option("--watch", "-w", is_flag=True, help="Show the run live until it ends.")
@options.quiet
@options.storage
@options.jobs_server
@options.cluster
def status(reply: Reply, **arguments: Any) -> None:
    """Show a run's state, where its time went, and what slows it."""
    from orchestrator.reporting.status_view import describe_ending, describe_status

    found = orchestrator.status(**arguments)
    ending = [describe_ending(found, options.cluster_option(arguments))]
    reply.give(found, ending if arguments["watch"] else describe_status(found))


@command
@click.option("--sort", metavar="METRIC", help="Put the best first, and show the settings that differ.")
@options.storage
@options.jobs_server
@options.cluster
def list_(reply: Reply, **arguments: Any) -> None:
    """List the runs here and in the projects below, under --storage, or on a cluster."""
    from orchestrator.api.queries import list_runs
    from orchestrator.reporting.queue_view import describe_queue
    from orchestrator.reporting.status_view import describe_ranked_runs, describe_runs

    runs = list_runs(**arguments)
    where = "on that cluster" if options.cluster_option(arguments) else f"under {arguments['storage']}"
    table = describe_ranked_runs(runs, arguments["sort"]) if arguments["sort"] else describe_runs(runs)
    lines = [*table, *describe_queue(runs)]
    reply.give({"runs": runs}, lines if runs else [f"There are no runs {where}."])


@command
@options.run
@click.option("--csv", "is_csv", is_flag=True, help="Print CSV, with every digit.")
@click.option("--skips", is_flag=True, help="List each sample and update that the run has left out.")
@options.follow
@options.storage
@options.jobs_server
@options.cluster
def metrics(reply: Reply, is_csv: bool, skips: bool, follow: bool, **arguments: Any) -> None:
    """Show each step's loss, LR and other metrics."""
    from orchestrator.reporting import metrics_view as view

    if is_csv and reply.is_json:
        raise InputError("--csv and --json are two forms of the same output. Leave one out.")
    if skips:
        skipped = orchestrator.metrics(skips=True, follow=follow, **arguments)
        lines = view.skips_as_csv(skipped) if is_csv else list(map(str, skipped)) or ["Nothing was skipped."]
        reply.give({"skips": skipped}, lines)
        return
    if follow:
        coming = orchestrator.metrics(follow=follow, **arguments)
        for line in (view.as_long_csv if is_csv else view.as_lines)(coming):
            reply.write([] if reply.is_json else [line])
        if not reply.is_json:
            return
    rows = orchestrator.metrics(**arguments)
    if reply.is_json:
        reply.give({"metrics": rows}, ())
    else:
        reply.write(
            view.as_csv(rows) if is_csv else view.as_table(rows) if rows else ["No step is done yet."]
        )


@command
@options.run
@click.argument("file", shell_complete=completion.files)
@options.storage
def trace(reply: Reply, file: str, **arguments: Any) -> None:
    """Write a timeline of every rank and attempt to FILE.

    The job's step_marker sets how detailed the timeline is.
    """
    path = orchestrator.trace(file=file, **arguments)
    reply.give({"path": path}, [f"Wrote {file}. Open it at https://ui.perfetto.dev."])


@command
@options.run
@click.option("--rank", type=click.IntRange(min=0), help="Only this rank's lines.")
@click.option("--tail", type=click.IntRange(min=0), help="Only so many of the last lines.")
@options.follow
@options.storage
@options.jobs_server
@options.cluster
def logs(reply: Reply, **arguments: Any) -> None:
    """Show what the ranks printed, and what happened to the run."""
    lines = orchestrator.logs(**arguments)
    if reply.is_json:
        reply.give({"logs": list(lines)}, ())
    for line in lines:
        who = "controller" if line.rank is None else f"rank {line.rank}"
        reply.write([f"{time.strftime('%F %T', time.localtime(line.time))} [{who}] {line.text}"])


@command
@options.run
@click.option("--verify", is_flag=True, help="Check every byte against its hash, and exit 1 on damage.")
@options.storage
@options.jobs_server
@options.cluster
def checkpoints(reply: Reply, verify: bool, **arguments: Any) -> None:
    """List a run's checkpoints, oldest first."""
    from orchestrator.reporting.status_view import short_path, tabulate

    found, rows = orchestrator.checkpoints(verify=verify, **arguments), []
    for checkpoint in found:
        notes = ["best"] * checkpoint.best
        notes += [f"damaged: {checkpoint.damage}"] if checkpoint.damage else ["verified"] * verify
        rows.append((str(checkpoint.step), short_path(checkpoint.path), ", ".join(notes)))
    reply.give(
        {"checkpoints": found}, tabulate([("step", "path", ""), *rows]) if rows else ["There is none yet."]
    )
    sys.exit(1 if verify and any(checkpoint.damage for checkpoint in found) else 0)


@command
@options.run
@click.option("--wait/--no-wait", default=True, show_default=True, help="Wait until the run has saved.")
@options.storage
@options.jobs_server
@options.cluster
def stop(reply: Reply, **arguments: Any) -> None:
    """Ask a run to save and end."""
    from orchestrator.reporting.status_view import describe_ending

    found = orchestrator.stop(**arguments)
    ending = describe_ending(found, options.cluster_option(arguments))
    reply.give(found, [f"Asked {found.name} to stop." if found.is_live else ending])


@command
@options.run
@click.argument("ranks", type=int)
@options.storage
@options.jobs_server
@options.cluster
def resize(reply: Reply, ranks: int, **arguments: Any) -> None:
    """Change a live run's number of ranks."""
    found = orchestrator.resize(ranks=ranks, **arguments)
    reply.give(found, [f"Asked {found.name} to go on with {ranks} rank{'s' * (ranks > 1)}."])


COMMANDS = [status, list_, metrics, trace, logs, checkpoints, stop, resize]
