"""A process's identity, which a later one with the same pid does not share, and its global settings."""

import contextlib
import ctypes
import gc
import os
import platform
import socket
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Self

import psutil

from orchestrator.value import Value

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class ProcessId(Value):
    host: str
    pid_space: str
    pid: int
    started_s: float  # Since boot: the wall clock can be set.

    @classmethod
    def current(cls) -> Self:
        return cls(
            host=socket.gethostname(),
            pid_space=_pid_space(),
            pid=os.getpid(),
            started_s=_started_s(psutil.Process()),
        )

    @property
    def is_local(self) -> bool:
        """Whether the pid means here what it meant there. Containers may share a host name."""
        return self.pid_space == _pid_space()

    @property
    def is_known_dead(self) -> bool:
        return self.is_local and self._find() is None

    def kill(self) -> None:
        """Ends the process even if it is frozen. Does nothing from another machine."""
        if self.is_local and (process := self._find()):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def _find(self) -> psutil.Process | None:
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(self.pid)
            if abs(_started_s(process) - self.started_s) < 2 and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None


@contextlib.contextmanager
def variables_set(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextlib.contextmanager
def importing(*, for_good: bool = False) -> Iterator[None]:
    """Importing torch takes almost twice as long while Python searches its objects for cycles.

    With `for_good`, which is for a process of our own, no later search visits them either.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if for_good:
            gc.freeze()
        if was_enabled:
            gc.enable()


def keep_freed_memory() -> None:
    """glibc would hand a step's tensors back to the kernel, and the next step would fault them in again.

    Tensors above 32 MiB are still mapped one by one.
    """
    if platform.libc_ver()[0] == "glibc":
        for setting, value in ((_M_MMAP_THRESHOLD, 2**25), (_M_TRIM_THRESHOLD, 2**30)):
            ctypes.CDLL(None).mallopt(setting, value)


@contextlib.contextmanager
def starting_patient_threads() -> Iterator[None]:
    """Threads that start in here wait their turn when they wake, and do not interrupt one that is running.

    Gloo's would interrupt the very thread whose lock they need, and then spin until their time is up.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(AttributeError, OSError):  # Only Linux has it, and a sandbox may not.
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _started_s(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()


@cache
def _pid_space() -> str:
    if not psutil.LINUX:
        return socket.gethostname()
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {Path('/proc/self/ns/pid').readlink()}"
