"""A rank's side of a save. It copies the state aside, and a thread writes the copy while training goes on."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from orchestrator.checkpoint.manifest import FileRecord, Part, SaveId, digest, piece_name
from orchestrator.checkpoint.retention import is_irreplaceable
from orchestrator.checkpoint.tensors import as_bytes, hash_tensor, info_of, local
from orchestrator.checkpoint.writer import Content, write_file
from orchestrator.comm.attempt import Attempt
from orchestrator.layouts.interface import Layout, OwnedRegion
from orchestrator.placement import StoredTensor
from orchestrator.protocol.client import ControlClient, Superseded
from orchestrator.protocol.messages import SaveReport
from orchestrator.spec import Job
from orchestrator.store import Store, Unreachable, with_retries
from orchestrator.trainer.snapshot import Snapshot, Snapshotter


@dataclass(frozen=True)
class _Staged:
    id: SaveId
    rank: int
    snapshot: Snapshot
    owned_regions: Mapping[str, OwnedRegion]
    copies: Mapping[str, torch.Tensor]
    hashes: Mapping[str, str]  # For the tensors that this rank does not write, but compares with its peers.
    retry_for_s: float


class Saver:
    """It lasts for the life of the worker, so that each save can reuse the buffers of the last one."""

    def __init__(
        self, job: Job, snapshots: Snapshotter, layout: Layout, store: Store, client: ControlClient
    ) -> None:
        self._job = job
        self._snapshots = snapshots
        self._layout = layout
        self._store = store
        self._client = client
        self._copies: dict[str, torch.Tensor] = {}
        self._writing = False
        self._was_unreachable = False
        self.last_begun = SaveId(0, 0, 0)

    def begin(self, save: SaveId, frozen_hashes: Mapping[str, str], attempt: Attempt) -> None:
        """Starts a save. Frozen tensors that match `frozen_hashes` are stored already, and are left out."""
        # A write that an earlier attempt began may still be reading the buffers.
        self.wait()
        self.last_begun = save
        snapshot, rank = self._snapshots.take(), attempt.group.rank
        owned_regions = self._layout.owned_regions(snapshot.tensors, attempt.group)
        kept, self._copies = self._copies, {}
        hashes = {}
        for key, (region, writes) in owned_regions.items():
            tensor = local(snapshot.tensors[key])
            if key in snapshot.frozen:
                needed = writes and hash_tensor(tensor) != frozen_hashes.get(piece_name(key, region))
            else:
                needed = writes or _is_compared(key)
            if needed and not writes and tensor.is_cpu:  # Hashing is quicker than copying.
                hashes[key] = hash_tensor(tensor)
            elif needed:
                self._copies[key] = _copy(tensor, kept.pop(key, None))
        for device in {tensor.device for tensor in snapshot.tensors.values() if tensor.is_cuda}:
            torch.cuda.current_stream(device).synchronize()  # The copies were only queued.
        attempt.fire_due_faults("stage", save.step)
        staged = _Staged(
            save, rank, snapshot, owned_regions, self._copies, hashes, self._retry_for_s(snapshot)
        )
        self._copies = {key: copy for key, copy in self._copies.items() if key not in snapshot.frozen}
        self._writing = True
        threading.Thread(target=self._write, args=(staged, attempt), name="save", daemon=True).start()

    def wait(self) -> None:
        """Waits until the save that was last begun has been written and reported."""
        self._client.wait(lambda: not self._writing)

    def _retry_for_s(self, snapshot: Snapshot) -> float:
        """A save waits out an outage of the store only if no later save could take its place."""
        must_keep = is_irreplaceable(snapshot.state.progress, self._job.checkpoint)
        return self._job.recovery.stall_timeout_s if must_keep else 0.0

    def _write(self, staged: _Staged, attempt: Attempt) -> None:
        save = staged.id
        try:
            part = with_retries(
                lambda: self._try_part(staged, attempt), staged.retry_for_s, lambda _: self._client.check()
            )
            report = SaveReport(id=save, part=part)
        except (Exception, Superseded) as error:
            report = SaveReport(id=save, part=None, error=getattr(error, "strerror", None) or repr(error))
        self._client.send(report)
        self._writing = False
        self._client.wake()

    def _try_part(self, staged: _Staged, attempt: Attempt) -> Part:
        try:
            # After an outage a small request goes first. It fails sooner, and the next save waits for this.
            if self._was_unreachable:
                self._store.fail_fast().list(staged.id.folder)
                self._was_unreachable = False
            return self._write_part(staged, attempt)
        except Unreachable:
            self._was_unreachable = True
            raise

    def _write_part(self, staged: _Staged, attempt: Attempt) -> Part:
        snapshot, owned_regions, copies = staged.snapshot, staged.owned_regions, staged.copies
        own = [key for key, owned in owned_regions.items() if owned.writes]
        hashes = {key: digest(as_bytes(copy)) for key, copy in copies.items()} | dict(staged.hashes)
        tensors: dict[str, StoredTensor] = {}
        files: dict[str, FileRecord] = {}
        attempt.fire_due_faults("write", staged.id.step)
        for frozen in (False, True):
            keys = [key for key in own if key in copies and (key in snapshot.frozen) == frozen]
            if keys:
                file = staged.id.file(staged.rank, frozen=frozen)
                contents = {
                    key: Content(
                        info_of(snapshot.tensors[key]),
                        owned_regions[key].region,
                        as_bytes(copies[key]),
                        hashes[key],
                    )
                    for key in keys
                }
                stored, files[file] = write_file(self._store, file, contents)
                tensors |= stored
        attempt.fire_due_faults("written", staged.id.step)
        replica = {
            piece_name(key, owned_regions[key].region): hashes[key]
            for key in hashes
            if _is_compared(key) and key not in snapshot.frozen
        }
        replica["extra_state"] = digest(repr(snapshot.state.tree["extra_state"]).encode())
        return Part(
            id=staged.id,
            rank=staged.rank,
            state=snapshot.state if staged.rank == 0 or self._layout.describes_state else None,
            tensors=tensors,
            frozen=tuple(key for key in own if key in snapshot.frozen),
            unchanged={key: owned_regions[key].region for key in own if key not in copies},
            files=files,
            replica=replica,
            non_finite=tuple(key for key in own if key in snapshot.trainable and not is_finite(copies[key])),
        )


def _is_compared(key: str) -> bool:
    """Ranks do not compare optimizer state. It is large, and any difference in it shows in the weights."""
    return not key.startswith("optimizers/")


def _copy(tensor: torch.Tensor, kept: torch.Tensor | None) -> torch.Tensor:
    if kept is None or (kept.shape, kept.dtype) != (tensor.shape, tensor.dtype):
        kept = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
    return kept.copy_(tensor, non_blocking=True)


def is_finite(tensor: torch.Tensor) -> bool:
    # A sum is finite only if all terms are, and it needs no second tensor. It can overflow, though.
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())
