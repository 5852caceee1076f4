"""Compares orchestrator with its peers on the same work: `python benchmarks/peers [MEASURE...]`.

Run it on an idle machine. With no MEASURE it runs all but `gpu`.
"""

import compileall
from importlib import import_module
from pathlib import Path

import click
import table

import orchestrator

_MODULES = {
    "cold": "starting",
    "warm": "starting",
    "throughput": "stepping",
    "sharded_steps": "stepping",
    "overhead": "stepping",
    "checkpoint": "saving",
    "kills": "recovery",
    "storm": "recovery",
    "sharded_kills": "copies",
    "spare_cores": "guarding",
    "fingerprints": "guarding",
    "audits": "guarding",
    "commands": "starting",
    # This runs while the present process is still small, since a child's peak memory starts at its parent's.
    "growth": "growth",
    "controller": "crowd",
    "forming": "forming",
    "unattended": "stepping",
    "gpu": "on_gpu",
}


@click.command(help=__doc__)
@click.argument("measures", nargs=-1, type=click.Choice(list(_MODULES)))
@click.option("--repeats", default=3, show_default=True)
def main(measures: tuple[str, ...], repeats: int) -> None:
    # pip has compiled the peers' modules, so orchestrator's are compiled too.
    compileall.compile_dir(Path(orchestrator.__file__).parent, quiet=1)
    print(table.HEADER)
    for measure in measures or [name for name in _MODULES if name != "gpu"]:
        getattr(import_module(_MODULES[measure]), measure)(repeats)


main()
