"""The run of one part, as the soak launches it again and again, and waits for it."""

import contextlib
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import psutil

from orchestrator.runs.records import Event
from tests.forked_process import ForkedProcess
from tests.soak.gate import Gate, write_atomically
from tests.soak.leaks import living_ranks

_HANG_AFTER_S = 120  # A run that has had no event for this long has hung.


class LiveRun:
    def __init__(self, run, folder, ranks, injected):
        self.run, self.ranks = run, ranks
        self.gate = Gate(folder)
        self.controller = None
        self.launches = 0
        self._folder, self._injected = folder, injected
        self._events, self._bytes_read = [], 0
        (folder / "events.jsonl").touch()

    @property
    def events(self):
        """The events of all launches so far."""
        with (self._folder / "events.jsonl").open("rb") as file:
            file.seek(self._bytes_read)
            for line in (line for line in file if line.endswith(b"\n")):
                self._events.append(Event.model_validate_json(line))
                self._bytes_read += len(line)
        return self._events

    @property
    def unfired(self):
        fired = {event.text for event in self.events if event.kind == "fault"}
        return [fault for fault in self._injected if f"Injected: {fault}." not in fired]

    def launch(self):
        """Runs the same command as the first time, which continues the run."""
        self.launches += 1
        faults = json.dumps([fault.model_dump() for fault in self.unfired])
        words = [Path(__file__).with_name("controller.py"), faults, "run", self.run.job]
        output = self._folder / f"launch-{self.launches}.log"
        with output.open("w") as file:
            self.controller = ForkedProcess(
                [*words, "--address", os.environ["SHARED_RAY"]],
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )
        self.controller.output = output
        write_atomically(self._folder / "controller.json", self.controller.pid)

    def wait_for(self, what, condition, *, may_exit=False):
        """Returns the condition's value. It fails if the run hangs, or if it ends without `may_exit`."""
        seen, deadline = -1, 0.0
        while True:
            has_exited = self.controller.poll() is not None
            if result := condition():
                return result
            assert may_exit or not has_exited, (
                f"The run ended with status {self.controller.returncode} before {what}:\n"
                f"{self.controller.output.read_text()[-3000:]}"
            )
            if len(self.events) > seen:
                seen, deadline = len(self.events), time.monotonic() + _HANG_AFTER_S
            if time.monotonic() > deadline:
                self._dump_stacks()
                raise AssertionError(f"The run hung before {what}. The file `stacks` shows where.")
            time.sleep(0.05)

    def wait_for_exit(self, status, saying="", controller=None):
        controller = controller or self.controller
        self.wait_for("the controller's exit", lambda: controller.poll() is not None, may_exit=True)
        said = controller.output.read_text()
        assert controller.returncode == status, f"The status is {controller.returncode}:\n{said[-3000:]}"
        assert saying in " ".join(said.split()), f"The controller did not say {saying!r}:\n{said[-3000:]}"

    def hold_at(self, step):
        """Lets the run go at full speed up to the step, and returns its ranks once they all wait there."""
        self.gate.set(step, self.ranks)
        return self.wait_for(f"step {step}", self.gate.held_ranks)

    def _dump_stacks(self):
        for pid in (self.controller.pid, *(rank.pid for rank in living_ranks())):
            with (self._folder / "stacks").open("a") as file:
                print(f"\nProcess {pid}:", file=file)
            with contextlib.suppress(psutil.NoSuchProcess):
                psutil.Process(pid).send_signal(signal.SIGRTMIN)
            time.sleep(0.5)
