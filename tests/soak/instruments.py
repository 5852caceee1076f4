"""Importing this prepares a controller or a worker for the soak. SOAK_FOLDER names the part's folder.

The process's file operations on the run's disk then fail or wait whenever the file `disk-rule.json` says so.
"""

import errno
import faulthandler
import json
import os
import random
import signal
import sys
import time
from pathlib import Path

from tests.soak.gate import Gate
from tests.soak.leaks import record_usage

FOLDER = Path(os.environ["SOAK_FOLDER"])

_DISK, _RULE = f"{FOLDER}/disk/", FOLDER / "disk-rule.json"
_OPERATIONS = {"open", "os.rename", "os.link", "os.remove", "os.mkdir", "os.rmdir", "os.scandir"}
_random = random.SystemRandom()  # The recipe's generators must not be touched.


class Instrumented:
    """A base class for the recipe."""

    def after_step(self, model):
        record_usage(FOLDER, self.context.step)
        Gate(FOLDER).pass_through(self.context)


def _disturb(operation, arguments):
    if operation not in _OPERATIONS or not str(path := arguments[0]).startswith(_DISK):
        return
    try:
        rule = json.loads(_RULE.read_text())
    except FileNotFoundError:
        return
    if _random.random() >= rule["share"]:
        return
    with (FOLDER / "disk-met").open("a") as file:
        print(os.getpid(), operation, path, file=file)
    if rule["effect"] == "error":
        raise OSError(errno.EIO, os.strerror(errno.EIO), str(path))
    time.sleep(0.1)
    while rule["effect"] == "silent" and _RULE.exists():
        time.sleep(0.05)


sys.addaudithook(_disturb)
faulthandler.register(signal.SIGRTMIN, (FOLDER / "stacks").open("a"))  # The soak sends it if the run hangs.
