"""How many ranks a Ray cluster can hold."""

import contextlib
import threading
from collections.abc import Mapping

import ray

from orchestrator.backends.interface import Capacity
from orchestrator.backends.ray_private import draining_nodes, free_resources
from orchestrator.sharing import Nodes, ranks_on

_QUERY_EVERY_S = 0.5
_LISTED_NODES = 8
_HEAD_RESOURCE = "node:__internal_head__"  # Ray gives this to the head alone.


class CapacityMonitor:
    """Queries the cluster on its own thread, since Ray's calls block while its head is unreachable."""

    def __init__(self, bundle: dict[str, float], per_node: int | None, tensor_size: int) -> None:
        self._bundle = bundle
        self._tensor_size = tensor_size
        self._per_node = per_node
        self._own_node = ray.get_runtime_context().get_node_id()
        self._closed = threading.Event()
        self.free: dict[str, int] = {}  # How many more ranks each node could take now.
        self.nodes: Nodes = {}  # The resources of each node that is alive and not draining.
        self.capacity = self._query()
        self._thread = threading.Thread(target=self._watch, name="capacity", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(timeout=2)

    def _watch(self) -> None:
        while not self._closed.wait(_QUERY_EVERY_S):
            with contextlib.suppress(ray.exceptions.RayError):
                self.capacity = self._query()

    def _query(self) -> Capacity:
        self.free = {node: ranks_on(free, self._bundle) for node, free in free_resources().items()}
        draining = draining_nodes()
        alive = [node for node in ray.nodes() if node["Alive"]]
        heads = {node["NodeID"] for node in alive if _HEAD_RESOURCE in node["Resources"]}
        nodes = [node for node in alive if node["NodeID"] not in draining]
        self.nodes = dict(sorted((node["NodeID"], node["Resources"]) for node in nodes))
        has = [
            f"{node['NodeManagerAddress']} has {self._format_resources(node['Resources'])}" for node in nodes
        ]
        if len(has) > _LISTED_NODES:
            has[_LISTED_NODES:] = [f"{len(has) - _LISTED_NODES} more nodes"]
        fitting = {node["NodeID"]: ranks_on(node["Resources"], self._bundle) for node in nodes}
        needs = self._format_resources(self._bundle)
        if self._per_node:
            fitting = {node: self._per_node for node, ranks in fitting.items() if ranks >= self._per_node}
            needs += f", with {self._per_node} to a node"
        elif self._tensor_size > 1:
            fitting = {node: ranks - ranks % self._tensor_size for node, ranks in fitting.items()}
            needs += f", in groups of {self._tensor_size} on one node"
        return Capacity(
            ranks=sum(fitting.values()),
            description=f"Each needs {needs}; {'; '.join(has) or 'there is no node'}.",
            nodes={node: ranks for node, ranks in fitting.items() if ranks},
            draining=draining,
            is_shutting_down=not draining.isdisjoint({self._own_node, *heads}),
        )

    def _format_resources(self, amounts: Mapping[str, float]) -> str:
        def format_one(name: str, amount: float) -> str:
            return f"{amount / 2**30:.3g} GiB of memory" if name == "memory" else f"{amount:g} {name}"

        return ", ".join(format_one(name, amounts.get(name, 0)) for name in self._bundle)
