"""No client can take more than its share."""

import asyncio
import contextlib
import gc
import json
import threading
import time
import tracemalloc
import urllib.error
import urllib.request

import grpc
import hypothesis
import openai
import pytest
from hypothesis import strategies as st
from starlette.responses import Response
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.support.servers import DEADLINE_S, wait_until
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.jobs import Job
from tokenmill.core.request import Request
from tokenmill.core.server_config import ServerConfig
from tokenmill.pipeline.output.generation import Generation
from tokenmill.server.api import json_size, wire
from tokenmill.server.api.wire import MAX_BODY_BYTES
from tokenmill.server.request_tracker import RequestTracker

HI = [{"role": "user", "content": "Hi"}]
# It soon fills the sockets, and would take minutes to end.
FLOOD = {"prompt": "Hi", "n": 16, "max_tokens": 8000, "ignore_eos": True, "temperature": 0}
FLOOD |= {"stream": True, "logprobs": 20}


@pytest.fixture(scope="module")
def served(babbling):
    with babbling(with_grpc=True) as running:
        yield running


def start_post(server, body):
    connection, content = server.connect(), json.dumps(body)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(content)}\r\n\r\n"
    connection.sendall((head + content).encode())
    return connection


def infer(server, text=b"Hi"):
    request = service_pb2.ModelInferRequest(model_name="m")
    request.inputs.add(name="text_input", datatype="BYTES", shape=[1])
    request.raw_input_contents.append(len(text).to_bytes(4, "little") + text)
    with grpc.insecure_channel(server.grpc_address) as channel:
        return service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request, DEADLINE_S)


def test_requests_beyond_the_limit_get_429_until_one_has_ended(babbling):
    with babbling(ServerConfig(max_concurrent_requests=1), with_grpc=True) as server:
        with server.connect() as first:
            first.sendall(b"POST /v1/completions HTTP/1.1\r\nContent-Length: 9\r\n\r\n")
            wait_until(lambda: server.metrics()["tokenmill:requests_in_flight"] == 1)
            with pytest.raises(openai.RateLimitError) as refusal:
                server.client.completions.create(model="m", prompt="Hi")
            assert refusal.value.response.headers["retry-after"] == "1"
            assert server.post("/", inputs="Hi").json()["error_type"] == "overloaded"
            assert server.post("/v1/messages").json()["error"]["type"] == "rate_limit_error"
            with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
                infer(server)
            assert server.get("/health").status_code == 200
            assert server.get("/info").json()["max_concurrent_requests"] == 1
        wait_until(lambda: server.metrics()["tokenmill:requests_in_flight"] == 0)
        for _ in range(3):  # however a request ends, the next is admitted
            assert server.post("/v1/completions", prompt="").status_code == 400
            assert server.stream("/v1/completions", prompt="Hi", max_tokens=1)
            assert infer(server).outputs


def with_prompt(rest):
    return b'{"prompt": "Hi", ' + rest + b"}"


EXCESSES = {
    "nesting": (lambda: with_prompt(b'"x": ' + b"[" * 10**5 + b"]" * 10**5), 400, "arrays"),
    "depth": (lambda: with_prompt(b'"x": ' + b"[" * 201 + b"]" * 201), 400, "recursion"),
    "n": (lambda: with_prompt(b'"n": 1000000'), 400, "up to 128"),
    "prompt": (lambda: b'{"prompt": "' + b"word " * 1_600_000 + b'"}', 400, "8192 tokens"),
    "prompts": (lambda: json.dumps({"prompt": ["a"] * 4097}).encode(), 400, "over 4096"),
    "stop": (lambda: with_prompt(b'"stop": ["a"' + b',"a"' * 256 + b"]"), 400, "up to 256"),
    "logprobs": (lambda: with_prompt(b'"logprobs": 21'), 400, "up to 20"),
    "schema": (
        lambda: with_prompt(b'"guided_json": {"const": "' + b"a" * 2**18 + b'"}'),
        400,
        "262144",
    ),
    "arrays": (lambda: with_prompt(b'"x": [' + b"[]," * 3_000_000 + b"0]"), 400, "arrays"),
    "strings": (lambda: with_prompt(b'"x": [' + b'"",' * 400_000 + b"0]"), 400, "strings"),
    "values": (lambda: with_prompt(b'"x": [' + b"1," * 4_000_000 + b"0]"), 400, "values"),
    "body": (lambda: b" " * (MAX_BODY_BYTES + 1), 413, "Send less"),
}


