"""Runs orchestrator and its peers in turn on the same work: `python benchmarks/peers [MEASURE...]`.

Run it on an idle machine. With no MEASURE it runs all but `gpu`.
"""

import compileall
from importlib import import_module
from pathlib import Path

import click
import table

import orchestrator

_HOMES = {
    "cold": "starting",
    "warm": "starting",
    "throughput": "stepping",
    "overhead": "stepping",
    "checkpoint": "saving",
    "kills": "recovery",
    "storm": "recovery",
    "commands": "starting",
    "growth": "growth",  # While this process is small, since a child's peak memory starts from its parent's.
    "controller": "crowd",
    "unattended": "stepping",
    "gpu": "on_gpu",
}


@click.command(help=__doc__)
@click.argument("measures", nargs=-1, type=click.Choice(list(_HOMES)))
@click.option("--repeats", default=3, show_default=True)
def main(measures: tuple[str, ...], repeats: int) -> None:
    compileall.compile_dir(Path(orchestrator.__file__).parent, quiet=1)  # As pip has done for the peers.
    print(table.HEADER)
    for measure in measures or [name for name in _HOMES if name != "gpu"]:
        getattr(import_module(_HOMES[measure]), measure)(repeats)


main()
