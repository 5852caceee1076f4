"""Drives a recipe's run from its first worker to its last checkpoint."""

from orchestrator.batching import micro_batch_setting
from orchestrator.control.bottlenecks import Bottlenecks, Finding, find_waits_for_data
from orchestrator.control.checkpoint_manager import CheckpointManager
from orchestrator.control.launch_request import LaunchRequest
from orchestrator.control.loop import ControlLoop
from orchestrator.control.planner import LaunchPlanner
from orchestrator.control.recorder import Recorder, describe_failure
from orchestrator.control.repairs import allow_repairs
from orchestrator.control.restarts import AlreadyHandled, Failure, GiveUp, Restart, explain
from orchestrator.control.states import AT_STOP, Ended, Scheduling, State, Training, Waiting
from orchestrator.control.time_tracker import Clock, TimeCategory
from orchestrator.control.worker import Lost, Worker
from orchestrator.errors import InputError, RunError
from orchestrator.planning import describe_layout, layout_of
from orchestrator.protocol import messages as m
from orchestrator.protocol.faults import ControllerPhase, Fault
from orchestrator.runs.journal import Journal
from orchestrator.runs.ownership import Ownership
from orchestrator.runs.records import Request
from orchestrator.runs.rows import StepRow


class RecipeController(ControlLoop):
    def __init__(self, request: LaunchRequest, ownership: Ownership, journal: Journal, clock: Clock) -> None:
        super().__init__(request, ownership, journal, clock)
        self._build = allow_repairs(self._build, ownership.run)
        self._planner = LaunchPlanner(request, ownership, journal)
        self._checkpoints = CheckpointManager(
            request.job, ownership, journal, request.checkpoints, self._inject_faults
        )
        self._recorder = Recorder(journal, self._time_tracker, clock)
        self._bottlenecks: Bottlenecks | None = None
        self._layout = layout_of(request.running_job)
        self._save_at: int | None = None
        self._last_step = 0  # The step at which the ranks found the run finished, or at its stop.

    @property
    def saved_step(self) -> int:
        return self._checkpoints.step

    @property
    def _time_category(self) -> TimeCategory | None:
        return None if (category := super()._time_category) == "training" else category

    @property
    def _error(self) -> InputError | RunError | None:
        """The error from a rank that the run will fail with, once it has saved."""
        return self._ending.error if self._ending else None

    def _findings(self) -> list[Finding]:
        slow = self._bottlenecks.findings() if self._bottlenecks else []
        return [*slow, *find_waits_for_data(self._worker_group.members)]

    # State transitions.

    def _schedule(self, state: Scheduling) -> State:
        scaling = self._scaling
        holders = [worker for worker in self._worker_group.workers if worker.holds_state]
        is_end_lost = self._checkpoints.step < self._last_step and (state.is_saved or not holders)
        if is_end_lost and self._ending and (self._ending.state == "succeeded" or self._ending is AT_STOP):
            self._ending = None  # The last save failed, and its state was then lost, so steps must be redone.
        is_closing = self._ending is not None or scaling.lacks_capacity
        # A rank that is replaced takes its copies along, and they may be the last ones of some part.
        loses_copies = any(worker.leaving and worker.holds_copies for worker in holders)
        must_save = is_closing or loses_copies or all(worker.leaving for worker in holders)
        if holders and must_save and not state.is_saved:
            return (
                state
                if self._checkpoints.is_backing_off(self._worker_group.now)
                else self._launch(holders, only_to_save=True)
            )
        if is_closing:
            scaling.stop_all_workers()
            return self._ending or Waiting()
        scaling.adjust()
        members = scaling.select_members(self._planner.fits)
        return self._launch(members) if members else state

    def _train(self, state: Training) -> State:
        worker_group, scaling = self._worker_group, self._scaling
        timeout_s = self._request.job.recovery.heartbeat_timeout_s
        # The group failed, and no worker has been lost since that would explain why.
        if state.group_failure and worker_group.now > state.group_failure[0] + timeout_s:
            return self._fail_group(f"The ranks lost touch with each other: {state.group_failure[1]}")
        if worker_group.is_deadlocked:
            return self._fail_group("Every rank has waited for the others beyond recovery.stall_timeout.")
        if self._ending or scaling.lacks_capacity or any(worker.leaving for worker in worker_group.members):
            self._pause(state, save=True)
        else:
            scaling.replenish()
            if state.started and scaling.needs_new_members:
                self._pause(state, save=False)
            elif state.started and self._checkpoints.take_due_save(worker_group.now):
                worker_group.send(worker_group.members[0], m.Save())
        return state

    def _launch(self, members: list[Worker], *, only_to_save: bool = False) -> Training:
        if may_catch_up := self._planner.may_catch_up:  # The ranks that train meanwhile must be the first.
            members = sorted(members, key=lambda worker: not worker.holds_state)
        self._worker_group.begin_attempt(members)
        self._checkpoints.forget_unfinished()
        fault_plan = self._request.fault_plan
        makes_copies = self._worker_group.backend.heals and not only_to_save
        order = m.Train(
            owner=self._ownership.number,
            attempt=self._worker_group.attempt,
            rank=0,
            world_size=len(members),
            checkpoint=self._checkpoints.newest,
            frozen=self._checkpoints.frozen_hashes,
            faults=tuple(fault_plan.faults),
            trace_weights=fault_plan.weights is not None,
            only_to_save=only_to_save,
            save_at=self._save_at,
            stop_at=None if only_to_save else self._request.stop_at,
            may_catch_up=may_catch_up,
            copies=self._planner.copies([worker.node for worker in members]) if makes_copies else 0,
        )
        donors = [worker for worker in set(self._worker_group.workers) - set(members) if worker.holds_copies]
        for worker in donors:
            self._worker_group.send(worker, m.Donate(attempt=order.attempt))
        for rank, worker in enumerate(members):
            own = {
                "rank": rank,
                "node": worker.node,
                "plan": None if only_to_save else self._planner.part(rank, len(members)),
                "donors": () if rank else tuple(donor.copies_at for donor in donors),
            }
            self._worker_group.send(worker, order.model_copy(update=own))
        return Training(
            self._worker_group.attempt,
            only_to_save=only_to_save,
            donors=frozenset(donor.number for donor in donors),
            pausing="after a save" if only_to_save else "no",
        )

    def _pause(self, state: Training, *, save: bool) -> None:
        if state.pausing == "no" or (save and state.pausing == "yes"):
            state.pausing = "after a save" if save else "yes"
            self._worker_group.send(self._worker_group.members[0], m.Pause(save=save))

    # Messages from workers.

    def _handle(self, worker: Worker, message: m.Message) -> None:
        match message:
            case m.BuildResult():
                if mismatch := self._planner.find_mismatch(message):
                    self._worker_group.stop_worker(worker)
                    self._ending = Ended("failed", mismatch)
                else:
                    order = self._planner.prepare_order(message, worker.slot)
                    self._worker_group.pin(order.pins)
                    self._worker_group.send(worker, order)
                    for caveat in message.inventory.streams.caveats:
                        self._journal.caveat(caveat)
            case m.StopSignalReceived():
                self._scaling.mark_preempted(worker, f"got {message.signal}")
            case m.Caveat():
                self._journal.caveat(message.reason)
            case m.Warn():
                self._journal.event("warning", message.text, "warning")
            case m.FaultFired():
                self._record_fault(message.fault)
            case m.Failed() | Lost():
                self._handle_failure(worker, message)
            case m.CheckpointUnreadable():
                self._checkpoints.history.mark_damaged(message.checkpoint, message.reason)
                if isinstance(self._state, Training) and message.attempt == self._state.attempt:
                    self._state = Scheduling()
            case m.StepMetrics():
                self._handle_metrics(message)
            case m.PhaseTimings():
                # A profile needs the offset of the rank's clock, even if there is no span.
                profile = self._request.job.profile
                if message.spans or (profile and message.rank in profile.ranks):
                    self._recorder.record_spans(worker, message)
                running = self._running_attempt
                if self._bottlenecks and running and message.attempt == running.attempt:
                    self._bottlenecks.add(message)
            case m.Started() | m.CaughtUp() | m.SaveReport() | m.Paused() | m.GroupFailed():
                if isinstance(self._state, Training) and message.attempt == self._state.attempt:
                    self._handle_attempt_message(self._state, worker, message)

    def _handle_attempt_message(self, state: Training, worker: Worker, message: m.Message) -> None:
        worker_group = self._worker_group
        match message:
            case m.Started():
                self._update_time()
                is_first, state.started, self._running_attempt = not self.has_launched, True, state
                self._bottlenecks = Bottlenecks(self._request.running_job, len(worker_group.members))
                if is_first:
                    self._planner.launch(self._checkpoints.newest, len(worker_group.members))
                    self.has_launched = True
                worker_group.assign_ranks()
                members = worker_group.members
                holders = set(members[: len(members) - message.catching_up])
                for each in worker_group.workers:
                    each.holds_state = each in holders
                self._journal.update(checkpoint=self._checkpoints.step or None)
                if not state.only_to_save:
                    self._recorder.record_layout(
                        describe_layout(self._request.running_job, len(members)), message
                    )
                self._recorder.record_start(
                    message, worker_group, state, is_first=is_first, may_go_back=not self._layout.keeps_model
                )
            case m.CaughtUp():
                for member in worker_group.members:
                    member.holds_state = True
                text = f"The new ranks have caught up, at step {message.step}."
                self._journal.event("caught up", text, "notice", step=message.step)
            case m.SaveReport():
                self._handle_save_report(message)
            case m.GroupFailed():
                state.group_failure = state.group_failure or (worker_group.now, message.error)
            case m.Paused():
                state.paused.add(worker.number)
                if worker is worker_group.members[0]:
                    self._time_tracker.add_training(message.pauses)
                    if message.evaluation:
                        self._journal.update(evaluation=message.evaluation)
                if len(state.paused) == len(worker_group.members):
                    self._publish_rank_health()
                    if message.finished and not self._error:
                        self._ending, self._last_step = Ended("succeeded", message.finished), message.step
                    elif message.is_at_stop and not self._ending:
                        self._ending, self._last_step = AT_STOP, message.step
                    self._state = Scheduling(is_saved=message.step == self._checkpoints.step)

    def _handle_save_report(self, report: m.SaveReport) -> None:
        worker_group = self._worker_group
        try:
            result = self._checkpoints.collect(report, len(worker_group.members), worker_group.now)
        except RunError as failure:
            if not (self._ending and self._ending.state == "failed"):
                raise
            raise RunError(f"{self._ending.reason}\n{failure}") from None  # Report the earlier failure first.
        if result:
            worker_group.broadcast(result)

    def _handle_metrics(self, metrics: m.StepMetrics) -> None:
        state, traced = self._state, self._request.fault_plan.weights
        if traced is not None and metrics.weights and isinstance(metrics.row, StepRow):
            traced[metrics.row.step] = self._planner.of_first_stage(metrics.weights)
        # A row from before the failure may arrive after it, and is no sign of recovery.
        if self._recorder.record_metrics(metrics) and isinstance(state, Training) and state.started:
            self._worker_group.recorded = metrics.row.step
            if metrics.attempt == state.attempt:
                self._restarts.on_progress(self._worker_group.now)
                self._recorder.record_recovery()

    def _handle_failure(self, worker: Worker, report: m.Failed | Lost) -> None:
        remedy = micro_batch_setting(self._request.job.batching)
        failure = describe_failure(worker, report, self._journal.status.step, remedy)
        is_rank = worker in self._worker_group.members
        is_member = worker.holds_state or (is_rank and not self._layout.keeps_model)
        if isinstance(report, m.Failed) and report.has_lost_unsaved_steps:
            self._save_at = report.step
        if isinstance(report, m.Failed) and report.got_wrong:
            self._scaling.avoid_node_of(worker, report.got_wrong)
            # Its own weights may be what is wrong, so it saves only what no other rank has.
            others = (each for each in self._worker_group.workers if each is not worker)
            if self._layout.keeps_model and any(each.holds_state for each in others):
                worker.holds_state = False
        # If a joining worker fails, the ranks that hold state must still save.
        is_newcomer = self.has_launched and not is_member
        if self._error or worker.only_saves:  # This follows from a failure that was already handled.
            self._recorder.record_failure(failure, worker.rank, is_first=False)
        elif isinstance(report, m.Failed) and (report.kind != "exception" or not self.has_launched):
            # Before the first step, an error is a mistake in the recipe, and the user is waiting to see it.
            reason = explain(failure) if report.traceback else report.summary
            error = (
                InputError(reason, setting=report.setting)
                if report.kind == "input"
                else failure.as_error(reason)
            )
            if not self.has_launched:
                raise error
            self._give_up(reason, None if is_newcomer else error)
        # The preempted worker was ended before it had saved. That uses up no restart.
        elif worker.is_preempted:
            self._recorder.record_failure(failure, worker.rank, is_first=True)
        else:
            self._apply_restart_policy(failure, worker.rank, is_newcomer=is_newcomer)
        if isinstance(report, m.Failed) and report.stays_to_save:
            self._keep_to_save(worker, report)
        elif is_rank or (isinstance(state := self._state, Training) and state.waits_for(worker.number)):
            self._end_attempt()

    def _keep_to_save(self, worker: Worker, failed: m.Failed) -> None:
        """Marks a rank that failed with intact state to be replaced, once that state is not the only copy."""
        worker.only_saves, state = True, self._state
        if not isinstance(state, Training) or worker not in self._worker_group.members:
            return
        if state.only_to_save and failed.attempt < state.attempt:
            return  # It failed before it saw the order to save, which it now carries out.
        self._end_attempt()
        self._state = Scheduling(is_saved=failed.step is not None and failed.step <= self._checkpoints.step)

    def _give_up(self, reason: str, error: InputError | RunError | None) -> None:
        """Makes the run fail, once the ranks that hold intact state have saved it.

        `error` is given for an error of one of the attempt's ranks. It is reported even if the run was
        already stopping, but it does not replace an earlier failure.
        """
        if not self._ending or (error and self._ending.state == "stopped"):
            self._ending = Ended("failed", reason, error)

    def _fail_group(self, text: str) -> State:
        """Ends an attempt whose ranks cannot reach each other, when no single rank is to blame."""
        if self._ending:  # The ranks cannot save together either, so one is kept to save alone.
            for worker in sorted(self._worker_group.members, key=lambda worker: not worker.holds_state)[1:]:
                self._worker_group.stop_worker(worker)
        if not self._error:
            self._apply_restart_policy(
                Failure(text, requested_at=self._worker_group.now, step=self._journal.status.step), rank=None
            )
        self._end_attempt()
        return self._state

    def _apply_restart_policy(self, failure: Failure, rank: int | None, *, is_newcomer: bool = False) -> None:
        decision = self._restarts.on_failure(failure, self._worker_group.now)
        match decision:
            case GiveUp() if failure.error and not is_newcomer:
                self._give_up(decision.reason, failure.as_error(decision.reason))
                return  # The error that ends the run reports this failure, so it needs no event.
            case GiveUp():
                self._give_up(decision.reason, None)
            case Restart():
                self._scaling.back_off(decision.delay_s)
                self._journal.update(restarts=self._journal.status.restarts + 1)
        self._recorder.record_failure(
            failure, rank, is_first=not (isinstance(decision, AlreadyHandled) and failure.error)
        )

    def _end_attempt(self) -> None:
        worker_group = self._worker_group
        if isinstance(self._state, Training):
            self._state = Scheduling()
            if not worker_group.backend.heals:  # All ranks are replaced together.
                saves_first = self._ending or any(worker.only_saves for worker in worker_group.members)
                for worker in worker_group.members:
                    if saves_first:
                        worker.only_saves = True
                    else:
                        worker_group.stop_worker(worker)
            if self.has_launched and not self._error:
                self._journal.update(state="recovering", ranks=())
            worker_group.members = ()

    # Injected faults.

    def _record_fault(self, fault: Fault) -> None:
        if fault not in self._request.fault_plan.faults:  # Another rank that it hit has already reported it.
            return
        self._request.fault_plan.record(fault)
        self._journal.event("fault", f"Injected: {fault}.", action=fault.action, step=fault.step)
        if fault.action in ("stop", "resize"):
            self._apply_request(
                Request(action="resize", ranks=fault.resize_to) if fault.resize_to else Request(action="stop")
            )
        self._scaling.waits_for_all_workers |= fault.action in ("resize", "wait_for_all_workers")

    def _inject_faults(self, phase: ControllerPhase, step: int) -> None:
        """Fires the planned faults that are due in this phase of the controller's work."""
        for fault in [fault for fault in self._request.fault_plan.faults if fault.is_due(phase, step)]:
            self._record_fault(fault)
            self._journal.flush(durable=self._ownership.run.store.is_remote)
            fault.fire()
