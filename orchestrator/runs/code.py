"""The snapshot of a job's Python files. Every rank runs from it, so an edit never splits a run in two."""

import os
from collections.abc import Iterator
from pathlib import Path

import xxhash

from orchestrator.errors import InputError
from orchestrator.spec import Job
from orchestrator.value import Value

_MOST_BYTES = 64 * 2**20
_NOT_THE_JOBS_OWN = {"pyvenv.cfg", "conda-meta"}  # What marks a folder as a Python environment.


class Code(Value):
    files: dict[str, bytes]  # By path from the job's folder.

    @property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.model_dump_json().encode())

    def changed_since(self, old: "Code") -> list[str]:
        """The files that were edited or removed. A new file matters only if an edited one imports it."""
        return [name for name, source in old.files.items() if self.files.get(name) != source]


def recipe_file(recipe: str | None) -> str | None:
    """The file in `path.py:Class`, or None for `package.module:Class`."""
    module = (recipe or "").rpartition(":")[0]
    return module if module.endswith(".py") else None


def take_snapshot(folder: Path, job: Job) -> Code:
    """Reads the Python files below the job's folder, and below the recipe's if that lies elsewhere."""
    roots = [folder]
    if file := recipe_file(job.recipe):
        path = Path(os.path.normpath(folder / file))
        if not path.is_file():
            raise InputError(
                f"recipe is {job.recipe}, but there is no file {path}. Paths start from the job file's folder.",
                setting="recipe",
            )
        roots.append(path.parent)
    paths = sorted({path for root in roots for path in _python_files(root)})
    if (size := sum(path.stat().st_size for path in paths)) > _MOST_BYTES:
        raise InputError(
            f"{folder} holds {size >> 20} MiB of Python files, and a run keeps at most {_MOST_BYTES >> 20}. "
            "Give the job a folder of its own."
        )
    try:
        return Code(files={os.path.relpath(path, folder): path.read_bytes() for path in paths})
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from None


def _python_files(root: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(root):
        if Path(parent) != root and _NOT_THE_JOBS_OWN.intersection([*folders, *names]):
            folders.clear()
            continue
        folders[:] = [name for name in folders if name.isidentifier()]  # No import can name the others.
        yield from (path for name in names if name.endswith(".py") and (path := Path(parent, name)).is_file())
