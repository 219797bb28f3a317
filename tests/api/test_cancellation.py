"""A client that leaves costs nothing more, and a dead engine is reported."""

import json
import queue
import socket
import threading
import time

import openai
import pytest

from tests.support.servers import DEADLINE_S, serve_in_thread, wait_until
from tokenmill.core.config import ModelConfig
from tokenmill.loader.load import load


class Gate:
    """Lets the engine take a step only when the test says so."""

    def __init__(self, backend):
        self.forward, backend.forward = backend.forward, self.wait_and_forward
        self.permits = threading.Semaphore(0)
        self.entered = queue.SimpleQueue()
        self.num_steps = 0

    def wait_and_forward(self, step):
        self.entered.put(step)
        self.permits.acquire(timeout=DEADLINE_S)
        self.num_steps += 1
        return self.forward(step)


@pytest.fixture
def gated(tiny):
    loaded = load(ModelConfig(model=str(tiny("llama")), max_num_seqs=2))
    gate = Gate(loaded.backend)
    with serve_in_thread(loaded.model) as server:
        yield server, loaded.model.source, gate
        gate.permits.release(10**4)


def open_request(server, **body):
    content = json.dumps({"prompt": [5, 6], "max_tokens": 600, "ignore_eos": True} | body)
    connection = socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(content)}\r\n\r\n"
    connection.sendall((head + content).encode())
    return connection


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("n", [1, 5])
def test_a_disconnect_cancels_running_and_queued_work(gated, stream, n):
    server, engine, gate = gated
    running = open_request(server, stream=stream, n=n)
    gate.permits.release(3)
    for _ in range(4):
        gate.entered.get(timeout=DEADLINE_S)
    queued = open_request(server, stream=stream, n=n)
    wait_until(lambda: engine._commands.qsize() == 1)
    running.close()
    queued.close()
    wait_until(lambda: engine._commands.qsize() == 3)

    gate.permits.release(10**4)
    assert server.complete(prompt=[7], max_tokens=1)["usage"]["completion_tokens"] == 1
    assert gate.num_steps == 4 + 1
    scheduler = engine._core.scheduler
    wait_until(lambda: scheduler.is_idle and not any(scheduler.cache.pool.ref_counts))


def test_a_dead_engine_ends_streams_with_an_error_and_fails_health(gated):
    server, _, gate = gated
    gate.permits.release(2)
    stream = server.client.completions.create(
        model=server.model, prompt=[5], stream=True, extra_body={"ignore_eos": True}
    )
    next(stream), next(stream)
    gate.forward = None
    gate.permits.release()
    with pytest.raises(openai.APIError, match="engine has stopped"):
        next(stream)
    assert server.get("/health").status_code == 503
    assert server.post("/v1/completions", prompt=[5], stream=True).status_code == 503


def test_many_prompts_leave_room_for_another_client(gated):
    server, engine, gate = gated
    with open_request(server, prompt=[[5]] * 8, n=100):
        gate.entered.get(timeout=DEADLINE_S)
        assert server.get("/health").status_code == 200  # so the loop has submitted all it will
        assert engine._commands.empty() and not engine._core.scheduler.waiting


def test_shutting_down_answers_a_reply_that_outlasts_the_grace(tiny):
    loaded = load(ModelConfig(model=str(tiny("llama")), speculation="off"))
    forward = loaded.backend.forward
    loaded.backend.forward = lambda step: time.sleep(0.02) or forward(step)
    with serve_in_thread(loaded.model, drain_timeout=0.5) as server:
        reply = open_request(server, stream=True).makefile("rb")
        assert b"200" in reply.readline()
    assert b"The engine was closed." in reply.read()
