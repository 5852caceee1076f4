"""Tells an error that a sample always causes from one that depends on the machine or the moment.

Only the first kind may leave a sample out. The second would make a run's result depend on what befell it.
"""

import errno
import re
from collections.abc import Iterator, Mapping

from orchestrator.errors import InputError, RunError
from orchestrator.store import Unreachable

GUARD_HINT = "To leave out training samples that cannot be loaded, set guard.bad_samples."

_NEVER_OF_A_SAMPLE = (InputError, RunError, Unreachable, MemoryError, ImportError, PermissionError)
# Decoders raise an OSError that has no number, as PIL does for an image that is cut short.
_ERRNOS_OF_A_SAMPLE = (None, errno.ENOENT, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG, errno.EINVAL)
# Clients such as requests, httpx and botocore have classes of their own, which extend none of Python's.
_OUTAGE_CLASS = re.compile("Connect|Timeout|Network|OutOfMemory|Credentials")
_OUTAGE_TEXT = re.compile("allocate memory|out of memory|can't start new thread|CUDA error|timed out")
_GONE_STATUSES = (404, 410)
_MAX_DESCRIPTION_LENGTH = 300


def is_fault_of_sample(error: BaseException) -> bool:
    """Call it in the process that caught the error, since pickling drops an error's causes."""
    return not any(map(_has_another_cause, _chain(error, set())))


def describe_failure(error: BaseException) -> str:
    """Returns the error as one short line, without the memory addresses that differ between processes."""
    text = re.sub(r" at 0x[0-9a-f]+", "", " ".join(str(error).split()))
    line = f"{type(error).__name__}: {text}" if text else type(error).__name__
    line = line.encode(errors="backslashreplace").decode()  # A file's name may not be valid UTF-8.
    return line if len(line) <= _MAX_DESCRIPTION_LENGTH else f"{line[:_MAX_DESCRIPTION_LENGTH]}..."


def _chain(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    yield error
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for other in (error.__cause__, error.__context__, *members):
        yield from _chain(other, seen)


def _has_another_cause(error: BaseException) -> bool:
    return (
        isinstance(error, _NEVER_OF_A_SAMPLE)
        or (isinstance(error, OSError) and error.errno not in _ERRNOS_OF_A_SAMPLE)
        or any(_OUTAGE_CLASS.search(kind.__name__) for kind in type(error).__mro__)
        or (isinstance(error, RuntimeError | OSError) and bool(_OUTAGE_TEXT.search(str(error))))
        or _http_status(error) not in (None, *_GONE_STATUSES)
    )


def _http_status(error: BaseException) -> int | None:
    """Finds the status in the errors of urllib, aiohttp, requests, httpx and botocore."""
    response = vars(error).get("response")
    if isinstance(response, Mapping):
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:
        status = getattr(response, "status_code", vars(error).get("status", vars(error).get("code")))
    return status if isinstance(status, int) and 400 <= status < 600 else None
