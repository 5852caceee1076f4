"""Reads a run's folder. Anyone may, at any time; only the owner writes."""

import heapq
import json
import math
import re
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import TypeVar

from orchestrator.errors import InputError, RunError
from orchestrator.runs.code import Code
from orchestrator.runs.records import (
    FORMAT,
    Claim,
    Event,
    Launch,
    LogLine,
    Pace,
    RankSpans,
    Request,
    Row,
    Status,
)
from orchestrator.runs.segments import read_segments
from orchestrator.store import Store
from orchestrator.value import Value

Record = TypeVar("Record", bound=Value)

# The owners whose work leads up to the present, each with the last of its steps that counts.
Line = dict[int, float]


def owner_key(owner: int, name: str) -> str:
    return f"owners/{owner:06d}/{name}"


def profile_key(owner: int, attempt: int, rank: int) -> str:
    """TensorBoard's profiler takes what comes before the first dot for the worker's name."""
    return f"profiles/rank-{rank}.{owner}-{attempt}.pt.trace.json"


def is_request_key(key: str) -> bool:
    return re.fullmatch(r"owners/[0-9]+/requests/[0-9]+-[0-9a-f]{32}\.json", key) is not None


def code_key(digest: str) -> str:
    return f"code/{digest}.json"


def each_once(recorded: Iterable[Row]) -> list[Row]:
    """A step that was redone replaces itself and all that had followed it. An evaluation joins its step."""
    rows: list[Row] = []
    for row in recorded:
        if "loss" in row:
            while rows and (rows[-1]["step"] or 0) >= (row["step"] or 0):
                rows.pop()
            rows.append(row)
        elif earlier := next((old for old in reversed(rows) if old["step"] == row["step"]), None):
            earlier.update(row)
    return rows


def _as_line(event: Event) -> LogLine:
    return LogLine(time=event.time, rank=None, text=event.text)


class RunFolder:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.name = PurePosixPath(store.url).name

    def owners(self) -> list[int]:
        numbers = [int(name) for name in self.store.folders("owners") if name.isdecimal()]
        # A controller may have died between making its folder and its claim.
        return numbers[:-1] if numbers and self.claim(numbers[-1]) is None else numbers

    def claim(self, owner: int) -> Claim | None:
        return self._read(Claim, owner_key(owner, "claim.json"))

    def status(self) -> Status | None:
        """None if there is no run here."""
        owners = self.owners()
        return self.status_under(owners[-1]) if owners else None

    def status_under(self, owner: int) -> Status:
        claim = self.claim(owner)
        assert claim is not None
        here = {"name": self.name, "path": self.store.url}  # The folder may have been moved.
        try:
            status = self._read(Status, owner_key(owner, "status.json"))
        except RunError:  # Renewals are not synced, so a power cut can leave an empty file.
            status = None
        status = status or Status(name=self.name, path=self.store.url, updated_at=claim.time)
        lapsed = time.time() > status.updated_at + claim.lease_s
        if status.is_live and (lapsed or claim.controller.is_known_dead):
            reason = f"its controller, pid {claim.controller.pid} on {claim.controller.host}, is gone"
            return status.model_copy(update=here | {"state": "lost", "reason": reason, "ranks": ()})
        return status.model_copy(update=here)

    def launch(self, owner: int) -> Launch | None:
        return self._read(Launch, owner_key(owner, "launch.json"))

    def last_launch(self) -> tuple[int, Launch] | None:
        return next(((n, launch) for n in reversed(self.owners()) if (launch := self.launch(n))), None)

    def line(self, owner: int | None = None) -> Line:
        """Follows the branch points back from `owner`, by default the last that launched."""
        if owner is None:
            if not (last := self.last_launch()):
                return {}
            owner = last[0]
        line = {owner: math.inf}
        while (launch := self.launch(owner)) and launch.branch:
            if launch.branch.owner >= owner:
                raise RunError(f"{self.store.url}/{owner_key(owner, 'launch.json')} is damaged.")
            line[launch.branch.owner] = min(launch.branch.step, line[owner])
            owner = launch.branch.owner
        return dict(sorted(line.items()))

    def code(self, digest: str) -> Code:
        code = self._read(Code, code_key(digest))
        if code is None or code.digest != digest:
            raise RunError(f"The code saved in {self.store.url} is missing or damaged. Use `run` on the job.")
        return code

    def metrics(self) -> list[Row]:
        return each_once(self.rows_after({}))

    def events(self, owner: int | None = None) -> Iterator[Event]:
        return self._stream(Event, "events", owner)

    def paces(self) -> list[Pace]:
        """About one for each second of training, in the order of steps, along the same line as `metrics`."""
        paces: list[Pace] = []
        for owner, last_step in self.line().items():
            for pace in map(Pace.model_validate_json, read_segments(self.store, owner_key(owner, "pace"))):
                if pace.step <= last_step:
                    while paces and paces[-1].step > pace.step - pace.steps:
                        paces.pop()
                    paces.append(pace)
        return paces

    def spans(self) -> Iterator[RankSpans]:
        return self._stream(RankSpans, "spans")

    def profiles(self) -> Iterator[tuple[int, int, str]]:
        """Each one's attempt, rank and key."""
        for key in self.store.list("profiles"):
            if found := re.fullmatch(r"profiles/rank-(\d+)\.\d+-(\d+)\.pt\.trace\.json", key):
                yield int(found[2]), int(found[1]), key

    def logs(self) -> Iterator[LogLine]:
        """What the ranks printed, with the controller's events in their places."""
        events = map(_as_line, self.events())
        return heapq.merge(events, self._stream(LogLine, "logs"), key=lambda line: line.time)

    def logs_after(self, read: dict[str, int]) -> list[LogLine]:
        """The lines that are new. `read` has the bytes already seen of each segment, and is moved on."""
        events = map(_as_line, self.events_after(read))
        return sorted([*events, *self._stream(LogLine, "logs", read=read)], key=lambda line: line.time)

    def events_after(self, read: dict[str, int]) -> list[Event]:
        return list(self._stream(Event, "events", read=read))

    def rows_after(self, read: dict[str, int]) -> list[Row]:
        """As recorded: an evaluation is a row of its own, and a step that was redone comes again."""
        return [
            row
            for owner, last_step in self.line().items()
            for row in map(json.loads, read_segments(self.store, owner_key(owner, "metrics"), read))
            if row["step"] <= last_step
        ]

    def request(self, request: Request) -> int:
        """Addressed to the present owner, whose number is returned, so that a later one never obeys it."""
        owner = self.owners()[-1]
        key = owner_key(owner, f"requests/{time.time_ns()}-{uuid.uuid4().hex}.json")
        self.store.put(key, request.model_dump_json().encode(), durable=False)
        return owner

    def _stream(
        self, kind: type[Record], name: str, only: int | None = None, read: dict[str, int] | None = None
    ) -> Iterator[Record]:
        for owner in [only] if only else self.owners():
            yield from map(kind.model_validate_json, read_segments(self.store, owner_key(owner, name), read))

    def _read(self, kind: type[Record], key: str) -> Record | None:
        try:
            data = self.store.get(key)
            if kind is Claim and (found := json.loads(data).get("format", FORMAT)) > FORMAT:
                raise InputError(
                    f"{self.store.url} is in run format {found}, and this version reads up to {FORMAT}. "
                    "Upgrade orchestrator."
                )
            return kind.model_validate_json(data)
        except FileNotFoundError:
            return None
        except (ValueError, AttributeError, TypeError, RecursionError):  # Not JSON, or of another shape.
            raise RunError(f"{self.store.url}/{key} is damaged.") from None
