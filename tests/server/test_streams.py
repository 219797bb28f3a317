"""A silent stream is kept alive, in a form that its dialect's clients skip."""

import atexit
import json
import shutil
import socket
import subprocess
import threading

import huggingface_hub
import pytest
import text_generation
from llama_index.llms.vllm import VllmServer

from tests.support.reciter import Reciter
from tests.support.servers import DEADLINE_S, serve_in_thread
from tokenmill.core.errors import UpstreamRefusalError
from tokenmill.server.api import http

pytestmark = pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20")
atexit.unregister(VllmServer.close)  # it would import torch as the tests end

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9}
STREAMS = [
    ("/v1/completions", {"prompt": "Hi"}),
    ("/v1/chat/completions", CHAT),
    ("/v1/responses", {"input": "Hi"}),
    ("/v1/messages", CHAT),
    ("/generate", {"prompt": "Hi"}),
    ("/generate_stream", {"inputs": "Hi"}),
    ("/generate_stream", {"inputs": "Hi", "req_type": "chat"}),
    ("/v2/models/reciter/generate_stream", {"text_input": "Hi"}),
]


class QueueingReciter(Reciter):
    """It answers after `delay_s`, or when `answer` is called."""

    delay_s = 0

    def submit(self, job, deliver):
        self.answer = lambda: Reciter.submit(self, job, deliver)
        if self.delay_s is not None:
            threading.Timer(self.delay_s, self.answer).start()
        return Reciter.submit(self, job, lambda update: None)


@pytest.fixture(scope="module")
def running():
    source = QueueingReciter()
    with serve_in_thread(source.model) as server:
        server.source = source
        yield server


@pytest.fixture
def served(running, monkeypatch):
    monkeypatch.setattr(http, "KEEP_ALIVE_S", 0.02)
    monkeypatch.setattr(http, "_HEADERS_DELAY_S", 0.01)
    running.source.delay_s = 0
    running.source.say(" Paris")
    return running


def head(path, content, *headers):
    lines = [f"POST {path} HTTP/1.1", "Host: x", f"Content-Length: {len(content)}", *headers]
    return "\r\n".join([*lines, "", ""]).encode()


@pytest.mark.parametrize(("path", "body"), STREAMS)
def test_a_queued_stream_gets_headers_and_keep_alives(served, path, body):
    served.source.delay_s, content = None, json.dumps(body | {"stream": True}).encode()
    with served.connect() as client, client.makefile("rb") as reply:
        client.sendall(head(path, content, "Connection: close") + content)
        assert b" 200 " in reply.readline()
        while reply.readline().strip():
            pass
        for _ in range(3):
            assert reply.read(int(reply.readline(), 16) + 2).strip()
        served.source.answer()
        assert b"Paris" in reply.read()


@pytest.mark.parametrize(("path", "body"), STREAMS)
def test_an_error_that_is_known_beforehand_keeps_its_status(served, monkeypatch, path, body):
    served.source.say(then=UpstreamRefusalError("Not that."))
    served.source.delay_s = 0.05  # well past the usual wait for headers
    monkeypatch.setattr(served.source, "is_upstream", True, raising=False)
    monkeypatch.setattr(http, "KEEP_ALIVE_S", DEADLINE_S)
    assert served.post(path, **body, stream=True).status_code in (400, 422)


def test_real_clients_skip_the_keep_alives(served):
    served.source.delay_s = 0.2
    hub = huggingface_hub.InferenceClient(base_url=served.url, api_key="none")
    assert "".join(hub.text_generation("Hi", stream=True)).startswith(" Paris")
    chunks = hub.chat_completion(CHAT["messages"], stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == " Paris"
    *_, last = text_generation.Client(served.url, timeout=DEADLINE_S).generate_stream("Hi")
    assert last.generated_text == " Paris"
    pieces = list(VllmServer(api_url=served.url).stream_complete("Hi"))
    assert "".join(piece.delta for piece in pieces) == " Paris"


H2C = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk")


@pytest.mark.parametrize("piece_bytes", [1, 7, 10**6])
def test_an_offer_to_upgrade_loses_no_body_nor_the_next_request(served, piece_bytes):
    content = b'{"prompt": "Hi", "echo": true}'
    chunked = head("/v1/completions", b"", "Transfer-Encoding: chunked", *H2C)
    requests = [
        head("/v1/completions", content, *H2C) + content,
        chunked.replace(b"Content-Length: 0\r\n", b"") + b"1e\r\n%b\r\n0\r\n\r\n" % content,
        head("/v1/completions", content, "Connection: close") + content,
    ]
    data = b"".join(requests)
    with served.connect() as client, client.makefile("rb") as replies:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for start in range(0, len(data), piece_bytes):
            client.sendall(data[start : start + piece_bytes])
        assert replies.read().count(b'"text":"Hi Paris"') == 3


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_curl_with_http2(served):
    command = ["curl", "-sS", "--noproxy", "*", "--http2", f"{served.url}/v1/completions", "-d@-"]
    body = json.dumps({"prompt": "Hi", "user": "a" * 2**21})
    reply = subprocess.run(command, input=body, capture_output=True, text=True, check=True)
    assert json.loads(reply.stdout)["choices"][0]["text"] == " Paris"
