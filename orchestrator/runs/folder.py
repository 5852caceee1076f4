"""Reads a run's folder. Anyone may read it at any time. Only the owner writes to it, apart from requests."""

import contextlib
import heapq
import math
import re
import time
import uuid
from collections.abc import Iterator

from orchestrator.errors import RunError
from orchestrator.runs import reconstruction
from orchestrator.runs.code import Code
from orchestrator.runs.keys import code_key, owner_key, profile_key
from orchestrator.runs.lineage import Lineage, read_lineage
from orchestrator.runs.media import MediaFile
from orchestrator.runs.owner_records import LaunchLost, OwnerRecords
from orchestrator.runs.records import Event, LogLine, Pace, RankSpans, Request, Row, Status
from orchestrator.runs.rows import MetricsRow, StepRow, merge_rows
from orchestrator.runs.segments import MOST_SPAN_BYTES, list_segments
from orchestrator.runs.skips import Skip
from orchestrator.runs.status import read_status
from orchestrator.runs.streams import ReadPosition

__all__ = ["CodeLost", "LaunchLost", "Lineage", "RunFolder", "owner_key", "profile_key"]


class CodeLost(RunError):
    """The run's snapshot of its code is missing or damaged."""


def _as_line(event: Event) -> LogLine:
    return LogLine(time=event.time, rank=None, text=event.text)


