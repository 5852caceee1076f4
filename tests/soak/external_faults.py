"""Carries out the faults that come from outside the product, and checks that each one took effect."""

import contextlib
import os
import signal
import time

import psutil

import orchestrator
from tests.soak import network
from tests.soak.workloads import HEARTBEAT_TIMEOUT_S
from tests.workspace import is_alive

SLOTS_PER_NODE = 2

_STEP_S, _LASTING_STEP_S = 0.2, 0.75  # How much longer a step takes while a fault is in force.
_BRIEF_S = 1.0
_PAST_HEARTBEAT_S = HEARTBEAT_TIMEOUT_S + 1


class ExternalFault:
    """One fault, from the step at which the ranks wait for it until they all train again."""

    def __init__(self, fault, live, nodes, storage):
        self._fault, self._variant = fault, fault.variant
        self._live, self._nodes, self._storage = live, nodes, storage
        self._ranks = live.hold_at(fault.step)
        self._victim = self._ranks[fault.rank]
        self._last_step = self._victim.step + fault.steps
        self._first_event = len(live.events)
        self._may_cost_a_rank = False

    def carry_out(self):
        """It returns only if the fault has fired, and the run has got over it as documented."""
        getattr(self, "_" + self._fault.kind.replace(" ", "_"))()
        self._live.hold_at(self._last_step)
        failures = [event.text for event in self._events("failure")]
        assert self._may_cost_a_rank or not failures, f"This fault must cost no rank: {failures}"

    # The controller.

    def _controller_killed(self):
        self._release_ranks()
        if self._variant == "at any time":
            self._live.controller.kill()
        self._live.wait_for_exit(-signal.SIGKILL)
        assert self._live.run.status.state == "lost"
        self._live.launch()

    def _controller_frozen(self):
        live, frozen = self._live, self._live.controller
        self._release_ranks()
        frozen.send_signal(signal.SIGSTOP)
        live.wait_for("the freeze", lambda: psutil.Process(frozen.pid).status() == psutil.STATUS_STOPPED)
        if self._variant == "woken":
            time.sleep(_PAST_HEARTBEAT_S)
            frozen.send_signal(signal.SIGCONT)
            return
        live.wait_for("the lease's end", lambda: time.sleep(0.5) or live.run.status.state == "lost")
        live.launch()
        self._wait_for_event("takeover")
        self._first_event = len(live.events)
        self._wait_for_event("attempt")
        frozen.send_signal(signal.SIGCONT)
        live.wait_for_exit(1, "was taken over", frozen)
        self._may_cost_a_rank = True  # The old controller may report that its own ranks have gone.

    def _controller_stopped(self):
        live = self._live
        if self._variant == "request":
            orchestrator.stop(live.run.path, wait=False)
        else:
            live.controller.send_signal(signal.Signals[self._variant])
        self._wait_for_event("stop")
        self._release_ranks()
        live.wait_for_exit(0 if self._variant == "request" else 128 + signal.Signals[self._variant])
        status = live.run.status
        assert (status.state, status.checkpoint) == ("stopped", status.step), status
        assert status.step >= self._victim.step, status
        live.launch()

    # Nodes.

    def _node_killed(self):
        with self._node_replaced():
            self._release_ranks()
            self._nodes.kill(self._victim.node)
            assert not is_alive(self._victim.pid)
            self._wait_for_failure()

    def _node_drained(self):
        with self._node_replaced():
            self._nodes.drain(self._victim.node)
            self._wait_for_event("preemption", "draining")
            self._release_ranks()
            leaving = [rank.pid for rank in self._ranks if rank.node == self._victim.node]
            self._live.wait_for("the ranks' leaving", lambda: not any(map(is_alive, leaving)))
            self._nodes.kill(self._victim.node)

    @contextlib.contextmanager
    def _node_replaced(self):
        if has_spare := self._variant == "with a spare":
            self._nodes.add(SLOTS_PER_NODE)
        yield
        if not has_spare:
            if len(self._ranks) > SLOTS_PER_NODE:
                self._wait_for_event("waiting")
            self._nodes.add(SLOTS_PER_NODE)

    # The network.

    def _network_between_ranks_cut(self):
        self._cut(network.to_peers(self._victim, self._ranks))

    def _network_between_ranks_reset(self):
        self._reset(network.to_peers(self._victim, self._ranks))

    def _network_between_ranks_slowed(self):
        self._slow(network.to_peers(self._victim, self._ranks), kbit_per_s=200)

    def _network_to_the_controller_cut(self):
        self._may_cost_a_rank = True  # TCP's back-off can stretch a brief cut to the heartbeat's timeout.
        self._cut(network.to_controller(self._victim))

    def _network_to_the_controller_reset(self):
        victims = self._ranks if self._variant == "all ranks" else [self._victim]
        self._reset({ports for rank in victims for ports in network.to_controller(rank)})

    def _network_to_the_controller_slowed(self):
        self._slow(network.to_controller(self._victim), kbit_per_s=64)

    def _cut(self, connections):
        self._release_ranks()
        with network.cut(connections) as dropped:
            self._keep_up(dropped, _BRIEF_S)
            if self._variant == "lasting":
                self._wait_for_failure()

    def _reset(self, connections):
        self._release_ranks()
        assert network.reset(connections), "no connection was reset"
        self._wait_for_failure()

    def _slow(self, connections, kbit_per_s):
        with network.slowed(connections, kbit_per_s) as delayed:
            self._release_ranks()
            self._keep_up(delayed, _BRIEF_S)

    # Storage.

    def _storage_fails(self):
        with self._storage.failing(self._fault.chance, is_total=self._variant == "lasting") as is_met:
            self._outage(is_met)
        self._resume_after_outage()

    def _disk_full(self):
        with self._storage.full() as fill:
            self._outage(lambda: fill() or self._events("save failed", "No space left on device"))
        self._resume_after_outage()

    def _storage_delayed(self):
        with self._storage.delayed(self._variant) as is_met:
            self._release_ranks()
            self._keep_up(is_met, _PAST_HEARTBEAT_S if self._variant == "silent" else _BRIEF_S)

    def _outage(self, is_met):
        self._release_ranks(_LASTING_STEP_S if self._variant == "lasting" else _STEP_S)
        self._keep_up(is_met, 0.5 if "killed" in self._variant else _BRIEF_S)
        if self._variant == "lasting":
            self._live.wait_for("the run's failure", lambda: is_met() and self._events("failed"))
        elif "killed" in self._variant:
            for rank in self._ranks if "all" in self._variant else [self._victim]:
                os.kill(rank.pid, signal.SIGKILL)
            self._wait_for_failure()
            self._keep_up(is_met, _PAST_HEARTBEAT_S)  # The replacements start while the outage goes on.

    def _resume_after_outage(self):
        if self._variant == "lasting":
            self._live.wait_for_exit(1, "No save has worked for recovery.stall_timeout")
            self._live.launch()

    # Pacing and evidence.

    def _release_ranks(self, step_s=_STEP_S):
        """Lets the ranks go on slowly. It returns at a moment of their next steps that the seed decides."""
        self._live.gate.set(self._last_step, self._live.ranks, step_s)
        time.sleep(2 * _STEP_S * self._fault.chance)

    def _keep_up(self, is_met, seconds):
        """Waits until something has met the fault, and then so many seconds more."""
        self._live.wait_for("anything met the fault", is_met)
        until = time.monotonic() + seconds
        self._live.wait_for(
            "the fault's end", lambda: time.sleep(0.1) or (is_met() and time.monotonic() > until)
        )

    def _events(self, kind, saying=""):
        events = self._live.events[self._first_event :]
        return [event for event in events if event.kind == kind and saying in event.text]

    def _wait_for_event(self, kind, saying=""):
        self._live.wait_for(f"the event {kind!r}", lambda: self._events(kind, saying))

    def _wait_for_failure(self):
        self._may_cost_a_rank = True
        self._wait_for_event("failure")
