"""Keeps what .gitignore lists out of an upload."""

import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.runs.code import Code, named_files, program_files
from orchestrator.spec import Job


def without_ignored(code: Code, folder: Path, job: Job, warn: Callable[[str], None]) -> Code:
    """As with Ray's own uploads, what .gitignore lists stays on this machine, but never silently."""
    named = {os.path.relpath(path, folder) for path in named_files(folder, job)}
    ignored = _ignored(folder, [name for name in code.files if name not in named and name[:3] != "../"])
    module = (job.recipe or "").rpartition(":")[0].replace(".", "/")
    for name in map(os.path.normpath, [*program_files(folder, job), f"{module}.py", f"{module}/__init__.py"]):
        if name in ignored:
            raise InputError(
                f".gitignore would drop {name} from the upload. Take it out of there, or name it in "
                "runtime.include.",
                setting="recipe" if job.recipe else "command",
            )
    if ignored:
        listed = ", ".join(sorted(ignored)[:5]) + (f" and {len(ignored) - 5} more" * (len(ignored) > 5))
        warn(f".gitignore keeps {listed} from travelling. Name in runtime.include what the job needs.")
    return Code(files={name: data for name, data in code.files.items() if name not in ignored})


def _ignored(folder: Path, names: list[str]) -> set[str]:
    """By the .gitignore files in the folder and below it, whether or not it is in a repository."""
    variables = {"PATH": os.environ.get("PATH", os.defpath), "GIT_CONFIG_NOSYSTEM": "1"}
    with tempfile.TemporaryDirectory() as empty:
        try:
            subprocess.run(["git", "init", "--bare", empty], env=variables, capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError):  # Without git, everything travels.
            return set()
        found = subprocess.run(
            ["git", f"--git-dir={empty}", "--work-tree=.", "check-ignore", "--no-index", "--stdin", "-z"],
            input=b"\0".join(os.fsencode(f"./{name}") for name in names),
            cwd=folder,
            env=variables,
            capture_output=True,
        )
    return {os.fsdecode(name).removeprefix("./") for name in found.stdout.split(b"\0") if name}
