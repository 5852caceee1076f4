"""A worker's connection to its controller.

Background threads keep the connection alive while the main thread is inside the user's code.
"""

import contextlib
import faulthandler
import math
import os
import select
import socket
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Literal, NamedTuple

import psutil

from orchestrator.protocol.messages import (
    GREETING_BYTES,
    Message,
    Pause,
    Ping,
    Rendezvous,
    Save,
    SaveResult,
    ShowStack,
    WorkerConfig,
    WorkerHeartbeat,
)

BATCHING_WINDOW_S = 0.05
_EXIT_GRACE_S = 5.0
_KEEPALIVE_PROBES = 4

Activity = Literal["working", "waiting for peers", "waiting for data", "idle"]


class Superseded(BaseException):
    """Ends the current order, because a newer order has arrived or the controller is gone.

    It is a `BaseException`, so that no `except Exception` in a recipe can swallow it.
    """


class ControlFlags(NamedTuple):
    """What the controller wants all ranks to do at the next step boundary."""

    save: bool
    pause: bool


@dataclass
class OrderSignals:
    """The signals that the controller has sent since it gave one order.

    Each order gets its own instance, so a signal that was meant for one order never acts on another.
    """

    save: bool = False
    pause: bool = False
    save_result: SaveResult | None = None
    rendezvous: dict[tuple[int, str], bytes] = field(default_factory=dict)

    def take_flags(self) -> ControlFlags:
        """Returns whether to save and whether to pause. Each request to save is returned only once."""
        pause = self.pause  # This is read first, because the receiving thread sets it after `save`.
        if save := self.save:
            self.save = False
        return ControlFlags(save, pause)


