"""A private one-node Ray. It is on loopback, wants a token, asks the network nothing, and dies with us."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import psutil
from pydantic import Field

from orchestrator.errors import RunError
from orchestrator.rank.worker import RANK_MODULES
from orchestrator.spec import Job
from orchestrator.value import Value

# Ray counts CPUs only to decide what fits, so this is room for any job's ranks, even on fewer cores.
ROOMY = {"num_cpus": 4096}
_LONGEST_FOLDER = 36  # Ray adds 70 bytes to it, and a socket's path may have 107.


class Preload(Value):
    """What a node imports ahead of its workers, and the variables that it does so under."""

    modules: tuple[str, ...] = ()
    variables: dict[str, str] = Field(default_factory=dict)


def preload_for(job: Job) -> Preload:
    """A fork is safe only on Linux, and only while nothing has touched a GPU, as an import might."""
    if not psutil.LINUX or job.resources.gpus:
        return Preload()
    threads = os.environ.get("OMP_NUM_THREADS", str(max(int(job.resources.cpus), 1)))  # As Ray would set it.
    modules = ("torch.distributed",) if job.command else RANK_MODULES
    return Preload(
        modules=("orchestrator.backends.ray_workers", *modules),
        variables={"OMP_NUM_THREADS": threads} | job.env,
    )


def private_variables() -> dict[str, str]:
    """For the node and for its driver."""
    return {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite the name, this is what binds Ray to loopback.
        "RAY_AUTH_MODE": "token",  # Other users of this machine can reach loopback too.
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_enable_metrics_collection": "0",
        "RAY_worker_niceness": "0",  # Ray's 15 would let any other program starve the ranks.
        # Ray would start a process for each CPU that it was told of.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
    }


@contextlib.contextmanager
def embedded_node(
    variables: Mapping[str, str], settings: Mapping[str, Any], preload: Preload
) -> Iterator[Callable[[], str]]:
    """Yields at once, with a function that waits for the address. `settings` are Ray's own."""
    usual = tempfile.gettempdir()
    folder = tempfile.mkdtemp(
        prefix="ray-", dir=usual if len(usual.encode()) + 13 <= _LONGEST_FOLDER else "/tmp"
    )
    inherited = {
        name: value for name, value in os.environ.items() if name not in ("RAY_ADDRESS", "RAY_REDIS_ADDRESS")
    }
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(  # On leaving, this closes the keeper's input and waits for it.
            [sys.executable, "-P", "-m", "orchestrator.cluster.head", folder, json.dumps(settings)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env=inherited | dict(variables),
            start_new_session=True,  # Ctrl-C is for the controller, which needs the ranks in order to save.
        ) as keeper,
    ):
        assert keeper.stdin is not None
        print(preload.model_dump_json(), file=keeper.stdin, flush=True)  # Anyone could read an argument.

        def address() -> str:
            assert keeper.stdout is not None
            if line := keeper.stdout.readline():
                return line.strip()
            log.seek(0)
            raise RunError(f"The embedded Ray did not start. It said:\n{log.read()[-4000:]}")

        try:
            yield address
        finally:
            with contextlib.suppress(OSError):
                keeper.communicate()  # Popen itself would not wait during a KeyboardInterrupt.