class RunFolder(OwnerRecords):
    """A run as a whole: its status, lineage, code, metrics and logs, put together from all its owners."""

    def status(self) -> Status | None:
        """Returns the last owner's status, or None if there is no run here."""
        owners = self.owners()
        return self.status_under(owners[-1]) if owners else None

    def status_under(self, owner: int) -> Status:
        """Returns the status that one owner last published, or `lost` if that owner has died."""
        return read_status(self, owner)

    def lineage(self, owner: int | None = None) -> Lineage:
        """Returns the lineage that leads to `owner`, which by default is the last owner that launched."""
        return read_lineage(self, owner)

    def own_owners(self) -> list[int]:
        """Returns the owners, without those that a fork has inherited, of which it keeps only the metrics."""
        owners = self.owners()
        if not owners or self.stored_claim(owners[0]) != "missing":
            return owners
        forks = (owner for owner in owners if (launch := self.launch(owner)) and launch.parent_job)
        first = max(forks, default=0)
        return [owner for owner in owners if owner >= first]

    def code(self, digest: str) -> Code:
        code = self.read_record(Code, code_key(digest))
        if not (isinstance(code, Code) and code.digest == digest):
            raise CodeLost(
                f"{self.store.url}/{code_key(digest)}, the run's snapshot of its code, is "
                f"{'missing' if code == 'missing' else 'damaged'}."
            )
        return code

    def metrics(self) -> list[Row]:
        return [row.values for row in self.steps()]

    def skips(self) -> list[Skip]:
        return [skip for row in self.steps() for skip in row.skips]

    def steps(self) -> list[StepRow]:
        """Returns one row for each step of the lineage, and warns of steps whose rows are missing."""
        rows, lineage = merge_rows(self._recorded_rows({})), self.lineage()
        reached = max((int(step) for step in lineage.values() if step != math.inf), default=0)
        for steps in reconstruction.missing_steps([row.values for row in rows], reached):
            which = f"steps {steps[0]} to {steps[-1]}" if len(steps) > 1 else f"step {steps[0]}"
            self.warn(f"The metrics of {which} are missing from {self.store.url}/owners.")
        return rows

    def media(self, file: MediaFile) -> bytes | None:
        """Returns the content of a logged text or image. If it is missing or damaged, it warns instead."""
        problem = "missing"
        with contextlib.suppress(FileNotFoundError):
            if MediaFile.of(file.name, file.kind, data := self.store.get(file.key)) == file:
                return data
            problem = "damaged"
        self.warn(f"{self.store.url}/{file.key} is {problem}, so that {file.kind} is left out.")
        return None

    def paces(self) -> list[Pace]:
        """Returns the lineage's pace records in the order of steps.

        There is about one per second of training.
        """
        paces: list[Pace] = []
        for owner, last_step in self.lineage().items():
            for pace in self._stream(Pace.model_validate_json, "pace", [owner]):
                if pace.step <= last_step:
                    while paces and paces[-1].step > pace.step - pace.steps:
                        paces.pop()
                    paces.append(pace)
        return paces

    def spans(self) -> Iterator[RankSpans]:
        owners = self.owners()
        kept = sum(sum(list_segments(self.store, owner_key(owner, "spans")).values()) for owner in owners)
        for owner in owners:
            reader = self._reader(RankSpans.model_validate_json, owner, "spans")
            yield from reader.read({}, self.segment_hashes(owner), may_be_trimmed=kept > MOST_SPAN_BYTES / 2)

    def profiles(self) -> Iterator[tuple[int, int, str]]:
        """Yields the attempt, the rank and the key of each stored profile."""
        for key in self.store.list("profiles"):
            if found := re.fullmatch(r"profiles/rank-(\d+)\.\d+-(\d+)\.pt\.trace\.json", key):
                yield int(found[2]), int(found[1]), key

    def logs(self) -> Iterator[LogLine]:
        """Returns what the ranks printed, merged by time with the controller's events."""
        printed = self._stream(LogLine.model_validate_json, "logs", self.owners())
        return heapq.merge(map(_as_line, self.events()), printed, key=lambda line: line.time)

    def last_logs(self, count: int, rank: int | None, read: ReadPosition) -> list[LogLine]:
        """Returns the last `count` lines of `logs`, or of one rank, and moves `read` to the end."""
        events: list[Event] = []
        printed: list[LogLine] = []
        for owner in reversed(self.owners()):
            wanted_events = count - len(events) if rank is None else 0
            reader = self._reader(Event.model_validate_json, owner, "events")
            events[:0] = reader.tail(wanted_events, read, None, lambda _: True)
            printed[:0] = self._reader(LogLine.model_validate_json, owner, "logs").tail(
                count - len(printed), read, rank, lambda line: rank in (None, line.rank)
            )
        lines = list(heapq.merge(map(_as_line, events), printed, key=lambda line: line.time))
        return lines[max(len(lines) - count, 0) :]

    def logs_after(self, read: ReadPosition) -> list[LogLine]:
        """Returns the new lines. `read` has the bytes already read of each segment, and is advanced."""
        owners = self.owners()
        events = self._stream(Event.model_validate_json, "events", owners, read)
        printed = self._stream(LogLine.model_validate_json, "logs", owners, read)
        return sorted([*map(_as_line, events), *printed], key=lambda line: line.time)

    def events_after(self, read: ReadPosition) -> list[Event]:
        return list(self._stream(Event.model_validate_json, "events", self.owners(), read))

    def rows_after(self, read: ReadPosition) -> list[Row]:
        """Returns the lineage's new metrics rows as they were recorded.

        So an evaluation is a row of its own, and a step that was redone appears again.
        """
        return [row.values for row in self._recorded_rows(read)]

    def _recorded_rows(self, read: ReadPosition) -> Iterator[MetricsRow]:
        streams = [(self.rows_of(owner, read), last_step) for owner, last_step in self.lineage().items()]
        return (row for rows, last_step in streams for row in rows if row.step <= last_step)

    def request(self, request: Request) -> int:
        """Writes a request for the present owner, and returns that owner's number.

        The request goes into that owner's folder, so that a later owner never obeys it.
        """
        owner = self.owners()[-1]
        key = owner_key(owner, f"requests/{time.time_ns()}-{uuid.uuid4().hex}.json")
        try:
            self.store.put(key, request.model_dump_json().encode(), durable=False)
        except OSError as error:
            if not self.reserve(owner).write_request(request):
                raise
            self.warn(
                f"Nothing more can be written to {self.store.url}: {error.strerror}. "
                "The run has the request, but it can save only once you make room."
            )
        return owner