class ControlClient:
    """Sends messages and heartbeats to the controller, and receives its orders and signals."""

    def __init__(self, config: WorkerConfig) -> None:
        self.config = config
        self._socket = self._connect("messages")
        self.address: str = self._socket.getsockname()[0]  # Peers can reach this worker at it too.
        self.recorded = 0  # The value of `recorded` in the controller's last `Ping`.
        self._send_lock = threading.Lock()
        self._unsent: list[Message] = []
        self._sent_at = 0.0
        self._changed = threading.Condition()
        self._orders: deque[tuple[Message, OrderSignals]] = deque()
        self._signals = OrderSignals()
        self._ended = False
        self.is_abandoned = False  # Whether the worker has left a silent controller that was replaced.
        self._closed = threading.Event()
        self._activity: tuple[Activity, float, bool] = ("idle", time.monotonic(), False)
        self._main_thread_id = threading.get_ident()
        self._signs_of_waiting: list[Callable[[FrameType | None], bool]] = []
        self._waiting_since: float | None = None  # Every heartbeat since then has found such a sign.
        self._heard_at = time.monotonic()
        # Tells whether another controller has taken the run over. It is called only while this worker's own
        # controller is silent.
        self.is_taken_over: Callable[[], bool] = lambda: False
        self._keepalive = self._connect_keepalive() if config.own_process else None
        if self._keepalive:
            threading.Thread(
                target=self._watch_controller, args=(self._keepalive,), name="keepalive", daemon=True
            ).start()
        self._heartbeat_thread = threading.Thread(target=self._send_heartbeats, name="heartbeat", daemon=True)
        self._heartbeat_thread.start()
        threading.Thread(target=self._receive, name="control client", daemon=True).start()

    @property
    def interface(self) -> str:
        """The network interface that has `address`."""
        interfaces = psutil.net_if_addrs().items()
        return next(
            (name for name, own in interfaces if self.address in (each.address for each in own)), "lo"
        )

    def close(self) -> None:
        self._closed.set()
        self._heartbeat_thread.join()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)  # Closing outright could discard our last message.

    def send(self, message: Message, *, may_wait: bool = False) -> None:
        """Sends a message to the controller.

        With `may_wait`, the message may be held back and sent together with a later one, at worst with the
        next heartbeat.
        """
        with self._stall_clock_stopped(), self._send_lock:
            self._unsent.append(message)
            if not may_wait or time.monotonic() > self._sent_at + BATCHING_WINDOW_S:
                messages, self._unsent, self._sent_at = self._unsent, [], time.monotonic()
                with contextlib.suppress(OSError):  # The receiving thread sees this too, and ends the worker.
                    self._socket.sendall(b"".join(each.encode() for each in messages))

    def next_order(self) -> tuple[Message, OrderSignals] | None:
        """Waits for the next order. Returns None once the controller has released this worker, or is gone."""
        with self.doing("idle"), self._changed:
            self._changed.wait_for(lambda: self._orders or self._ended)
            return None if self._ended else self._orders.popleft()

    def put_back(self, order: Message, signals: OrderSignals) -> None:
        """Undoes `next_order`."""
        with self._changed:
            self._orders.appendleft((order, signals))

    def check(self, signals: OrderSignals | None = None) -> None:
        """Raises `Superseded` if a newer order has arrived or the connection has ended.

        Another thread must give its order's `signals`, since the main thread may have taken the newer order.
        """
        if self._orders or self._ended or (signals and signals is not self._signals):
            raise Superseded

    def wait(self, condition: Callable[[], object], doing: Activity = "idle") -> None:
        """Blocks until `condition` holds, or raises `Superseded` if the current order ends.

        The condition is tested after each message from the controller and at each `wake`.
        """
        with self.doing(doing), self._changed:
            self._changed.wait_for(lambda: condition() or self._orders or self._ended)
        self.check()

    def wait_in_any_thread(
        self, condition: Callable[[], bool], timeout_s: float, signals: OrderSignals | None = None
    ) -> bool:
        """Waits until `condition` holds, and returns whether it does. Any thread may call this.

        The wait also ends after `timeout_s`, or when the order that `signals` belongs to ends. By default,
        that is the current order.
        """
        signals = signals or self._signals
        with self._changed:
            self._changed.wait_for(
                lambda: condition() or self._signals is not signals or self._ended, timeout_s
            )
        return condition()

    def wait_for_order_to_end(self, signals: OrderSignals) -> None:
        """Blocks until the order that `signals` belongs to has ended. The main thread must not call this."""
        with self._changed:
            self._changed.wait_for(lambda: self._signals is not signals or self._ended)

    def wake(self) -> None:
        """Makes every waiting thread test its condition again."""
        with self._changed:
            self._changed.notify_all()

    def progress(self, *, warm: bool = True) -> None:
        """Restarts the stall clock. `warm` is False until the worker has done this kind of work once."""
        self._activity = ("working", time.monotonic(), warm)

    @contextlib.contextmanager
    def doing(self, doing: Activity) -> Iterator[None]:
        """Sets the activity that heartbeats report during the block, and restarts the stall clock.

        Heartbeats describe the main thread, so in any other thread this does nothing.
        """
        if threading.get_ident() != self._main_thread_id:
            yield
            return
        warm = self._activity[2]
        self._activity = (doing, time.monotonic(), warm)
        try:
            yield
        finally:
            self.progress(warm=warm)

    @contextlib.contextmanager
    def waiting_when(self, is_waiting: Callable[[FrameType | None], bool]) -> Iterator[None]:
        """Makes heartbeats report "waiting for peers" whenever `is_waiting` accepts the main thread's stack.

        This is for code, such as torch's, that waits for peers without calling `doing`.
        """
        self._signs_of_waiting.append(is_waiting)
        try:
            yield
        finally:
            self._signs_of_waiting.remove(is_waiting)

    @contextlib.contextmanager
    def _stall_clock_stopped(self) -> Iterator[None]:
        """Stops the stall clock during a send from the main thread.

        A send blocks once the socket of a paused controller is full, and that wait is not a stall.
        """
        if threading.get_ident() != self._main_thread_id:
            yield
            return
        (doing, since, warm), stopped_at = self._activity, time.monotonic()
        self._activity = ("idle", stopped_at, warm)
        try:
            yield
        finally:
            self._activity = (doing, since + time.monotonic() - stopped_at, warm)

    def _connect(self, purpose: str) -> socket.socket:
        config = self.config
        connection = socket.create_connection((config.host, config.port), timeout=30)
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(f"{config.token} {config.worker} {purpose}".encode().ljust(GREETING_BYTES))
        return connection

    def _connect_keepalive(self) -> socket.socket:
        """Opens a second socket, which is nearly always idle so that TCP's keepalive probes can run on it.

        The controller's kernel answers the probes even while the controller is paused, as by Ctrl-Z. They
        fail only if the controller's machine is down or cut off.
        """
        keepalive = self._connect("pulse")
        keepalive.setblocking(False)  # faulthandler's watchdog writes to it, and must never block.
        every_s = min(math.ceil(self.config.controller_timeout_s / (_KEEPALIVE_PROBES + 1)), 3600)
        keepalive.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        idle = "TCP_KEEPIDLE" if hasattr(socket, "TCP_KEEPIDLE") else "TCP_KEEPALIVE"  # The name on macOS.
        options = {idle: every_s, "TCP_KEEPINTVL": every_s, "TCP_KEEPCNT": _KEEPALIVE_PROBES}
        for name, value in options.items():
            keepalive.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        return keepalive

    def _watch_controller(self, keepalive: socket.socket) -> None:
        """Ends the connection if the controller is dead or cut off, or was replaced while it was paused."""
        errors = select.poll()
        # The controller never writes to this socket, so any event means that the connection has ended.
        errors.register(keepalive, select.POLLIN)
        with keepalive:
            while not self._closed.wait(self.config.heartbeat_every_s):
                is_silent = time.monotonic() > self._heard_at + self.config.controller_timeout_s
                self.is_abandoned = is_silent and self.is_taken_over()
                if errors.poll(0) or self.is_abandoned:
                    with contextlib.suppress(OSError):
                        # This wakes the receiving thread and any thread that is sending.
                        self._socket.shutdown(socket.SHUT_RDWR)
                    self._closed.wait()
            self._heartbeat_thread.join()  # Until that thread ends, faulthandler may write to the socket.

    def _receive(self) -> None:
        with contextlib.suppress(OSError), self._socket.makefile("rb") as lines:
            for line in lines:
                self._heard_at = time.monotonic()
                if line.endswith(b"\n"):
                    self._handle_message(Message.decode(line))
                    self.wake()
        self._ended = True
        self.wake()
        if self.config.own_process and not self._closed.wait(_EXIT_GRACE_S):
            os._exit(1)  # The main thread is stuck, and no controller is left to kill the process.
        self._closed.wait()
        self._socket.close()

    def _handle_message(self, message: Message) -> None:
        signals = self._signals
        match message:
            case Ping():
                self.recorded = message.recorded
            case Save():
                signals.save = True
            case Pause():
                signals.save |= message.save
                signals.pause = True
            case SaveResult():
                signals.save_result = message
            case Rendezvous():
                signals.rendezvous.update(
                    {(message.attempt, key): value for key, value in message.values.items()}
                )
            case ShowStack():
                stack = traceback.format_stack(sys._current_frames()[self._main_thread_id])
                print(
                    "Stuck at (most recent call last):\n", *stack, sep="", end="", file=sys.stderr, flush=True
                )
            case _:
                self.recorded = 0  # The run may go back to a checkpoint.
                with self._changed:
                    self._signals = OrderSignals()
                    self._orders.append((message, self._signals))

    def _send_heartbeats(self) -> None:
        """Sends heartbeats until the client is closed.

        Native code that holds the GIL silences this thread, although the process is alive. So each heartbeat
        also postpones faulthandler's watchdog, which needs no GIL. If the watchdog fires, it writes the
        stacks to the keepalive socket, and the controller takes them as a sign of life.
        """
        every_s = self.config.heartbeat_every_s
        with contextlib.ExitStack() as stack:
            if self._keepalive:
                stack.callback(faulthandler.cancel_dump_traceback_later)
            while True:
                if self._keepalive:
                    faulthandler.dump_traceback_later(3 * every_s, repeat=True, file=self._keepalive.fileno())
                self.send(self._heartbeat())
                if self._closed.wait(every_s):
                    return

    def _heartbeat(self) -> WorkerHeartbeat:
        (doing, since, warm), now = self._activity, time.monotonic()
        signs = list(self._signs_of_waiting) if doing == "working" else []
        if any(is_waiting(sys._current_frames().get(self._main_thread_id)) for is_waiting in signs):
            # The work before the wait, such as a long compilation, must not look like a deadlock.
            self._waiting_since = self._waiting_since or now
            doing, since = "waiting for peers", max(since, self._waiting_since)
        else:
            self._waiting_since = None
        return WorkerHeartbeat(doing=doing, for_s=now - since, warm=warm)
