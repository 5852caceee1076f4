"""Runs one part in namespaces of its own: `enclose python -m tests.soak.part WORKLOAD SEED FOLDER`.

It writes the faults that fired, by kind, to the file `fired.json`.
"""

import contextlib
import os
import socket
import sys
import time
from collections import Counter
from pathlib import Path

import ray

import orchestrator
from orchestrator.cluster import connection
from orchestrator.cluster.embedded import Preload
from orchestrator.planning import layout_of
from tests.nodes import Nodes
from tests.s3 import S3, moto_server, open_proxy
from tests.soak.external_faults import SLOTS_PER_NODE, ExternalFault
from tests.soak.gate import write_atomically
from tests.soak.leaks import assert_no_growth, living_ranks
from tests.soak.live_run import LiveRun
from tests.soak.schedule import SPARING_FAULTS, plan
from tests.soak.storage import Bucket, Disk
from tests.soak.workloads import Part
from tests.streams.engine import write, write_numbered
from tests.workspace import PRELOAD, Run, Workspace, assert_same_bits, wait_until

_RECIPE = """
import {module}
from tests.soak.instruments import Instrumented

class Soaked(Instrumented, {recipe}):
    pass
"""
# By default, Ray takes a quarter of a minute to find that a node is dead.
_RAY_VARIABLES = {"RAY_health_check_period_ms": "500", "RAY_health_check_failure_threshold": "3"}


def run_part(part, folder):
    faults, workspace = plan(part), Workspace(folder)
    write_numbered(folder / "data", [40, 0, 35, 25])
    write(folder / "held-out.jsonl", [{"id": n} for n in range(21)])
    (folder / "soaked.py").write_text(_RECIPE.format(module=part.recipe.split(".")[0], recipe=part.recipe))
    with _open_storage(part, folder) as storage, _open_cluster(part) as nodes:
        settings = part.settings | {"steps": faults[-1].end + 4, "resources": {"custom": {nodes.resource: 1}}}
        kept = [fault.kept_step for fault in faults if fault.kept_step]
        own = {"recipe": "soaked.py:Soaked", "checkpoint": {"every": 3, "keep_steps": kept}}
        job = workspace.job(**settings | own, storage=storage.url).job
        injected = [each for fault in faults for each in fault.injected]
        live = LiveRun(Run(job, f"{storage.url}/run"), folder, part.job.ranks.max, injected)
        _go_through(faults, live, nodes, storage, folder)

        # Ray ends an actor a moment after it is told to. One that we had leaked would stay for 20 s or more.
        wait_until(lambda: not living_ranks(), timeout_s=5)
        reference = workspace.job(
            "unbroken", **settings | {"checkpoint": {"every": "never"}, "recovery": None}
        )
        reference.run(in_process=layout_of(part.job).same_bits_at_any_size, quiet=True)
        _assert_unharmed(live, reference)
        assert set(kept) <= set(live.run.saved_steps), f"Of the steps {kept}, not all were kept."
        assert_no_growth(folder, last_step=faults[SPARING_FAULTS].step)


def _go_through(faults, live, nodes, storage, folder):
    external, fired, began_at = [], Counter(), time.monotonic()
    live.gate.set(0, live.ranks)
    live.launch()
    try:
        for fault in faults:
            print(f"{time.monotonic() - began_at:4.0f} s  {fault}", flush=True)
            if fault.is_external:
                ExternalFault(fault, live, nodes, storage).carry_out()
                external.append(fault)
        live.gate.set(sys.maxsize, live.ranks)
        live.wait_for_exit(0)
    finally:
        unfired = live.unfired
        for fault in faults:
            if fault in external if fault.is_external else not set(fault.injected) & set(unfired):
                fired[fault.kind] += 1
        write_atomically(folder / "fired.json", fired)
    assert not unfired, f"These faults never fired: {list(map(str, unfired))}"
    kinds = Counter(event.kind for event in live.events)
    print(f"{live.launches} launches, {kinds['attempt']} attempts, {kinds['failure']} failures")


def _assert_unharmed(live, reference):
    run = live.run
    assert (run.status.state, run.status.caveats) == ("succeeded", ()), run.status
    for row, expected in zip(run.metrics, reference.metrics, strict=False):
        assert row == expected, f"The metrics differ:\n{row}\n{expected}"
    assert_same_bits(run, reference)
    damage = [event.text for event in live.events if event.kind == "damage"]
    damage += [each.damage for each in orchestrator.checkpoints(run.path, verify=True) if each.damage]
    assert not damage, f"A checkpoint was taken for damaged: {damage}"


@contextlib.contextmanager
def _open_storage(part, folder):
    if part.is_on_s3:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        with moto_server() as port, open_proxy(port) as proxy:
            yield Bucket(S3(proxy))
    else:
        with contextlib.closing(Disk(folder)) as disk:
            yield disk


@contextlib.contextmanager
def _open_cluster(part):
    """Starts a head that gets no rank, and two nodes."""
    modules = ["tests.soak.instruments", "orchestrator.layouts.sharded"]
    modules += ["orchestrator.store.s3", "s3fs"] * part.is_on_s3
    preload = PRELOAD.model_copy(update={"modules": (*PRELOAD.modules, *modules)})
    os.environ.update(_RAY_VARIABLES)
    with connection._shared(connection._embedded(Preload())):
        address = os.environ["SHARED_RAY"] = ray.get_runtime_context().gcs_address
        with contextlib.closing(Nodes(address, preload)) as nodes:
            nodes.add(SLOTS_PER_NODE)
            nodes.add(SLOTS_PER_NODE)
            yield nodes


if __name__ == "__main__":
    if [name for _, name in socket.if_nameindex()] != ["lo"] or os.getppid() != 1:
        sys.exit("A part changes the network and the mounts that it runs with. Use `make soak`.")
    workload, seed, os.environ["SOAK_FOLDER"] = sys.argv[1:]
    run_part(Part(workload, int(seed)), Path(os.environ["SOAK_FOLDER"]))