@pytest.mark.parametrize("name", EXCESSES)
def test_an_excess_is_refused_in_bounded_memory_and_the_client_can_read_why(served, name):
    """urllib sends all before it reads, and asks for the connection to be closed."""
    make_body, status, cause = EXCESSES[name]
    content = make_body()
    served.complete(prompt="Hi", max_tokens=1)
    tracemalloc.start()
    try:
        with pytest.raises(urllib.error.HTTPError) as refusal:
            urllib.request.urlopen(f"{served.url}/v1/completions", content, DEADLINE_S)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    with refusal.value as response:
        assert response.status == status and cause in json.load(response)["error"]["message"]
    assert peak_bytes < 8 * 2**20 + (status == 400) * 4 * len(content)


def test_a_body_of_no_stated_length_has_the_same_limit(served):
    pieces = (b" " * 2**20 for _ in range(MAX_BODY_BYTES // 2**20 + 1))
    assert served.request("POST", "/v1/completions", content=pieces).status_code == 413


def test_what_a_reply_would_repeat_is_bounded(served):
    text, options = "word " * 60_000, {"n": 128, "truncate_prompt_tokens": 5}
    tgi = {"best_of": 128, "do_sample": True, "truncate": 5}
    for response in [
        served.post("/generate", prompt=text, **options),
        served.post("/", inputs=text, parameters=tgi),
        served.post("/v2/models/m/generate", text_input=text, parameters=options),
    ]:
        assert response.is_client_error and "repeated in each choice" in response.text
    assert served.post("/v2/models/m/generate", text_input="Hi", id=text).status_code == 400


@hypothesis.given(
    st.lists(st.text('\\",[{:a', max_size=6), min_size=2, max_size=5), st.integers(1, 5)
)
def test_only_what_is_outside_strings_is_counted(texts, piece_bytes):
    content = json.dumps([[text] for text in texts]).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_size, "_PIECE_BYTES", piece_bytes)
        patch.setattr(json_size, "MAX_JSON_CONTAINERS", len(texts) + 1)
        json_size.check_json_size(content)
        patch.setattr(json_size, "MAX_JSON_CONTAINERS", len(texts))
        with pytest.raises(InvalidRequestError):
            json_size.check_json_size(content)


def test_no_large_body_is_parsed_on_an_event_loop(served, monkeypatch):
    threads = []

    def check(content):
        if len(content) > 2**15:
            threads.append(threading.current_thread().name)

    monkeypatch.setattr(wire, "check_json_size", check)
    large = json.dumps({"max_tokens": 1}) + " " * 2**15
    tensors = [
        {"name": name, "datatype": "BYTES", "shape": [1], "data": [value]}
        for name, value in {"text_input": "Hi", "sampling_parameters": large}.items()
    ]
    served.complete(prompt="Hi", max_tokens=1, padding=large)
    served.post("/v2/models/m/generate", text_input="Hi", sampling_parameters=large)
    served.post("/v2/models/m/infer", inputs=tensors)
    assert len(threads) >= 5  # Triton's have JSON within JSON
    assert all(name.startswith("tokenmill-small") for name in threads)


def test_a_client_that_stops_reading_is_paused_and_loses_nothing(served):
    def counts():
        metrics = served.metrics()
        return metrics["vllm:num_requests_running"], metrics["vllm:kv_cache_usage_perc"]

    num_before = served.metrics()["vllm:generation_tokens_total"]
    with start_post(served, FLOOD) as connection, connection.makefile("rb") as reply:
        assert b"200" in reply.readline()
        wait_until(lambda: served.metrics()["vllm:generation_tokens_total"] > num_before)
        wait_until(lambda: time.sleep(0.05) or counts() == (0, 0))
        num_sent = served.metrics()["vllm:generation_tokens_total"] - num_before
        assert num_sent < FLOOD["n"] * FLOOD["max_tokens"] / 4
        texts = [""] * FLOOD["n"]
        frames = (json.loads(line[6:]) for line in reply if line.startswith(b"data: "))
        # Past all that the sockets held, and all that waited in the server.
        for count, frame in enumerate(frames):
            (choice,) = frame["choices"]
            texts[choice["index"]] += choice["text"]
            if count > num_sent + 1500:
                break
    alone = served.complete(**FLOOD | {"n": 1, "stream": False, "max_tokens": 600})
    whole = alone["choices"][0]["text"]
    assert all(text and whole.startswith(text[: len(whole)]) for text in texts)


def test_a_client_that_stalls_is_dropped_but_a_slow_reply_is_not(babbling):
    with babbling(client_timeout=0.5) as server, contextlib.ExitStack() as connections:
        stalled = [connections.enter_context(server.connect()) for _ in range(3)]
        stalled[1].sendall(b"POST / HTTP/1.1\r\nHost: ")
        stalled[2].sendall(b"POST / HTTP/1.1\r\nContent-Length: 9\r\n\r\n{")
        assert [connection.recv(1) for connection in stalled] == [b""] * 3

        connections.enter_context(start_post(server, FLOOD))
        wait_until(lambda: time.sleep(0.05) or server.metrics()["tokenmill:requests_total 499"])

        server.app.add_route("/slow", lambda http: time.sleep(1) or Response())
        assert server.get("/slow").status_code == 200


def test_a_crowd_is_accepted_at_once_however_long_the_loops_turns_are(babbling):
    async def count_answered_in_a_few_turns(http):
        with contextlib.ExitStack() as crowd:
            for _ in range(64):
                crowd.enter_context(server.connect()).sendall(b"GET /health HTTP/1.1\r\n\r\n")
            answered = server.app.monitor.metrics.num_requests.labels("/health", 200)
            for _ in range(16):
                await asyncio.sleep(0)
            return Response(str(answered.collect()[0].samples[0].value))

    with babbling() as server:
        server.app.add_route("/turns", count_answered_in_a_few_turns)
        assert server.get("/turns").json() == 64


def test_a_request_is_freed_without_the_collector(served):
    """The server makes full collections rare, since each holds up every stream."""

    def count_alive():
        return sum(
            type(each) in (Generation, Job, Request, RequestTracker) for each in gc.get_objects()
        )

    gc.collect()
    gc.disable()
    try:
        before = count_alive()
        for _ in range(8):
            served.complete(prompt="Hi", max_tokens=2, guided_regex="a+")
            assert served.post("/v1/completions", prompt="").status_code == 400
            assert served.post("/v2/models/m/generate", text_input="").status_code == 400
            with pytest.raises(grpc.RpcError, match="empty"):
                infer(served, b"")
            served.stream("/v1/chat/completions", messages=HI, max_tokens=2)
            with start_post(served, FLOOD) as leaving:
                leaving.recv(1)
        wait_until(lambda: not served.metrics()["vllm:num_requests_running"])
        assert count_alive() - before < 8  # an idle thread or connection may hold its last
    finally:
        gc.enable()


def test_endless_headers_are_refused(served):
    with served.connect() as connection:
        connection.sendall(b"GET / HTTP/1.1\r\nX: " + b"a" * 2**16)
        assert b"headers are over" in connection.makefile("rb").read()
