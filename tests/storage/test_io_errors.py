"""A file system that gives I/O errors for a while, or is full, is waited for as an S3 that is down is."""

import errno
import io
import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from orchestrator.protocol.faults import Fault
from orchestrator.protocol.messages import StorageCheck
from orchestrator.runs.folder import RunFolder
from orchestrator.store import open_store
from orchestrator.worker import storage_check
from tests.workspace import assert_same_bits


def fail_opening(monkeypatch, code, times, mode, *words):
    """Fails to open the first few files with these words in their paths. Returns those that failed."""
    open_file, failed = io.open, []

    def open_or_fail(path, how="r", *arguments, **options):
        is_chosen = isinstance(path, Path) and how == mode and all(word in str(path) for word in words)
        if is_chosen and len(failed) < times:
            failed.append(path)
            raise OSError(code, os.strerror(code), str(path))
        return open_file(path, how, *arguments, **options)

    monkeypatch.setattr(io, "open", open_or_fail)
    return failed


@pytest.mark.parametrize("file", ["rank-0", "manifest"])
@pytest.mark.parametrize("code", [errno.EIO, errno.ENOSPC], ids=["error", "full"])
def test_a_step_that_must_be_kept_is_saved_late(workspace, unbroken, monkeypatch, code, file):
    run = workspace.job(checkpoint={"every": 4, "keep": 1, "keep_steps": [3]})
    failed = fail_opening(monkeypatch, code, 1, "wb", "step-00000003", file)

    run.run(in_process=True)

    assert failed
    assert run.saved_steps == [3, 12]
    assert run.weights(from_step=3)
    assert_same_bits(run, unbroken)


def test_an_error_while_loading_uses_up_no_restart(workspace, unbroken, monkeypatch):
    run = workspace.job(recovery={"max_restarts": 0}).run(Fault(action="stop", step=5), in_process=True)
    failed = fail_opening(monkeypatch, errno.EIO, 1, "rb", "rank-0.safetensors")

    run.resume(in_process=True)

    assert failed
    assert_same_bits(run, unbroken)


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOSPC], ids=["error", "full"])
def test_a_replacement_waits_for_the_storage(unbroken, monkeypatch, code):
    client, claim = mock.Mock(), RunFolder(open_store(unbroken.path)).claim(1)
    clock = SimpleNamespace(monotonic=lambda: client.wait_in_any_thread.call_count * 60)
    monkeypatch.setattr(storage_check, "time", clock)
    check = StorageCheck(run_url=str(unbroken.path), owner=1, claim=claim, must_write=True)
    failed = fail_opening(monkeypatch, code, 10, "wb", "proof-")

    storage_check.check_storage(client, mock.Mock(storage_check=check, joins_late=True))

    assert len(failed) == 10
