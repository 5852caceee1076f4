"""Runs the stages of a replay, and passes the state from each to the next."""

import time
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.backends import Backend
from orchestrator.checkpoint.assembly import assemble
from orchestrator.checkpoint.manifest import Damaged, SaveId
from orchestrator.control.checkpoint_tasks import CheckpointTaskRunner
from orchestrator.control.output import Output
from orchestrator.control.replay_stages import Stage
from orchestrator.errors import RunError
from orchestrator.protocol.messages import CheckpointTask
from orchestrator.protocol.replay import Handover, ReplayReport, ReplayTask
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records import Platform
from orchestrator.runs.rows import EvaluationRow
from orchestrator.store import open_store


class StageResult(NamedTuple):
    stage: Stage
    report: ReplayReport
    platform: Platform
    rounds_alike: bool  # Whether the bits can be expected to be those of the run.
    ranks: int
    recorded_ranks: set[int]


@dataclass
class _FixedStart:
    """Follows `Selector`. Another checkpoint may need other stages, so the caller has to choose it."""

    run: RunFolder
    save: SaveId | None

    def warn(self, text: str) -> None:
        self.run.warn(text)

    def renew(self) -> SaveId | None:
        return self.save

    def reject(self, reason: str) -> None:
        raise Damaged(reason)


class StageRunner:
    """Raises `Damaged` if `start` cannot be read. Without `start`, it begins with the first weights."""

    def __init__(self, run: RunFolder, start: SaveId | None, output: Output) -> None:
        self._run, self._output = run, output
        self._start = start
        self._start_url: str | None = None

    def run(self, stage: Stage, backend: Backend, scratch_url: str | None) -> StageResult:
        """With `scratch_url`, it saves the state there, and the next call goes on from that state."""
        handover = self._handover(stage, scratch_url) if scratch_url else None
        task = ReplayTask(last_step=stage.last_step, checkpoint_url=self._start_url, handover=handover)
        start = _FixedStart(self._run, self._start)
        runner = CheckpointTaskRunner(stage.request, start, backend, self._output)
        try:
            list(runner.run(CheckpointTask(action="replay", split="train", replay=task)))
        except Damaged as error:
            if self._start_url:
                raise RunError(
                    f"The replay's temporary checkpoint in {self._start_url} is damaged: {error}."
                ) from None
            raise
        report = ReplayReport.model_validate_json(str(runner.result))
        if handover and not report.error:
            manifest = assemble(sorted(runner.parts, key=lambda part: part.rank), None, time.time())
            open_store(handover.url).put(handover.save.manifest_key, manifest.encode())
            self._start, self._start_url = handover.save, handover.url
        assert runner.platform is not None
        recorded = self._recorded_ranks(stage)
        rounds_alike = stage.rounds_alike(runner.ranks, recorded)
        return StageResult(stage, report, runner.platform, rounds_alike, runner.ranks, recorded)

    def _handover(self, stage: Stage, url: str) -> Handover:
        step = stage.last_step
        owners = [owner for owner, last_step in self._run.lineage().items() if last_step == step]
        rows = (row for owner in owners for row in self._run.rows_of(owner))
        return Handover(
            url=url,
            save=SaveId(step, stage.launches[-1].owner, 1),
            evaluates_first=any(isinstance(row, EvaluationRow) and row.step == step for row in rows),
        )

    def _recorded_ranks(self, stage: Stage) -> set[int]:
        events = (event for each in stage.launches for event in self._run.events(each.owner))
        counts = (event.facts.get("ranks") for event in events if event.kind == "attempt")
        return {count for count in counts if isinstance(count, int)}
