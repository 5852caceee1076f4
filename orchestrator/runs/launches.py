"""Finds the launches that took a run's steps, and their code."""

import contextlib
from typing import NamedTuple

from orchestrator.runs.code import Code
from orchestrator.runs.folder import CodeLost, LaunchLost, RunFolder
from orchestrator.runs.records import Launch
from orchestrator.store import open_store


class LaunchSteps(NamedTuple):
    owner: int
    launch: Launch
    last_step: int


def launches_between(run: RunFolder, steps_done: int, last_step: int) -> list[LaunchSteps]:
    """Returns the launches of the lineage that took the steps after `steps_done`, up to `last_step`."""
    found = []
    for owner, end in run.lineage().items():
        if (end := int(min(end, last_step))) <= steps_done:
            continue
        if not (launch := run.launch(owner)):
            raise LaunchLost(
                f"{run.url_of(owner, 'launch.json')} is {run.stored_launch(owner)}, so the settings that "
                f"took step {steps_done + 1} are not known. Restore that file from a copy."
            )
        found.append(LaunchSteps(owner, launch, end))
        steps_done = end
    return found


def inherited_code(run: RunFolder, digest: str) -> Code | None:
    """Looks for a snapshot in the run and then in its parents, since a fork copies only the newest one."""
    seen = set()
    while run.store.url not in seen:
        seen.add(run.store.url)
        with contextlib.suppress(OSError):
            with contextlib.suppress(CodeLost):
                return run.code(digest)
            if (status := run.status()) and status.parent:
                run = RunFolder(open_store(status.parent.path))
    return None
