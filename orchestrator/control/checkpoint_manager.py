"""Commits checkpoints, which only the controller does, and knows which one to resume from."""

import contextlib
import errno
import time
from collections.abc import Callable, Sequence

from orchestrator.checkpoint.assembly import assemble, first_disagreement
from orchestrator.checkpoint.manifest import Manifest, Part, SaveId
from orchestrator.checkpoint.reader import find_lost_files
from orchestrator.checkpoint.retention import is_irreplaceable
from orchestrator.control.checkpoint_history import CheckpointHistory
from orchestrator.control.pruner import Pruner
from orchestrator.errors import OutsideError, RunError
from orchestrator.protocol.faults import ControllerPhase
from orchestrator.protocol.messages import RETRY_AFTER_S, SaveReport, SaveResult
from orchestrator.runs.journal import Journal
from orchestrator.runs.ownership import Ownership
from orchestrator.spec import Job
from orchestrator.store import Unreachable


class _FileLost(OSError):
    """A file that a manifest would name is no longer as it was written."""


class CheckpointManager:
    def __init__(
        self,
        job: Job,
        ownership: Ownership,
        journal: Journal,
        candidates: Sequence[SaveId],
        inject_faults: Callable[[ControllerPhase, int], None],
    ) -> None:
        self._job = job
        self._store = ownership.fail_fast.store
        self._journal = journal
        self._inject_faults = inject_faults
        self.history = CheckpointHistory(
            ownership.run.store, candidates, lambda text: journal.event("damage", text, "warning")
        )
        self._reports: list[SaveReport] = []
        # The saves whose files are written, but which an outage of the store kept from being committed.
        self._uncommitted: list[Manifest] = []
        self._pruner = Pruner(job.checkpoint, ownership, self.history)
        self._lost_files: set[str] = set()
        self._last_save_at = 0.0
        self._failing_since: float | None = None

    @property
    def newest(self) -> SaveId | None:
        return self.history.newest.id if self.history.newest else None

    @property
    def step(self) -> int:
        return self.newest.step if self.newest else 0

    @property
    def frozen_hashes(self) -> dict[str, str]:
        """The hashes of the frozen pieces that the next save may point to instead of writing them again."""
        pieces = self.history.newest.frozen_pieces if self.history.newest else {}
        return {
            name: piece.hash or "" for name, piece in pieces.items() if piece.file not in self._lost_files
        }

    def forget_unfinished(self) -> None:
        self._reports.clear()

    def is_backing_off(self, now: float) -> bool:
        """Returns whether a save has failed too recently to be tried again."""
        return self._failing_since is not None and now < self._last_save_at + RETRY_AFTER_S

    def take_due_save(self, now: float) -> bool:
        """Returns whether a timed save or the retry of a failed one is due. If so, it restarts the timer."""
        every = self._job.checkpoint.every
        timed = every is not None and every.unit == "seconds" and now >= self._last_save_at + every.count
        if self._reports or not (timed or (self._failing_since is not None and not self.is_backing_off(now))):
            return False
        self._last_save_at = now
        return True

    def collect(self, report: SaveReport, world_size: int, now: float) -> SaveResult | None:
        """Takes one rank's report. Once every rank has reported, commits the save and returns the result.

        A save that fails is tried again until `recovery.stall_timeout` has passed. Then this raises
        `RunError`.
        """
        self._reports.append(report)
        if len(self._reports) < world_size:
            return None
        reports, self._reports, self._last_save_at = self._reports, [], now
        error = next((report.error for report in reports if report.error), None)
        lost_a_file = False
        if error is None:
            try:
                self._commit(sorted((r.part for r in reports if r.part), key=lambda part: part.rank))
                self._failing_since = None
            except OSError as failure:
                error, lost_a_file = failure.strerror or repr(failure), isinstance(failure, _FileLost)
        if error is not None:
            self._note_failure(report.id, error, now)
        with contextlib.suppress(OSError):  # The next save prunes what this one could not.
            if error is None:
                self._pruner.after_commit(lambda: self._inject_faults("prune", self.step))
            # A local disk may be full, so free its space. A remote store would keep us waiting, and a save
            # that is still to be committed needs its files.
            elif not (self._store.is_remote or self._uncommitted):
                self._pruner.after_failure()
        return SaveResult(
            step=report.id.step,
            is_committed=error is None,
            is_pending=any(pending.id == report.id for pending in self._uncommitted),
            lost_a_file=lost_a_file,
            frozen=self.frozen_hashes,
        )

    def _commit(self, parts: Sequence[Part]) -> None:
        """Writes the metrics, and then the manifest. The ranks have already synced their files."""
        save = parts[0].id
        if non_finite := [key.removeprefix("model/") for part in parts for key in part.non_finite]:
            raise RunError(
                f"{non_finite[0]} is not finite after step {save.step}, so that step was not saved. "
                "Lower the LR, or set optimizer.clip_norm."
            )
        if key := first_disagreement(parts):
            self._journal.caveat(f"the ranks disagree on {key}, so the recipe's state depends on the rank")
        manifest = assemble(parts, self.history.newest, time.time())
        self._inject_faults("commit", save.step)
        # The run may have gone back to an earlier step.
        self._uncommitted = [pending for pending in self._uncommitted if pending.id.step <= save.step]
        try:
            self._journal.flush(durable=True)
            while self._uncommitted:
                with contextlib.suppress(_FileLost):
                    self._put_manifest(self._uncommitted[0])
                del self._uncommitted[0]
        except Unreachable:
            if is_irreplaceable(manifest.state.progress, self._job.checkpoint):
                self._uncommitted.append(manifest)
            raise
        self._inject_faults("manifest", save.step)
        try:
            self._put_manifest(manifest)
        except Unreachable:  # The write may have succeeded, or may yet, so the files must not be deleted.
            self._uncommitted.append(manifest)
            raise

    def _put_manifest(self, manifest: Manifest) -> None:
        save = manifest.id
        if lost := find_lost_files(self._store, manifest):
            self._lost_files.update(lost)
            raise _FileLost(errno.ENOENT, f"{lost[0]} was deleted or cut short")
        self._store.put(save.manifest_key, manifest.encode())
        self.history.add(manifest)
        self._pruner.add(manifest)
        self._journal.update(checkpoint=save.step)
        self._journal.event("checkpoint", f"Saved step {save.step}.", "detail", step=save.step)

    def _note_failure(self, save: SaveId, error: str, now: float) -> None:
        problem = f"Step {save.step} could not be saved to {self._store.url}: {error}."
        if self._failing_since is None:
            self._failing_since = now
            self._journal.event("save failed", f"{problem} Trying again.", "warning", step=save.step)
        elif now - self._failing_since > self._job.recovery.stall_timeout_s:
            raise OutsideError(
                f"{problem} No save has worked for recovery.stall_timeout. Fix that, then resume."
            )
