"""Lets the ranks that hold the state train on while new ranks get it.

1. On each holder, a thread sends a share of the state, over a group of its own. What it has not sent by the
   next update is copied aside.
2. Meanwhile the holders share all micro-batches. A newcomer takes none, but it joins in each step's gradient
   sum like any rank, and keeps the result. So it cannot fall behind, however slow the network is.
3. When the state has arrived, the newcomer redoes the updates that it has missed, and compares its checksums
   with the holders'. They take one more step without it in that time.

An evaluation and a save need the state on all ranks, so the holders wait for the newcomers if one is due.
"""

import contextlib
import json
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

import torch

from orchestrator.batching import StepBatch
from orchestrator.checkpoint.manifest import Progress, digest
from orchestrator.comm.attempt import Attempt
from orchestrator.comm.group import Group, GroupBroken
from orchestrator.layouts.interface import GradientResult, Passes, StateVersion
from orchestrator.model.adapter import Adapter
from orchestrator.model.runner import ModelRunner, PassFunction
from orchestrator.protocol.client import ControlFlags, OrderSignals, Superseded
from orchestrator.protocol.messages import CaughtUp, Train
from orchestrator.trainer.loss_scale import LossScaler
from orchestrator.trainer.state_transfer import StateTransfer, checksums, copy_from_peers
from orchestrator.trainer.step import StepRunner
from orchestrator.trainer.step_source import StepSource
from orchestrator.trainer.worker_state import WorkerState

_MOST_KEPT = 2  # A newcomer keeps gradients of about this many times the size of the state that it gets.


def begin_catch_up(
    worker: WorkerState, attempt: Attempt, order: Train, signals: OrderSignals
) -> "CatchUp | None":
    """Every rank calls this before healing. If it returns None, the ranks must heal as usual."""
    state, group = worker.train_state, attempt.group
    # Only the default step changes the state by nothing but its summed gradient. And NCCL sends the state
    # sooner than a thread could send it from the host.
    can_replay = not state.runner.has_train_step and type(state.runner.adapter) is Adapter
    if not (order.may_catch_up and can_replay) or group.has_nccl:
        return None
    reports = group.gather((state.version, _describe_trainable(state.runner)))
    versions = [StateVersion(*version) for version, _ in reports]
    holders = sum(version.is_current for version in versions)
    if (
        not 0 < holders < group.size
        or set(versions[:holders]) != {max(versions)}
        or (order.checkpoint and versions[0].step < order.checkpoint.step)
        or len({trainable for _, trainable in reports}) > 1
    ):
        return None
    transfer = StateTransfer(0, worker.snapshots, attempt, not state.is_current, during_passes=True)
    if transfer.tensors.nbytes <= state.job.recovery.catch_up_above:
        transfer.restore(transfer.tensors.run(group))
        state.is_current = True
        return None
    group.working_size = holders
    return CatchUp(worker, attempt, order, signals, transfer)


class _Boundary(NamedTuple):
    """What all ranks agree on between two steps."""

    progress: Progress  # That of the holders.
    must_end: bool  # Whether the holders cannot take another step without the newcomers.
    has_arrived: bool  # Whether all newcomers have got the state.


@dataclass
class _MissedStep:
    """What a step's update needs. When the step is redone, this takes the place of its `Passes`."""

    step_batch: StepBatch
    result: GradientResult
    gradients: dict[torch.nn.Parameter, torch.Tensor]

    def copy_to_host(self) -> None:
        """Until then the gradients lie in memory that the next sum overwrites."""
        self.gradients = {parameter: each.to("cpu", copy=True) for parameter, each in self.gradients.items()}

    def sum_gradients(self, *_: object) -> GradientResult:
        for parameter, gradient in self.gradients.items():
            parameter.grad = gradient.to(parameter.device)
        return self.result


