"""The options that several commands share. Each has the name of its verb's argument."""

import click

storage = click.option(
    "--storage", default="runs", show_default=True, metavar="DIR", help="The folder that holds the runs."
)
job_storage = click.option("--storage", metavar="DIR", help="The folder for the run, in place of the job's.")
overrides = click.option(
    "--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Override a setting, as in ranks=4."
)
address = click.option("--address", metavar="HOST:PORT", help="Use this Ray, and start none.")
in_process = click.option("--in-process", is_flag=True, help="Run one rank in this process, as for pdb.")
from_step = click.option(
    "--from", "from_step", metavar="STEP", help="The checkpoint's step, or best. By default the newest."
)
split = click.option("--split", default="eval", show_default=True, help="The split of the recipe's dataset.")
quiet = click.option("--quiet", "-q", is_flag=True, help="Show only warnings and the result.")
