"""What travels to a cluster as Ray's working directory: this package, and what pip installs from."""

import io
import os
import subprocess
import tempfile
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError
from orchestrator.runs.code import Code, named_files, pip_path, program_files, refuse_over
from orchestrator.spec import Job

_PACKAGE = Path(__file__).parent.parent
_MOST_BYTES = 100 * 2**20  # The Jobs server's limit.
_ON_THE_NODE = "${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}"


@dataclass(frozen=True)
class Bundle:
    archive: bytes
    pip: tuple[str, ...] = ()  # With paths as they are on a node.

    def runtime_env(self, working_dir: str) -> dict[str, Any]:
        return {"working_dir": working_dir} | ({"pip": {"packages": list(self.pip)}} if self.pip else {})


def pack(job: Job | None = None, code: Code | None = None, more: Mapping[str, bytes] | None = None) -> Bundle:
    """Equal files give an equal archive, which a cluster takes only once."""
    modules = sorted(_PACKAGE.rglob("*.py"))
    files = {str(path.relative_to(_PACKAGE.parent)): path.read_bytes() for path in modules} | dict(more or {})
    lines = []
    for line in job.runtime.pip if job else ():
        if code and (match := pip_path(line)) and (named := code.below(match["path"])):
            # Ray keeps an environment under the text of its lines, so a rebuilt wheel needs a new path.
            root = f"pip-{Code(files=named).digest}"
            files |= {_inside(root, name): data for name, data in named.items()}
            there = f"{_ON_THE_NODE}/{_inside(root, match['path'])}"
            line = line[: match.start("path")] + there + line[match.end("path") :]
        lines.append(line)
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED, 1)
    sizes = {entry.filename: entry.compress_size + 256 for entry in archive.infolist()}  # With its headers.
    refuse_over(_MOST_BYTES, sizes, "The files to upload", "Ray takes")
    return Bundle(buffer.getvalue(), tuple(lines))


def for_pip(job: Job, code: Code) -> Code:
    """The part of a snapshot that `pack` needs."""
    paths = [match["path"] for match in map(pip_path, job.runtime.pip) if match]
    return Code(files={name: data for path in paths for name, data in code.below(path).items()})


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


def _inside(root: str, name: str) -> str:
    return "/".join([root, *("up" if part == ".." else part for part in Path(os.path.normpath(name)).parts)])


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
