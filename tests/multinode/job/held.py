import time
from pathlib import Path

from toys import Noisy

HOLD = Path("/gate/hold")  # A node runs from a copy of the job's folder, so this lies outside it.


class Held(Noisy):
    def after_step(self, model):
        """While held, each step is slower than the last, so that a short run outlasts a slow test."""
        until = time.monotonic() + 0.1 * 1.05**self.context.step
        while HOLD.exists() and time.monotonic() < until:
            time.sleep(0.02)
