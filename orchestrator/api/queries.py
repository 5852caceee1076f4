"""The verbs that only read a run's folder. They load neither Ray nor torch.

Given a Jobs server's `address` or a `cluster` file, they have that cluster read the folder.
"""

import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Literal, overload

from orchestrator.api import live_updates
from orchestrator.api.clients import client_for
from orchestrator.api.lookup import Place
from orchestrator.api.remote import cluster_option
from orchestrator.checkpoint.catalog import Checkpoint
from orchestrator.errors import InputError
from orchestrator.runs.ranking import rank_runs
from orchestrator.runs.records import LogLine, Row, Status
from orchestrator.runs.skips import Skip


def status(
    run: Place,
    *,
    watch: bool = False,
    quiet: bool = False,
    storage: Place = "runs",
    address: str | None = None,
    cluster: Place | None = None,
) -> Status:
    """Returns the run's status.

    With `watch`, it shows the run on standard error until the run ends, and returns the last status.
    """
    client = client_for(address, cluster)
    if watch:
        batches = client.follow(run, storage, "events")
        return live_updates.watch(batches, cluster_option(address, cluster), quiet=quiet)
    return client.status(run, storage)


def list_runs(
    *,
    sort: str | None = None,
    storage: Place = "runs",
    address: str | None = None,
    cluster: Place | None = None,
) -> list[Status]:
    """Returns the statuses of the runs under `storage`, sorted by name.

    With the default `storage`, the runs of the projects below the working directory are listed too. On a
    cluster, a relative `storage` means all the runs that were submitted there.

    With `sort`, the best last value of that metric comes first. Each status then also has that `value`, and
    the `settings` in which the runs differ.
    """
    client = client_for(address, cluster)
    found = sorted(client.list_runs(os.fspath(storage)), key=lambda status: status.name)
    if sort is None or not found:
        return found
    return rank_runs(found, client.summaries([status.path for status in found], sort), sort)


@overload
def metrics(
    run: Place,
    *,
    follow: Literal[False] = ...,
    storage: Place = ...,
    address: str | None = ...,
    cluster: Place | None = ...,
) -> list[Row]: ...
@overload
def metrics(
    run: Place, *, follow: bool, storage: Place = ..., address: str | None = ..., cluster: Place | None = ...
) -> Iterable[Row]: ...
@overload
def metrics(
    run: Place,
    *,
    skips: Literal[True],
    follow: bool = ...,
    storage: Place = ...,
    address: str | None = ...,
    cluster: Place | None = ...,
) -> list[Skip]: ...
def metrics(
    run: Place,
    *,
    follow: bool = False,
    skips: bool = False,
    storage: Place = "runs",
    address: str | None = None,
    cluster: Place | None = None,
) -> Iterable[Row] | list[Skip]:
    """Returns one row for each step, with the LR that the step used and any evaluation that followed it.

    With `follow`, rows keep coming until the run ends, and an evaluation may then be a row of its own.
    With `skips`, it returns each sample and update that the run has left out instead.
    """
    if follow and skips:
        raise InputError("--skips cannot go with --follow. `logs --follow` shows skips as they happen.")
    client = client_for(address, cluster)
    if skips:
        return client.skips(run, storage)
    if follow:
        return live_updates.unique_rows(client.follow(run, storage, "rows"))
    return client.metrics(run, storage)


def logs(
    run: Place,
    *,
    rank: int | None = None,
    tail: int | None = None,
    follow: bool = False,
    storage: Place = "runs",
    address: str | None = None,
    cluster: Place | None = None,
) -> Iterator[LogLine]:
    """Returns what the ranks printed and the controller's events, in order of time.

    With `follow`, lines keep coming until the run ends.
    """
    if tail is not None and tail < 0:
        raise InputError(f"tail is {tail}. Give 0 or more.")
    client = client_for(address, cluster)
    if not follow:
        return client.logs(run, storage, rank, tail)
    start = None if tail is None else live_updates.Tail(tail, rank)
    batches = (lines for _, lines in client.follow(run, storage, "logs", start))
    # The first batch is fetched now, so that this call raises if there is no such run.
    lines = itertools.chain(next(batches), itertools.chain.from_iterable(batches))
    return (line for line in lines if rank in (None, line.rank))


def checkpoints(
    run: Place,
    *,
    verify: bool = False,
    storage: Place = "runs",
    address: str | None = None,
    cluster: Place | None = None,
) -> list[Checkpoint]:
    """Returns the run's checkpoints, oldest first. With `verify`, every byte is checked against its hash."""
    return client_for(address, cluster).checkpoints(run, storage, verify)
