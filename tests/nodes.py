"""Adds nodes to the shared Ray, with a resource that no other test's nodes have."""

import contextlib
import subprocess
import sys
import uuid
from pathlib import Path

import ray

from orchestrator.cluster.embedded import Preload, embedded_node
from tests.workspace import PRELOAD, wait_until


class Nodes:
    def __init__(self, address, preload=PRELOAD):
        self.address, self.resource, self._stacks = address, f"slot-{uuid.uuid4().hex[:8]}", {}
        self._preload = preload

    def add(self, slots=1, resources=(), *, preload=True, **settings):
        """Without `preload`, the node does not import torch ahead. That suits one that gets no rank."""
        before, stack = set(self._ids()), contextlib.ExitStack()
        settings |= {
            "gcs_address": self.address,
            "num_cpus": slots,
            "resources": {self.resource: slots, **dict(resources)},
        }
        stack.enter_context(embedded_node({}, settings, self._preload if preload else Preload()))()
        (node,) = wait_until(lambda: set(self._ids()) - before)
        self._stacks[node] = stack
        return node

    def kill(self, node):
        self._stacks.pop(node).close()

    def drain(self, node):
        words = ["--address", self.address, "--node-id", node, "--reason", "DRAIN_NODE_REASON_PREEMPTION"]
        command = [Path(sys.executable).with_name("ray"), "drain-node", *words, "--reason-message", "a test"]
        subprocess.run(command, check=True)

    def free_slots(self):
        return ray.available_resources().get(self.resource, 0)

    def close(self):
        for node in list(self._stacks):
            self.kill(node)

    def _ids(self):
        return [node["NodeID"] for node in ray.nodes() if self.resource in node["Resources"]]
