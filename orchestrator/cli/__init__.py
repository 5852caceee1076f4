"""The command line. Each command parses its arguments, calls a verb and prints the result.

A command imports what it needs only when it runs, so that the others start quickly.
"""

import click

from orchestrator.cli import explaining, inference, lifecycle, queries, report, training

main = click.Group(
    "orchestrator",
    commands=[
        *training.COMMANDS,
        *queries.COMMANDS,
        *lifecycle.COMMANDS,
        *report.COMMANDS,
        *inference.COMMANDS,
        *explaining.COMMANDS,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    help="""Trains PyTorch models on Ray. What a run learns does not depend on what happened to it.

    JOB is a job file. RUN is a run's name, its folder, its job file, or its project's folder.
    """,
)
click.version_option(package_name="orchestrator-train", prog_name="orchestrator")(main)
