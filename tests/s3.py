"""S3 for tests: moto's server on loopback, behind a proxy that can fail.

A test module, or a conftest, takes the fixtures with `from tests.s3 import s3, s3_server  # noqa: F401`.
"""

import contextlib
import http.client
import os
import subprocess
import sys
import threading
import time
import uuid
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.workspace import Run

# One request at a time, because moto checks a write's condition and then writes, with no lock.
_SERVER = """
import logging, sys, threading
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

logging.getLogger("werkzeug").setLevel(logging.ERROR)
server = make_server("127.0.0.1", 0, DomainDispatcherApplication(create_backend_app))
threading.Thread(target=server.serve_forever, daemon=True).start()
print(server.port, flush=True)
sys.stdin.read()
"""

_CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "not-a-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}


@dataclass
class Request:
    method: str
    path: str
    headers: dict  # With names in lower case.
    size: int


class Proxy(ThreadingHTTPServer):
    """Passes requests on, unless `rule(request)` names a fault.

    "refuse" drops the connection, "silence" holds it while the rule stands, "lose reply" drops it once the
    server has acted, and "cut reply" halfway through the body. "slow reply" takes 1.5 s, and sends spaces
    meanwhile, as S3 does while it joins or copies parts. A (status, body) pair is sent as the answer.
    """

    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = upstream
        self.requests = []
        self.rule = None
        self.changed = threading.Condition()

    def set_rule(self, rule):
        with self.changed:
            self.rule = rule
            self.changed.notify_all()

    def handle_error(self, *_):
        if not isinstance(sys.exception(), ConnectionError):  # A client may give up.
            super().handle_error(*_)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items() if name.lower() != "expect"}
        request = Request(self.command, self.path, headers, len(body))
        with proxy.changed:
            proxy.requests.append(request)
            rule = proxy.rule
            if fault := rule and rule(request):
                self.close_connection = True
            if fault == "silence":
                proxy.changed.wait_for(lambda: proxy.rule is not rule)
        if isinstance(fault, tuple):
            self.answer(fault[0], [("Content-Length", len(fault[1])), ("Connection", "close")], fault[1])
        elif fault not in ("refuse", "silence"):
            status, headers, data = send(proxy.upstream, self.command, self.path, body, request.headers)
            if fault == "slow reply":
                self.answer(status, [("Connection", "close")], b"")
                for _ in range(30):
                    time.sleep(0.05)
                    self.wfile.write(b" ")
                self.wfile.write(data.partition(b"?>")[2] or data)
            elif fault != "lose reply":
                self.answer(status, headers, data[: len(data) // 2] if fault == "cut reply" else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def answer(self, status, headers, data):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


def send(port, method, path, body=b"", headers=None):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request(method, path, body, headers or {})
        reply = connection.getresponse()
        return reply.status, reply.getheaders(), reply.read()


class S3:
    """An empty bucket at `url`. `env` reaches it, and is set in this process.

    Workers of a Ray that was started earlier do not inherit it: give it as the job's `env`.
    """

    def __init__(self, proxy):
        self.proxy = proxy
        self.bucket = f"bucket-{uuid.uuid4().hex[:12]}"
        self.url = f"s3://{self.bucket}"
        self.env = _CREDENTIALS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{proxy.server_port}"}
        assert send(proxy.upstream, "PUT", f"/{self.bucket}")[0] == 200

    def job(self, workspace, name="run", **settings):
        """`workspace.job`, with its run in this bucket."""
        file = workspace.job(name, **{"storage": f"{self.url}/runs", "env": self.env} | settings).job
        return Run(file, f"{self.url}/runs/{name}")

    @contextlib.contextmanager
    def failing(self, fault="refuse", when=lambda request: True, times=None):
        """Yields the list of requests that met the fault, and fails unless there was one."""
        met = []

        def rule(request):
            if len(met) != times and when(request):
                met.append(request)
                return fault
            return None

        self.proxy.set_rule(rule)
        try:
            yield met
        finally:
            self.proxy.set_rule(None)
        assert met, "the fault never fired"


@contextlib.contextmanager
def moto_server():
    """Yields the port of moto's server, which ends when its standard input does."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | _CREDENTIALS
    with subprocess.Popen(
        [sys.executable, "-c", _SERVER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env
    ) as server:
        yield int(server.stdout.readline())


@contextlib.contextmanager
def open_proxy(port):
    with Proxy(port) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.set_rule(None)
            proxy.shutdown()


@pytest.fixture(scope="session")
def s3_server():
    with moto_server() as port:
        yield port


@pytest.fixture
def s3(s3_server, monkeypatch):
    with open_proxy(s3_server) as proxy:
        bucket = S3(proxy)
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in bucket.env.items():
            monkeypatch.setenv(name, value)
        yield bucket
