import contextlib
import json

import pytest

from tests.lab import Run
from tests.submit.head import Head
from tests.submit.relay import Relay


@pytest.fixture(scope="session")
def head():
    with contextlib.closing(Head()) as head:
        head.wait()
        yield head


@pytest.fixture
def relay(head):
    with Relay(head.dashboard_port) as relay:
        yield relay


class Client:
    """The command line, in a shell that has the head's token. No run lies under its own `runs`."""

    def __init__(self, lab, head, storage):
        self._lab, self.storage = lab, storage
        self.variables = dict(head.client_variables)
        self.there = ("--address", head.url)

    def job(self, name, lab=None, **settings):
        file = (lab or self._lab).job(name, **{"storage": str(self.storage)} | settings).job
        return Run(file, self.storage / name)

    def __call__(self, *words):
        return self._lab.cli(*words, env=self.variables)

    def start(self, *words):
        return self._lab.start(*words, env=self.variables)

    def ask(self, *words):
        """The object that a command gives through the head."""
        done = self(*words, *self.there, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)


@pytest.fixture
def client(lab, head, tmp_path_factory):
    return Client(lab, head, tmp_path_factory.mktemp("shared") / "all runs")
