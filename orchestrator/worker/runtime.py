"""The interface of a runtime, which runs one kind of program in a worker, and how its errors are reported."""

import bdb
import sys
import traceback
from pathlib import Path
from typing import Protocol

from orchestrator.batching import micro_batch_setting
from orchestrator.errors import InputError, RunError, WrongResult
from orchestrator.model.user_code import UserCode
from orchestrator.protocol.client import ControlClient
from orchestrator.protocol.messages import Build, Failed
from orchestrator.spec import Job

_PACKAGE = Path(__file__).parent.parent


class Runtime(Protocol):
    def __init__(self, client: ControlClient, build: Build, code: UserCode) -> None: ...

    def run(self) -> Failed | None:
        """Carries out the controller's orders until the worker is released, or returns why it cannot."""


def describe_error(error: BaseException, job: Job) -> Failed:
    if isinstance(error, InputError):
        return Failed(kind="input", summary=str(error), setting=error.setting)
    if isinstance(error, RunError):
        return Failed(kind="fatal", summary=str(error))
    if isinstance(error, WrongResult):
        hint = (
            "If other ranks are outvoted too, suspect the recipe: it may depend on the rank, or not be "
            "deterministic."
        )
        return Failed(kind="exception", summary="an audit outvoted it.", hint=hint, got_wrong=str(error))
    if isinstance(error, bdb.BdbQuit):
        return Failed(kind="fatal", summary="The debugger was told to quit.")
    report = traceback.TracebackException.from_exception(error)
    # The traceback is cut so that it starts in the user's code. A syntax error has no frame in that code,
    # and says by itself where it is.
    users_frames = [i for i, frame in enumerate(report.stack) if not _is_framework(frame.filename)]
    del report.stack[: users_frames[0] if users_frames else None if isinstance(error, SyntaxError) else 0]
    summary = f"{type(error).__name__}: {error}".strip()
    if _is_out_of_memory(error):
        hint = f"The rank ran out of memory. To use less, {micro_batch_setting(job.batching)}."
        return Failed(kind="fatal", summary=summary, traceback="".join(report.format()), hint=hint)
    is_outside = isinstance(error, OSError | ImportError | SyntaxError)
    return Failed(
        kind="exception", summary=summary, traceback="".join(report.format()), is_outside=is_outside
    )


def _is_framework(filename: str) -> bool:
    """Whether a file is a framework's and not the user's.

    torch counts too, because its wrappers stand between our frames and those of the recipe.
    """
    torch = getattr(sys.modules.get("torch"), "__path__", ())
    return filename.startswith("<frozen importlib") or any(
        map(Path(filename).is_relative_to, (_PACKAGE, *torch))
    )


def _is_out_of_memory(error: BaseException) -> bool:
    # torch's CPU allocator raises a plain RuntimeError.
    return (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"
        or "can't allocate memory" in str(error)
    )
