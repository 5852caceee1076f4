"""Connects this process to a Ray for as long as a verb needs one."""

import contextlib
import logging
import os
import socket
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from sys import modules
from urllib.parse import urlsplit

from orchestrator.backends import Backend
from orchestrator.backends.in_process import InProcess
from orchestrator.cluster.embedded import ROOMY, embedded_node, private_variables
from orchestrator.errors import InputError
from orchestrator.spec import Job


@dataclass
class _Connection:
    """A process can be connected to one Ray only, so verbs that overlap share it."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    users: int = 0
    is_embedded: bool = False
    undo: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)


_connection = _Connection()


@contextlib.contextmanager
def open_backend(job: Job, address: str | None, *, in_process: bool) -> Iterator[Backend]:
    if in_process:
        if address:
            raise InputError("--in-process uses no Ray, so it cannot go with --address. Leave one out.")
        yield InProcess()
        return
    with connected(address):
        from orchestrator.backends.ray_workers import ray_backend

        with contextlib.closing(ray_backend(job)) as backend:
            room = backend.room()
            if (
                _connection.is_embedded and room.ranks < job.ranks.min
            ):  # A cluster may yet grow, but not this one.
                raise InputError(
                    f"This machine has room for {room.ranks} of the job's {job.ranks.min} ranks. "
                    f"{room.description} Lower ranks or resources, or give a cluster's --address.",
                    setting="resources",
                )
            yield backend


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[None]:
    """To the Ray that this process is already on, else to the one at `address`, else to an embedded one."""
    with _connection.lock:
        if not _connection.users and not ("ray" in modules and modules["ray"].is_initialized()):
            _connection.undo.enter_context(_joined(address) if address else _embedded())
            _connection.is_embedded = address is None
        _connection.users += 1
    try:
        yield
    finally:
        with _connection.lock:
            _connection.users -= 1
            if not _connection.users:
                _connection.is_embedded = False
                _connection.undo.close()


@contextlib.contextmanager
def _embedded() -> Iterator[None]:
    variables = private_variables()
    with embedded_node(variables, ROOMY) as address, contextlib.ExitStack() as stack:
        before = {name: os.environ.get(name) for name in variables}
        os.environ.update(variables)
        from orchestrator.backends import ray_private  # Ray loads here while it boots there.

        stack.callback(ray_private.reload_token)
        stack.callback(_restore, before)
        ray_private.reload_token()
        with ray_private.loopback_only(), _driver(address()):
            yield


@contextlib.contextmanager
def _joined(address: str) -> Iterator[None]:
    if "://" in address:
        raise InputError(f"--address is {address}. Give the head's host and port, such as 10.0.0.1:6379.")
    try:
        if address != "auto":  # Ray would go on trying for minutes.
            parts = urlsplit(f"//{address}")
            socket.create_connection((parts.hostname, parts.port or 0), timeout=10).close()
    except (OSError, ValueError) as error:
        raise InputError(f"No Ray answers at {address}: {error}. Check the head's host and port.") from None
    with _driver(address):
        yield


@contextlib.contextmanager
def _driver(address: str) -> Iterator[None]:
    import ray

    from orchestrator.backends.ray_private import quiet_driver

    with quiet_driver(), contextlib.ExitStack() as stack:
        stack.callback(ray.shutdown)
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
            raise InputError(f"The Ray at {address} cannot be joined: {error}") from None
        yield


def _restore(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})
