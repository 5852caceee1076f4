"""The command that describes job files to an editor."""

import json

from orchestrator.cli.reply import Reply, command


@command
def schema(reply: Reply) -> None:
    """Print the job file's JSON Schema, for an editor to check and complete job files."""
    from orchestrator.spec.schema import job_schema

    fields = job_schema()
    reply.give(fields, json.dumps(fields, indent=2).splitlines())


COMMANDS = [schema]
