"""Real servers on loopback: the command in its own process, or the app in a thread."""

import collections
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import httpx2
import openai
from prometheus_client.parser import text_string_to_metric_families

from tokenmill.core.server_config import ListenerConfig, ServerConfig
from tokenmill.server.app import App
from tokenmill.server.http_server import Server
from tokenmill.server.listener import listen, url_of
from tokenmill.server.registry import ModelRegistry

COMMAND = [sys.executable, "-m", "tokenmill"]
DEADLINE_S = 120
_TLS = httpx2.create_ssl_context()  # never used, but each request would make its own


@dataclass
class Running:
    url: str
    model: str
    process: subprocess.Popen | None = None
    greeting: str = ""
    grpc_address: str = ""
    app: App | None = None
    read_log: Callable[[], str] | None = None

    def __post_init__(self):
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def get(self, path):
        return httpx2.get(self.url + path, timeout=DEADLINE_S, verify=_TLS)

    def request(self, method, path, headers=None, **options):
        url = self.url + path
        return httpx2.request(
            method, url, headers=headers, timeout=DEADLINE_S, verify=_TLS, **options
        )

    def connect(self):
        return socket.create_connection(("127.0.0.1", int(self.url.rpartition(":")[2])), DEADLINE_S)

    def metrics(self):
        """By name, summed over the labels; also by `name label`, for each label's value."""
        values = collections.Counter()
        for family in text_string_to_metric_families(self.get("/metrics").text):
            for name, labels, value, *_ in family.samples:
                for key in (name, *(f"{name} {label}" for label in labels.values())):
                    values[key] += value
        return values

    def post(self, path, **body):
        # The standard encoder, since tests also send NaN.
        content = json.dumps(body)
        return httpx2.post(self.url + path, content=content, timeout=DEADLINE_S, verify=_TLS)

    def complete(self, **body):
        response = self.post("/v1/completions", **body)
        assert response.status_code == 200, response.text
        return response.json()

    def stream(self, path, **body):
        *frames, last, _ = self.post(path, **body, stream=True).text.split("\n\n")
        assert last == "data: [DONE]"
        return [json.loads(frame.removeprefix("data: ")) for frame in frames]


@contextlib.contextmanager
def serve(model, *flags):
    command = [*COMMAND, "serve", str(model), "--port", "0", *map(str, flags)]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            greeting = "".join(process.stdout.readline() for _ in range(5))
            if ready := re.match(r"Serving (.+) at (\S+)", greeting):
                yield Running(
                    ready[2],
                    ready[1],
                    process,
                    greeting,
                    read_log=lambda: os.pread(log.fileno(), 2**24, 0).decode(),
                )
        finally:
            process.terminate()
            process.wait(DEADLINE_S)
        log.seek(0)
        errors = log.read()
        assert ready and "Traceback" not in errors, errors


@contextlib.contextmanager
def serve_in_thread(model, config=None, with_grpc=False, drain_timeout=5, **settings):
    """`model` is a `Pipeline`, or a registry that has been started."""
    models = model if isinstance(model, ModelRegistry) else ModelRegistry.of(model)
    app, listening = (
        App(models, config or ServerConfig()),
        ListenerConfig(drain_timeout=drain_timeout, **settings),
    )
    is_ready = threading.Event()
    with listen("127.0.0.1", 0) as listener:
        running = Running(url_of(listener), next(iter(models.names), ""), app=app)
        if with_grpc:
            from tokenmill.server.grpc import ServerWithGrpc

            reserved = listen("127.0.0.1", 0)
            running.grpc_address = url_of(reserved).removeprefix("http://")
            server = ServerWithGrpc(app, is_ready.set, listening, reserved)
        else:
            server = Server(app, is_ready.set, listening)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            assert is_ready.wait(DEADLINE_S)
            yield running
        finally:
            server.should_exit = True
            thread.join()
            models.close()


def wait_until(condition):
    deadline = time.monotonic() + DEADLINE_S
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return found


def run_command(*arguments):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_S)
