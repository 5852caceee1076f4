"""The command line as the soak starts it: `controller.py FAULTS WORD...`.

It copies each event to a file outside the run's storage, where neither a kill nor an outage can lose it.
"""

import dataclasses
import json
import os
import sys
from unittest import mock

from orchestrator.api import training
from orchestrator.backends import ray_private
from orchestrator.cli import main
from orchestrator.cluster import connection
from orchestrator.control.launch_request import FaultPlan
from orchestrator.control.session import run_controller
from orchestrator.protocol.faults import Fault
from tests.soak.instruments import FOLDER


class EventCopier:
    def __init__(self, watcher):
        self._watcher = watcher
        self.on_status, self.on_output = watcher.on_status, watcher.on_output

    def on_event(self, event):
        with (FOLDER / "events.jsonl").open("a") as file:
            file.write(f"{event.model_dump_json()}\n")
        self._watcher.on_event(event)


def run_with_faults(run, request, open_backend, watcher):
    fault_plan = FaultPlan(list(map(Fault.model_validate, json.loads(sys.argv[1]))))
    request = dataclasses.replace(request, fault_plan=fault_plan)
    return run_controller(run, request, open_backend, EventCopier(watcher))


# A driver that has joined already sets no runtime environment, so the fork server makes its workers.
ray_private.reload_settings()
with (
    ray_private.loopback_only(),
    connection._driver(os.environ["SHARED_RAY"]),
    mock.patch.object(training, "run_controller", run_with_faults),
):
    main(sys.argv[2:])
