"""Runs a script and leaves none of its processes behind: `python keeper.py GRACE_S WORD...`.

A line on standard input asks the script to end, with SIGTERM and then a grace period. The end of that input,
which comes however the worker dies, kills it at once. The exit status is the script's, as a shell gives it.
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path

import psutil

_SET_CHILD_SUBREAPER = 36
_SHELLS = ("sh", "bash", "dash", "zsh", "busybox")


def main(grace_s: float, words: list[str]) -> int:
    signal.signal(signal.SIGTERM, lambda *_: None)  # As at a shutdown. The worker gets it too, and tells us.
    if keeper := os.fork():  # Ray kills a worker's own children outright, so the keeper is a grandchild.
        return os.waitstatus_to_exitcode(os.waitpid(keeper, 0)[1])
    if psutil.LINUX:
        ctypes.CDLL(None).prctl(
            _SET_CHILD_SUBREAPER, 1, 0, 0, 0
        )  # So that even a daemon stays our descendant.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # Ray blocks SIGINT, and children inherit that.
    try:
        script = subprocess.Popen(words, stdin=subprocess.DEVNULL, process_group=0)
    except OSError as error:
        print(f"{words[0]}: {error.strerror}", file=sys.stderr)
        return 127
    while script.poll() is None and (news := _listen()) is None:
        pass
    if script.returncode is not None or news:
        _terminate(psutil.Process().children())
        deadline = time.monotonic() + grace_s
        while _living() and time.monotonic() < deadline and _listen() != b"":
            pass
    while living := _living():
        for process in living:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    status = script.wait()
    return 128 - status if status < 0 else status


def _listen() -> bytes | None:
    return os.read(0, 1) if select.select([0], [], [], 0.02)[0] else None


def _terminate(processes: Iterable[psutil.Process]) -> None:
    """A shell passes no signal on. A script's own children, such as data loaders, are left to it."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            children = process.children() if Path(process.exe()).name in _SHELLS else []
            process.terminate()
            _terminate(children)


def _living() -> list[psutil.Process]:
    living = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            living += [process] if process.status() != psutil.STATUS_ZOMBIE else []
    return living


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1]), sys.argv[2:]))
