"""The embedded Ray's keeper: `python -m orchestrator.cluster.head FOLDER SETTINGS`.

It reads a `Preload`, starts one node, prints the address, and ends the node when its standard input closes.
That happens however the controller ends, SIGKILL included.
"""

import contextlib
import json
import os
import select
import shutil
import sys
import traceback
from pathlib import Path

import psutil

from orchestrator.tuning import importing

_SETTINGS = {
    "node_ip_address": "127.0.0.1",
    "object_store_memory": 80 * 2**20,  # The least allowed. No tensor goes through it.
    "no_monitor": True,
    "include_log_monitor": False,
    "include_dashboard": False,
    # Free ports, so that two runs can go at once.
    "min_worker_port": 0,
    "max_worker_port": 0,
}


def main(folder: str, own_settings: str) -> None:
    settings, reply = _SETTINGS | json.loads(own_settings), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # No other process may inherit the pipe, or a failure would leave it open.
    os.register_at_fork(after_in_child=reply.close)
    preload = json.loads(sys.stdin.readline() or "{}")
    with importing(for_good=True):
        from orchestrator.backends.ray_private import start_node
        from orchestrator.cluster.nursery import open_nursery
    if preload.get("modules"):
        settings |= open_nursery(Path(folder), **preload)
    try:
        if not select.select([0], [], [], 0)[0]:  # Or else the controller has gone already.
            print(start_node(temp_dir=folder, **settings), file=reply, flush=True)
        while os.read(0, 1024):
            pass
    except Exception:
        traceback.print_exc()
    finally:
        _end(folder)


def _end(folder: str) -> None:
    # Workers have process groups of their own, and one may be starting as we look.
    while alive := [child for child in psutil.Process().children(recursive=True) if _is_alive(child)]:
        for child in reversed(alive):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


if __name__ == "__main__":
    main(*sys.argv[1:])
