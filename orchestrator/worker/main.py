"""A worker's entry point: it connects to the controller, carries out orders, and reports why it ends.

The same code runs as a Ray task, as a Ray actor and in a thread.
"""

import contextlib
import importlib
import os
import pkgutil
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from orchestrator.errors import RunError
from orchestrator.model.user_code import UserCode
from orchestrator.planning.programs import ProgramKind, program_of
from orchestrator.process import ProcessId, variables_set
from orchestrator.protocol.client import ControlClient, Superseded
from orchestrator.protocol.messages import (
    Build,
    Failed,
    Hello,
    StopSignalReceived,
    StorageCheck,
    WorkerConfig,
)
from orchestrator.protocol.stop_signals import STOP_SIGNALS
from orchestrator.runs.folder import RunFolder
from orchestrator.store import open_store
from orchestrator.tuning import importing
from orchestrator.worker.node_files import delete_with_node
from orchestrator.worker.output import Spool
from orchestrator.worker.runtime import Runtime, describe_error
from orchestrator.worker.storage_check import check_storage


class RuntimeSpec(NamedTuple):
    """The class that runs one kind of program. It is named as text, so that torch is imported late."""

    class_name: str
    slow_imports: tuple[str, ...]  # The embedded Ray's fork server imports these ahead of time.
    imports_at_start: bool  # Whether every worker needs the slow imports before it can do anything.


RUNTIMES: dict[ProgramKind, RuntimeSpec] = {
    # Every optimizer imports torch's compiler, which takes as long as the rest of torch.
    "recipe": RuntimeSpec(
        "orchestrator.worker.recipe_runtime:RecipeRuntime",
        slow_imports=(
            "orchestrator.worker.recipe_runtime",
            "orchestrator.layouts.replicated",
            "torch._dynamo",
        ),
        imports_at_start=True,
    ),
    # Only rank 0 of a command needs torch, for the rendezvous store.
    "command": RuntimeSpec(
        "orchestrator.worker.command_runtime:CommandRuntime",
        slow_imports=("torch.distributed",),
        imports_at_start=False,
    ),
}


def serve(config: WorkerConfig, node: str) -> None:
    with contextlib.closing(ControlClient(config)) as client:
        spool = Spool(client.send)
        delete_with_node(spool.path)
        client.send(Hello(process=ProcessId.current(), node=node, spool=str(spool.path)))
        with spool.capturing(own_process=config.own_process), _reporting_stop_signals(client):
            failure = _run_program(client, config)
        if failure:
            client.send(failure)
    # A paused controller cannot give this process back to Ray, and the next one needs the room.
    if client.is_abandoned and config.own_process:
        os._exit(1)


def _run_program(client: ControlClient, config: WorkerConfig) -> Failed | None:
    order = client.next_order()
    if order is None:
        return None
    build = order[0]
    assert isinstance(build, Build)
    client.is_taken_over = lambda: _is_taken_over(build.storage_check)
    code = UserCode(build.job, Path(build.folder), build.code)
    with variables_set(build.secrets), code.installed():
        try:
            check_storage(client, build)
            # torch is imported only now, when the controller has heard from this worker and the job's
            # variables are set. The import fails on a version that lacks a private API.
            runtime = _import_runtime(RUNTIMES[program_of(build.job).kind], config)
        except Superseded:
            return None
        except Exception as error:
            return describe_error(error, build.job)
        return runtime(client, build, code).run()


def _import_runtime(spec: RuntimeSpec, config: WorkerConfig) -> type[Runtime]:
    if spec.imports_at_start:
        with importing(freeze=config.own_process and spec.slow_imports[0] not in sys.modules):
            for module in spec.slow_imports:
                importlib.import_module(module)
    kind: type[Runtime] = pkgutil.resolve_name(spec.class_name)
    return kind


def _is_taken_over(check: StorageCheck | None) -> bool:
    """Whether the run has a later owner than this worker's controller."""
    with contextlib.suppress(OSError, RunError):
        if check:
            owners = RunFolder(open_store(check.run_url).fail_fast()).owners()
            return max(owners, default=0) > check.owner
    return False


@contextlib.contextmanager
def _reporting_stop_signals(client: ControlClient) -> Iterator[None]:
    """Reports stop signals to the controller, which then ends the attempt at one step on all ranks."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def report(number: int, _: object) -> None:
        # Another thread sends the message, because the signal may have interrupted a send on this one.
        threading.Thread(
            target=client.send, args=(StopSignalReceived(signal=signal.Signals(number).name),)
        ).start()

    previous = {number: signal.signal(number, report) for number in STOP_SIGNALS}
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)  # The embedded Ray blocks them.
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