class CatchUp:
    """One rank's side of it, be that a holder's or a newcomer's. The holders are the first ranks."""

    def __init__(
        self,
        worker: WorkerState,
        attempt: Attempt,
        order: Train,
        signals: OrderSignals,
        transfer: StateTransfer,
    ) -> None:
        self._worker, self._state = worker, worker.train_state
        self._attempt, self._group = attempt, attempt.group
        self._order, self._signals = order, signals
        self._transfer = transfer
        self._trainable = _describe_trainable(self._state.runner)
        self._missed: deque[_MissedStep] = deque()
        self._missed_bytes = 0
        self._received: Future[dict[str, torch.Tensor]] = Future()
        self.step = self._state.progress.step  # The step that the holders have reached.
        group = Group(attempt.client, signals, order.attempt, order.rank, order.world_size, "state/")
        threading.Thread(target=self._run_transfer, args=(group,), name="state", daemon=True).start()

    def run(
        self,
        flags: ControlFlags,
        runner: StepRunner,
        steps: StepSource,
        take_step: Callable[[], ControlFlags],
        is_work_due: Callable[[], bool],
    ) -> ControlFlags | None:
        """Trains until all ranks hold the state, and returns the controller's flags for that step boundary.

        It returns None if the attempt is to pause first. The newcomers have then gained nothing, and the
        holders have not saved. `is_work_due` says whether there is more to do at a boundary than to go on.
        """

        def step(progress: Progress) -> ControlFlags:
            return (
                take_step() if self._state.is_current else self._follow_step(progress, runner.passes, steps)
            )

        runner.before_update = partial(self._transfer.tensors.copy_aside, self._group.rank)
        while True:
            boundary = self._meet(flags, is_work_due)
            faults = [] if boundary.must_end else self._attempt.fire_due_faults("between", self.step)
            if flags.pause or any(fault.pauses for fault in faults):
                return None
            if boundary.must_end or boundary.has_arrived:
                break
            flags = step(boundary.progress)
        expected = self._checksums_of_holders()
        if not self._state.is_current:
            self._replay(boundary.progress)
            self._state.is_current = self._checksums() == expected
        try:
            flags = flags if boundary.must_end else step(boundary.progress)
            self._copy_again_if_needed()
        except (GroupBroken, Superseded):
            if self._state.is_current:
                raise
            # The worker must go, since it could later be taken for one that has the first weights.
            raise RuntimeError("The attempt ended while this rank was getting the state again.") from None
        self._group.working_size = self._group.size
        if self._group.rank == 0:
            self._attempt.client.send(CaughtUp(attempt=self._order.attempt, step=self._state.progress.step))
        return flags

    def _run_transfer(self, group: Group) -> None:
        client = self._attempt.client
        self._received.add_done_callback(lambda _: client.wake())
        with contextlib.closing(group):
            try:
                self._received.set_result(self._transfer.tensors.run(group))
            except (Exception, Superseded) as error:
                self._received.set_exception(error)
            else:  # A slower peer would take a closed socket for an error.
                client.wait_for_order_to_end(self._signals)

    def _meet(self, flags: ControlFlags, is_work_due: Callable[[], bool]) -> _Boundary:
        state, is_done = self._state, self._received.done()
        if is_done:
            self._received.result()  # This raises the error, if the transfer has failed.
        if state.is_current:
            must_end = flags.save or is_work_due() or _describe_trainable(state.runner) != self._trainable
        else:
            must_end = self._missed_bytes >= _MOST_KEPT * self._transfer.tensors.nbytes
        progress = state.progress.model_dump_json() if self._group.rank == 0 else None
        reports = self._group.gather((progress, must_end, is_done or state.is_current))
        progresses, must_ends, have_arrived = zip(*reports, strict=True)
        boundary = _Boundary(Progress.model_validate_json(progresses[0]), any(must_ends), all(have_arrived))
        self.step = boundary.progress.step
        return boundary

    def _follow_step(self, progress: Progress, passes: Passes, steps: StepSource) -> ControlFlags:
        """Joins in the collectives of the holders' step, and keeps its outcome. It changes no state."""
        job, runner = self._state.job, self._state.runner
        step_batch = steps.next_batch(progress)
        if job.epochs and step_batch.epoch >= job.epochs:  # The holders find that no step is left.
            return ControlFlags(save=False, pause=False)
        if self._missed:  # Copying any sooner would have kept the holders waiting between their steps.
            self._missed[-1].copy_to_host()
        scale = LossScaler(progress.loss_scale, is_enabled=job.precision == "fp16").factor()
        function = PassFunction(lambda model, batch, _: runner.recipe.loss(model, batch), "loss")
        function = function._replace(wants_norms=self._state.batcher.wants_norms)
        with self._group.attached_to_next_gather(self._signals.take_flags) as flags:
            if step_batch.micro_batches:
                result = passes.sum_gradients(step_batch, progress.step, function, scale)
            else:
                self._group.gather(None)
                result = GradientResult([], torch.zeros(()), {})
        gradients = {each: each.grad for each in runner.parameters.values() if each.grad is not None}
        runner.drop_gradients()
        self._worker.step_log.take()
        self._missed.append(_MissedStep(step_batch, result, gradients))
        self._missed_bytes += sum(each.nbytes for each in (*gradients.values(), *result.buffers.values()))
        return ControlFlags(*flags.value)

    def _replay(self, progress: Progress) -> None:
        """Waits for the state, and then brings it up to `progress`, without waiting for any peer."""
        client = self._attempt.client
        # Each wait restarts the stall clock, so a transfer that makes progress is not taken for a deadlock.
        while not self._received.done():
            client.wait(partial(self._has_moved_on, self._transfer.tensors.rounds_done), "waiting for peers")
        self._transfer.restore(self._received.result())
        without_faults = Attempt(client, self._group)
        while self._missed:
            missed = self._missed.popleft()
            runner = StepRunner(self._worker, cast(Passes, missed), without_faults, self._order.attempt)
            runner.step(missed.step_batch)
            self._worker.step_log.take()  # The holders have reported this step.
            client.progress(warm=False)
        self._state.advance(position=progress.position)  # An epoch can end without a step.

    def _has_moved_on(self, rounds_done: int) -> bool:
        return self._received.done() or self._transfer.tensors.rounds_done > rounds_done

    def _checksums(self, part: int = 0, parts: int = 1) -> dict[str, str]:
        snapshot = self._worker.snapshots.take()
        found = checksums(snapshot, snapshot.tensors, part, parts)
        if part == 0:
            rest = snapshot.state.model_dump(mode="json")
            found["all but tensors"] = digest(json.dumps(rest, sort_keys=True).encode())
        return found

    def _checksums_of_holders(self) -> dict[str, str]:
        group = self._group
        own = self._checksums(group.rank, group.working_size) if self._state.is_current else {}
        return {key: checksum for each in group.gather(own) for key, checksum in each.items()}

    def _copy_again_if_needed(self) -> None:
        if not all(self._group.gather(self._state.is_current)):
            self._attempt.warn(
                "A new rank redid the updates that it had missed, and came to another state than the others. "
                "It gets their state again, while they wait. The recipe's state should depend neither on the "
                "rank nor on the time, and loss() should change nothing but buffers."
            )
            self._missed.clear()
            copy_from_peers(
                0, self._worker.snapshots, self._attempt, is_needed_here=not self._state.is_current
            )
            self._state.is_current = True
            self._group.gather(None)


def _describe_trainable(runner: ModelRunner) -> str:
    """Ranks can sum gradients together only if they agree on this."""
    trainable = [(name, p.dtype, p.stride()) for name, p in runner.parameters.items() if p.requires_grad]
    return digest(repr(trainable).encode())
