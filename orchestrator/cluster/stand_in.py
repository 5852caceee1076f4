"""What the embedded Ray starts in place of a worker. It imports next to nothing, and asks the nursery."""

import contextlib
import json
import os
import select
import signal
import socket
import sys

WAYS = "ORCHESTRATOR_NURSERY"  # The nursery's socket, and Ray's own launcher.
_OURS = "--language=PYTHON", "--serialized-runtime-env-context={}"


def main(words: list[str]) -> None:
    (nursery, launcher), raylet = json.loads(os.environ[WAYS]), os.getppid()
    arguments = [word for word in words if word not in _OURS]
    # A runtime environment may bring other packages than those that the nursery has imported.
    if not any(word.startswith("--serialized-runtime-env-context") for word in arguments):
        with socket.socket(socket.AF_UNIX) as line, contextlib.suppress(OSError):
            line.connect(nursery)
            line.sendall(f"{json.dumps([arguments, dict(os.environ)])}\n".encode())
            if worker := line.recv(32):
                _stay_with(int(worker), line, raylet)
                return
    os.execv(sys.executable, [sys.executable, launcher, *words])


def _stay_with(worker: int, line: socket.socket, raylet: int) -> None:
    """Until the worker ends, which closes the line. It cannot see the raylet's end, as a child would."""
    while not select.select([line], [], [], 1)[0]:
        if os.getppid() != raylet:
            with contextlib.suppress(ProcessLookupError):
                os.kill(worker, signal.SIGKILL)
            return


if __name__ == "__main__":
    main(sys.argv[1:])
