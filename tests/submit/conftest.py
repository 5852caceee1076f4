import contextlib
import json

import pytest

from tests.submit.head import Head


@pytest.fixture(scope="session")
def head():
    with contextlib.closing(Head()) as head:
        head.wait()
        yield head


class Client:
    """The command line, in a shell that has the head's token."""

    def __init__(self, lab, head):
        self._lab, self._head = lab, head
        self.variables = dict(head.client_variables)
        self.there = ("--address", head.url)

    def job(self, name, **settings):
        return self._lab.job(name, **{"storage": str(self._lab.folder / "runs")} | settings)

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
def client(lab, head):
    return Client(lab, head)
