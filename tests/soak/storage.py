"""The two places in which a part can store its run.

Each fault is a context manager. It yields a function that tells whether an operation has met the fault.
"""

import contextlib
import errno
import os
import random
import shutil
import subprocess
import time

from tests.soak.gate import write_atomically

_PAGE = 4096
_S3_ERRORS = ("refuse", (503, b""), "lose reply", "cut reply")


class Disk:
    """A small tmpfs. It really fills up, and `instruments.py` makes its errors and delays."""

    def __init__(self, folder):
        self._folder, self._root = folder, folder / "disk"
        self.url = str(self._root / "runs")
        self._root.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "soak", self._root], check=True)

    def close(self):
        """Keeps a copy of the run, since the tmpfs ends with the part."""
        with contextlib.suppress(OSError):
            shutil.copytree(self.url, self._folder / "runs", dirs_exist_ok=True)

    def failing(self, chance, *, is_total):
        return self._ruled("error", share=1 if is_total or chance < 0.5 else 0.2)

    def delayed(self, how):
        return self._ruled(how, share=1)

    @contextlib.contextmanager
    def full(self):
        """Yields a function that takes up whatever space has been freed since."""
        filler = self._root / "filler"

        def fill():
            with filler.open("ab", buffering=0) as file:
                try:
                    while True:
                        file.write(bytes(256 * _PAGE))
                except OSError as error:
                    assert error.errno == errno.ENOSPC

        fill()
        try:
            yield fill
        finally:
            filler.unlink()

    @contextlib.contextmanager
    def _ruled(self, effect, share):
        rule, met = self._folder / "disk-rule.json", self._folder / "disk-met"
        met.write_text("")
        write_atomically(rule, {"effect": effect, "share": share})
        try:
            yield lambda: met.stat().st_size > 0
        finally:
            rule.unlink()


class Bucket:
    """A bucket on moto's server, behind the proxy of tests/s3.py."""

    def __init__(self, s3):
        self._s3 = s3
        self.url = f"{s3.url}/runs"
        os.environ.update(s3.env)

    def failing(self, chance, *, is_total):
        rng = random.Random(chance)
        error = rng.choice(_S3_ERRORS[:2] if is_total else _S3_ERRORS)
        share = 1 if is_total or chance < 0.5 else 0.5

        def is_hit(request):
            has_a_body = request.method == "GET"  # An empty reply cannot be cut.
            return rng.random() < share and (error != "cut reply" or has_a_body)

        return self._ruled(error, is_hit)

    def delayed(self, how):
        if how == "silent":
            return self._ruled("silence", lambda request: True)
        return self._ruled(None, lambda request: time.sleep(0.1) or True)

    @contextlib.contextmanager
    def _ruled(self, fault, when):
        with self._s3.failing(fault, when) as met:
            yield lambda: bool(met)
