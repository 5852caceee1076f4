"""Checks that a worker sees the controller's storage, so that no save is scattered over private disks."""

import errno
import socket
import time
import uuid
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.protocol.client import ControlClient
from orchestrator.protocol.messages import Build, StorageCheck
from orchestrator.runs.folder import RunFolder, owner_key
from orchestrator.store import Unreachable, is_url, open_store
from orchestrator.store.interface import NoCredentials
from orchestrator.store.nfs import longest_cache_s
from orchestrator.store.retries import RETRY_TIMEOUT_S

_VISIBILITY_DELAY_S = 3.0  # A network file system can take a moment to show a new file.
_CREDENTIALS_DELAY_S = 20.0  # A new machine's metadata service can be slow to name the machine's role.


def check_storage(client: ControlClient, order: Build) -> None:
    if (check := order.storage_check) is None:
        return
    started_at, cache_s = (
        time.monotonic(),
        0 if is_url(check.run_url) else longest_cache_s(Path(check.run_url)),
    )
    deadline = started_at + cache_s + _VISIBILITY_DELAY_S
    while True:
        folder = RunFolder(open_store(check.run_url).fail_fast())
        try:
            problem = "does not see the controller's"
            if _is_same_run(folder, check):
                if check.must_write:
                    key = owner_key(check.owner, f"proof-{uuid.uuid4().hex}")
                    folder.store.put(key, b"", durable=False)
                    folder.store.delete(key)
                return
        except OSError as error:
            problem = f"cannot use ({error.strerror})"
            # While the other ranks go on training, a worker that joins late can wait for ever.
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            if isinstance(error, Unreachable) or (is_full and order.joins_late):
                deadline = (time.monotonic() if order.joins_late else started_at) + RETRY_TIMEOUT_S
            elif isinstance(error, NoCredentials):
                deadline = max(deadline, started_at + _CREDENTIALS_DELAY_S)
        if time.monotonic() > deadline:
            raise InputError(
                f"The node {client.address} ({socket.gethostname()}) {problem} {check.run_url}. Set "
                "storage to a folder that all nodes mount at the same path, or to an s3:// URL that all "
                "can reach.",
                setting="storage",
            )
        client.wait_in_any_thread(lambda: False, 0.5)
        client.check()


def _is_same_run(folder: RunFolder, check: StorageCheck) -> bool:
    if claim := folder.claim(check.owner):
        return claim == check.claim
    return not check.must_write and check.owner in folder.owners()
