"""The lines through which the benchmark sees every system."""

import os
import time


def note(rank: int, step: int, what: str = "step") -> None:
    with open(os.environ["NOTES"], "a") as file:  # noqa: PTH123
        file.write(f"{time.time()} {os.getpid()} {rank} {step} {what}\n")
