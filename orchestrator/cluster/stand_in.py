"""What the embedded Ray starts in place of a worker. It imports next to nothing, and asks the nursery."""

import contextlib
import json
import os
import socket
import sys

WAYS = "ORCHESTRATOR_NURSERY"  # The nursery's socket, and Ray's own launcher.
_OURS = "--language=PYTHON", "--serialized-runtime-env-context={}"


def main(words: list[str]) -> None:
    nursery, launcher = json.loads(os.environ[WAYS])
    arguments = [word for word in words if word not in _OURS]
    # A runtime environment may bring other packages than those that the nursery has imported.
    if not any(word.startswith("--serialized-runtime-env-context") for word in arguments):
        with socket.socket(socket.AF_UNIX) as line, contextlib.suppress(OSError):
            line.connect(nursery)
            line.sendall(f"{json.dumps([arguments, dict(os.environ)])}\n".encode())
            if line.recv(1):
                line.recv(1)  # Until the worker ends.
                return
    os.execv(sys.executable, [sys.executable, launcher, *words])


if __name__ == "__main__":
    main(sys.argv[1:])
