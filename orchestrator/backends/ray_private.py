"""Every use of a Ray API that is not public. A test fails if one of them moves."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from ray._private import ray_constants, state, worker
from ray._private.accelerators import tpu
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]
from ray.experimental import internal_kv


def start_node(**settings: Any) -> str:
    """Starts a head, or with `gcs_address` a further node, and returns the head's address.

    `ray.init` and `ray start` always launch Ray's API server, even with the dashboard off, and that asks
    cloud metadata addresses which cloud it is on. So does the search for TPUs. Both are left out here.
    """
    with (
        mock.patch.object(Node, "start_api_server"),
        mock.patch.object(tpu, "_get_tpu_metadata", return_value=None),
    ):
        node = Node(RayParams(**settings), head="gcs_address" not in settings, shutdown_at_exit=False)
    return str(node.gcs_address)


@contextlib.contextmanager
def loopback_only() -> Iterator[None]:
    """Ray reads the variable for this when it is imported, which may have happened already."""
    with mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
        yield


@contextlib.contextmanager
def quiet_driver() -> Iterator[None]:
    """Ray prints a paragraph on standard output for each worker that dies, whatever its log settings."""
    with mock.patch.object(worker, "print_to_stdstream"):
        yield


def reload_token() -> None:
    """Ray remembers the first token that it reads in a process."""
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


class SharedValue:
    """One key in the cluster's own store, which every driver sees."""

    def __init__(self, key: str) -> None:
        self._key = key

    def get(self) -> bytes | None:
        value: bytes | None = internal_kv._internal_kv_get(self._key)
        return value

    def claim(self, value: bytes) -> bool:
        """Sets it only if it is not set."""
        return not internal_kv._internal_kv_put(self._key, value, overwrite=False)

    def set(self, value: bytes) -> None:
        internal_kv._internal_kv_put(self._key, value)

    def delete(self) -> None:
        internal_kv._internal_kv_del(self._key)


def free_resources() -> dict[str, dict[str, float]]:
    """By node, as each last reported."""
    free: dict[str, dict[str, float]] = state.available_resources_per_node()
    return free


def draining_nodes() -> frozenset[str]:
    return frozenset(state.state.get_draining_nodes())
