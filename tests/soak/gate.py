"""Holds the ranks at a step until the soak has made a fault ready, and paces them while it is in force."""

import contextlib
import json
import os
import time
import traceback
from dataclasses import asdict, dataclass

from orchestrator.protocol.client import Superseded
from orchestrator.worker.main import serve

_POLL_EVERY_S = 0.03
_SHORT_OF_RANKS_STEP_S = 1.0


@dataclass(frozen=True)
class HeldRank:
    rank: int
    pid: int
    node: str
    controller_port: int
    step: int
    hold_at: int


def write_atomically(path, value):
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(value))
    draft.replace(path)


class Gate:
    """The soak and the ranks each make one on the same folder."""

    def __init__(self, folder):
        self._file, self._held = folder / "gate.json", folder / "held"
        self._held.mkdir(exist_ok=True)

    def set(self, hold_at, ranks, step_s=0.0):
        """Until step `hold_at`, each step takes `step_s` longer. Then the ranks wait, if all are there."""
        write_atomically(self._file, [hold_at, ranks, step_s])

    def held_ranks(self):
        """Returns the ranks in order, or nothing unless all of them wait here."""
        (hold_at, ranks, _), held = self._read(), []
        for file in self._held.glob("*.json"):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                rank = HeldRank(**json.loads(file.read_text()))
                os.kill(rank.pid, 0)
                held += [rank] * (rank.hold_at == hold_at)
        held.sort(key=lambda each: each.rank)
        return held if [each.rank for each in held] == list(range(ranks)) else []

    def pass_through(self, context):
        """A rank calls this after each step."""
        while True:
            hold_at, ranks, step_s = setting = self._read()
            if context.step < hold_at:
                time.sleep(step_s)
                return
            if context.world_size != ranks:  # A replacement can join only if the steps go on.
                time.sleep(_SHORT_OF_RANKS_STEP_S)
                return
            try:
                self._hold(context, setting)
            except Superseded:
                return

    def _hold(self, context, setting):
        worker = next(f.f_locals for f, _ in traceback.walk_stack(None) if f.f_code is serve.__code__)
        client, file = worker["client"], self._held / f"{os.getpid()}.json"
        held = HeldRank(
            context.rank, os.getpid(), worker["node"], client.config.port, context.step, setting[0]
        )
        write_atomically(file, asdict(held))
        try:
            with client.doing("idle"):  # This wait is the soak's, and must not count as a stall.
                while self._read() == setting:
                    client.check()
                    time.sleep(_POLL_EVERY_S)
        finally:
            file.unlink()

    def _read(self):
        return json.loads(self._file.read_text())
