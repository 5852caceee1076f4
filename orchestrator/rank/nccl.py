"""Collectives between whole GPUs, in a group that a survivor can abort.

A lost peer leaves NCCL's kernels spinning on the GPU, and the rank waiting for them. Only an abort from
another thread ends that. Whatever an aborted collective wrote is garbage.
"""

import os
import threading
from datetime import timedelta
from typing import Any

import torch

from orchestrator.process import variables_set
from orchestrator.rank.link import Link, Signals
from orchestrator.rank.torch_private import nccl_group

FOREVER = timedelta(days=7)  # Whether a peer is slow or gone is for the controller to say.
# By default, torch's watchdogs end the whole process when a peer is lost, and its replica with it.
NO_WATCHDOGS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
}


def uses_nccl(device: torch.device, gpus: float) -> bool:
    """NCCL refuses two ranks on one card."""
    return device.type == "cuda" and gpus >= 1


def choose_interface(link: Link) -> None:
    """Left alone, NCCL guesses. It reads this once in a process, when it first connects."""
    os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={link.interface}")


class Nccl:
    def __init__(self, store: Any, rank: int, size: int, link: Link, signals: Signals) -> None:
        self._link = link
        self._aborting = threading.Lock()
        self._is_aborted = False
        choose_interface(link)
        with variables_set(NO_WATCHDOGS):
            self.backend = nccl_group(store, rank, size, FOREVER)
        threading.Thread(target=self._abort_on_news, args=(signals,), name="nccl", daemon=True).start()

    def finish(self, work: Any) -> None:
        """Returns only if the result is sound."""
        work.wait(FOREVER)  # With no timeout it would not block. One that ran out would end the group.
        self._link.check()  # An order comes before its abort.

    def abort(self) -> None:
        with self._aborting:
            if not self._is_aborted:
                self._is_aborted = True
                self.backend.abort()

    def _abort_on_news(self, signals: Signals) -> None:
        self._link.await_order(signals)
        self.abort()
