"""Every route is charged before it works, waits its turn, and stops when its client leaves."""

import contextlib
import json
import re
import select
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from starlette.responses import Response
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.support.encoders import save_encoder
from tests.support.reciter import Reciter
from tests.support.servers import DEADLINE_S, serve_in_thread, wait_until
from tokenmill.core import budget
from tokenmill.core.config import ModelConfig
from tokenmill.core.server_config import ServerConfig
from tokenmill.loader.load import load
from tokenmill.server import api, exchange
from tokenmill.server.api.registry import DIALECTS
from tokenmill.server.registry import ModelRegistry

FLAG = "--max-request-memory"
MIB = 2**20


def chat(text):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 4}


def tensors(text):
    return {"inputs": [{"name": "text_input", "datatype": "BYTES", "shape": [1], "data": [text]}]}


def classify(text):
    return {"model": "classifier", "input": text, "truncate": True}


def rerank(text, key="documents"):
    return {"model": "classifier", "query": "a", key: [text]}


def score(text):
    return {"model": "classifier", "queries": "a", "documents": text, "truncate": True}


def unread(text):
    """For a route that reads no body."""


def untokenized(text):
    return {"model": text, "lora_name": text, "lora_path": "."}


# For each dialect's POST routes, a body that has some text tokenized. A new route needs one.
BODIES = {
    "OpenAI": {
        "/v1/chat/completions": chat,
        "/": chat,
        "/generate": chat,
        "/v1/completions": lambda text: {"prompt": text},
        "/v1/responses": lambda text: {"input": text},
        "/tokenize": lambda text: {"prompt": text},
        "/detokenize": lambda text: {"tokens": [5] * len(text)},
        "/v1/embeddings": lambda text: {"input": text, "truncate": True},
    },
    "Anthropic": {"/v1/messages": chat, "/v1/messages/count_tokens": chat},
    "vLLM": dict.fromkeys(["/", "/generate"], lambda text: {"prompt": text})
    | dict.fromkeys(["/classify", "/pooling"], classify)
    | dict.fromkeys(["/score", "/v1/score"], score)
    | dict.fromkeys(["/rerank", "/v1/rerank", "/v2/rerank"], rerank)
    | dict.fromkeys(["/v1/embed", "/v2/embed"], lambda text: {"model": "embedder", "texts": [text]})
    | dict.fromkeys(["/v1/load_lora_adapter", "/v1/unload_lora_adapter"], untokenized),
    "TEI": dict.fromkeys(["/", "/embed", "/predict"], lambda text: {"inputs": text})
    | {
        "/similarity": lambda text: {"inputs": {"source_sentence": "a", "sentences": [text]}},
        "/rerank": lambda text: rerank(text, "texts"),
    },
    "Ollama": {
        "/api/chat": lambda text: chat(text) | {"model": "reciter"},
        "/api/generate": lambda text: {"model": "reciter", "prompt": text},
        "/api/embed": lambda text: {"model": "embedder", "input": text},
        "/api/embeddings": lambda text: {"model": "embedder", "prompt": text},
    }
    | dict.fromkeys(["/api/show", "/api/pull"], untokenized)
    | dict.fromkeys(["/api/create", "/api/copy", "/api/push"], unread),
    "IPEX-LLM": dict.fromkeys(
        ["/generate", "/generate_stream"], lambda text: {"inputs": text, "req_type": "chat"}
    ),
    "TGI": dict.fromkeys(
        ["/", "/generate", "/generate_stream", "/tokenize"], lambda text: {"inputs": text}
    ),
    "Triton": {
        "/v2/models/{name:path}/infer": tensors,
        "/v2/models/{name:path}/generate": lambda text: {"text_input": text},
        "/v2/models/{name:path}/generate_stream": lambda text: {"text_input": text},
        "/v2/repository/index": unread,
    },
}
POSTS = [(d.name, e.path) for d in DIALECTS for e in d.endpoints if e.method == "POST"]


@contextlib.contextmanager
def start(before=(), after=(), **settings):
    source = Reciter()
    source.say("Hello")
    models = ModelRegistry.of(*before, source.model, *after)
    with serve_in_thread(models, ServerConfig(**settings), with_grpc=True) as server:
        server.source, server.pool = source, server.app.monitor.pool
        yield server
        wait_until(lambda: server.pool.used_bytes == server.pool.num_waiting == 0)


@pytest.fixture(scope="module")
def poolers(tmp_path_factory):
    """Returns new models on each call, since a server closes its own."""
    folders = {name: tmp_path_factory.mktemp(name) for name in ("embedder", "classifier")}
    save_encoder("bert", folders["embedder"], max_position_embeddings=4096)
    kind = "AutoModelForSequenceClassification"
    save_encoder("bert", folders["classifier"], kind, num_labels=1, max_position_embeddings=4096)
    return lambda: [
        load(ModelConfig(model=str(folder), served_model_name=name, threads=1)).model
        for name, folder in folders.items()
    ]


@pytest.fixture(scope="module")
def tight(poolers):
    with start(after=poolers(), max_request_memory="2MiB") as server:
        yield server


@pytest.fixture(scope="module")
def tight_tei(poolers):
    """`POST /` is TEI's only if the first model does not chat."""
    with start(before=poolers(), max_request_memory="2MiB") as server:
        yield server


@pytest.fixture(scope="module")
def served():
    with start(max_request_memory="256MiB", request_memory_pool="16MiB") as server:
        yield server


def start_post(server, path="/v1/completions", **body):
    connection, content = server.connect(), json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(content)}\r\n\r\n"
    connection.sendall((head + content).encode())
    return connection


def grpc_request(text, datatype="BYTES"):
    request = service_pb2.ModelInferRequest(model_name="reciter")
    request.inputs.add(name="text_input", datatype=datatype, shape=[1])
    request.raw_input_contents.append(len(text).to_bytes(4, "little") + text.encode())
    return request


@contextlib.contextmanager
def grpc_stub(server):
    with grpc.insecure_channel(server.grpc_address) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


@contextlib.contextmanager
def pool_filled_by_large_requests(server):
    allocations = [server.pool.open() for _ in range(3)]
    for allocation, num_mib in zip(allocations, (4, 6, 100), strict=True):
        assert server.pool.try_resize(allocation, num_mib * MIB)
    try:
        yield
    finally:
        for allocation in allocations:
            server.pool.close(allocation)


def num_hang_ups(server):
    return server.metrics()["tokenmill:requests_total 499"]


@pytest.mark.parametrize(("dialect", "path"), POSTS)
def test_every_route_is_charged_for_its_body_and_for_its_work(tight, tight_tei, dialect, path):
    server = tight_tei if dialect == "TEI" else tight
    make_body, url = BODIES[dialect][path], path.replace("{name:path}", "reciter")
    if make_body is unread:
        large, empty = (server.request("POST", url, content=b"not JSON" * n) for n in (MIB, 0))
        assert (large.status_code, large.text) == (empty.status_code, empty.text)
        return
    refusals = [(" " * MIB, "the body")]
    if make_body is not untokenized:
        assert server.post(url, **make_body("1 ")).status_code == 200
        refusals.append(("1 " * 5000, "tokenizing"))
    for text, cause in refusals:
        response = server.post(url, **make_body(text))
        assert response.status_code in (400, 413, 422), response.text
        assert re.search(f"{cause}.*limit is 2.0 MiB.*{FLAG}", response.text), response.text


def test_a_route_that_is_added_later_is_charged_too(tight):
    async def read(http):
        return Response(str(len(await http.body())))

    tight.app.add_route("/added", read, ["POST"])
    assert tight.request("POST", "/added", content=b"abc").text == "3"
    for content in (b" " * MIB, (b" " * 2**16 for _ in range(16))):
        assert FLAG in tight.request("POST", "/added", content=content).text


def test_no_dialect_starts_work_on_threads_of_its_own():
    for path in Path(api.__file__).parent.rglob("*.py"):
        assert not re.search("threadpool|to_thread|Executor|threading.Thread", path.read_text()), (
            path
        )


def test_grpc_is_charged_for_its_messages_and_for_its_work(tight):
    requests = [grpc_request("1 " * 5000), grpc_request(" " * MIB)]
    with grpc_stub(tight) as stub:
        for request in [*requests, grpc_request("1" * 50_000, "INT8")]:
            with pytest.raises(grpc.RpcError, match=FLAG):
                stub.ModelInfer(request, DEADLINE_S)
        replies = stub.ModelStreamInfer(iter([*requests, grpc_request("Hi")]), DEADLINE_S)
        assert sorted(FLAG in reply.error_message for reply in replies) == [False, True, True]


LONG = {"prompt": [5] * 2000, "max_tokens": 1}
MULTIPLIERS = {
    "prompt_logprobs": LONG | {"prompt_logprobs": 20, "n": 128},
    "echo": {"prompt": [[5] * 2000] * 32, "max_tokens": 1, "echo": True, "logprobs": 20},
    "max_tokens": {"prompt": "Hi", "n": 128, "logprobs": 20, "max_tokens": 999, "ignore_eos": True},
}


@pytest.mark.parametrize("name", MULTIPLIERS)
def test_a_reply_that_would_be_too_large_is_refused_before_the_model_runs(served, name):
    served.source.job = None
    response = served.post("/v1/completions", **MULTIPLIERS[name])
    assert response.status_code == 400 and FLAG in response.text
    assert response.json()["error"]["param"] == name and served.source.job is None


def test_a_reply_that_outgrows_the_limit_ends_but_a_stream_of_it_goes_on(tight):
    body = {"prompt": "Hi", "logprobs": 5, "max_tokens": 1000}
    assert tight.post("/v1/completions", **body).status_code == 200  # it might have, but did not
    tight.source.say("word " * 900)
    try:
        assert "the reply so far" in tight.post("/v1/completions", **body).text
        assert len(tight.stream("/v1/completions", **body)) > 900
    finally:
        tight.source.say("Hello")


def test_what_reasonable_clients_send_passes_under_the_smallest_defaults(served):
    scoring = {"prompt": [[5] * 2000] * 32, "max_tokens": 1, "echo": True, "logprobs": 1}
    assert len(served.complete(**scoring)["choices"]) == 32
    assert len(served.complete(prompt=["Hi"] * 512, max_tokens=1)["choices"]) == 512
    code = "def f(x):\n    return {'a': x[0] + 1}  # a comment\n" * 5000
    assert served.post("/v1/messages/count_tokens", **chat(code)).json()["input_tokens"] > 100_000


def test_large_requests_wait_for_memory_while_small_ones_pass(served):
    large = {"prompt": "Hi", "user": "a" * MIB}
    with ThreadPoolExecutor(1) as client, grpc_stub(served) as stub:
        with pool_filled_by_large_requests(served):
            waiting = client.submit(served.complete, **large)
            wait_until(lambda: served.metrics()["tokenmill:requests_waiting_for_memory"] == 1)
            assert served.complete(prompt="Hi") and stub.ModelInfer(grpc_request("Hi"))
            with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):  # it is read already
                stub.ModelInfer(grpc_request(" " * MIB))
            assert not waiting.done()
        assert waiting.result()["choices"][0]["text"] == "Hello"


def test_a_stalled_upload_loses_its_memory_once_others_wait_for_it(served, monkeypatch):
    monkeypatch.setattr(exchange, "_UPLOAD_GRACE_S", 0.05)
    head = b"POST /v1/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n{" % (30 * MIB)
    with served.connect() as stalled:
        stalled.sendall(head)
        wait_until(lambda: served.pool.used_bytes > 30 * MIB)
        assert served.complete(prompt=[5] * 500, prompt_logprobs=20, max_tokens=1)
        assert b" 408 " in stalled.recv(100)


def test_shutting_down_answers_those_that_wait_for_memory():
    with start(request_memory_pool="16MiB") as server, pool_filled_by_large_requests(server):
        body = {"prompt": [5] * 500, "prompt_logprobs": 20}
        with start_post(server, **body) as client:
            wait_until(lambda: server.pool.num_waiting)
            server.app.close()
            assert b" 503 " in client.recv(100)


def test_work_that_had_to_wait_halfway_gives_the_same_reply(served):
    body = {"prompt": [[5] * 1000] * 20, "max_tokens": 1, "echo": True, "logprobs": 0}
    with ThreadPoolExecutor(1) as client:
        with pool_filled_by_large_requests(served):
            waiting = client.submit(served.complete, **body)
            wait_until(lambda: served.pool.num_waiting == 1)
        assert waiting.result()["choices"] == served.complete(**body)["choices"]


def test_too_many_costly_waiters_get_429_and_hanging_up_frees_the_rest(served):
    body, before = {"prompt": [5] * 500, "prompt_logprobs": 20}, num_hang_ups(served)
    body["user"] = "a" * 8000
    num_refusals = served.metrics()["tokenmill:requests_total 429"]
    with pool_filled_by_large_requests(served), contextlib.ExitStack() as clients:
        waiters = [clients.enter_context(start_post(served, **body)) for _ in range(100)]
        (refused, *_), _, _ = select.select(waiters, [], [], DEADLINE_S)
        reply = refused.recv(2**16)
        assert b" 429 " in reply and b"retry-after: 1" in reply
        wait_until(
            lambda: (
                served.pool.num_waiting + served.metrics()["tokenmill:requests_total 429"]
                == 100 + num_refusals
            )
        )
        num_waiting = served.pool.num_waiting
        assert served.complete(prompt="Hi")
        clients.close()
        wait_until(lambda: num_hang_ups(served) - before == num_waiting > 50)
        assert served.pool.num_waiting == 0


def test_small_work_passes_large_and_hanging_up_stops_a_list_of_prompts(served, monkeypatch):
    checked, may_go_on = [], threading.Event()

    def check(job):
        if len(job.prompt_ids) == 3:
            with budget.scratch(100 * MIB, "a costly check"):
                checked.append(job)
                may_go_on.wait(DEADLINE_S)

    monkeypatch.setattr(served.source, "check", check)
    before = num_hang_ups(served)
    with contextlib.ExitStack() as clients:
        for _ in range(8):
            clients.enter_context(start_post(served, prompt=[[5, 5, 5]] * 100))
        wait_until(lambda: checked and served.metrics()["tokenmill:requests_in_flight"] == 8)
        assert served.complete(prompt="Hi")
    wait_until(lambda: num_hang_ups(served) - before == 8)
    assert served.pool.used_bytes > 0  # by the work that has yet to notice
    may_go_on.set()
    wait_until(lambda: served.pool.used_bytes == 0)
    assert len(checked) == 1


def test_a_reply_stays_charged_until_its_client_has_read_it(served):
    served.source.say(*["a"] * 100)
    body = {"prompt": "a" * 150_000, "n": 100, "truncate_prompt_tokens": 5}
    with start_post(served, "/generate", **body) as client:
        client.recv(1)
        served.source.say("Hello")
        assert served.complete(prompt="Hi") and served.pool.used_bytes > 100 * 150_000
    wait_until(lambda: served.pool.used_bytes == 0)


def test_prompts_share_one_grammar_and_jobs_name_their_client_and_request(monkeypatch):
    with start(api_key=("first", "second")) as server, grpc_stub(server) as stub:
        jobs = []
        monkeypatch.setattr(server.source, "check", jobs.append)
        many = {"prompt": ["a"] * 40, "guided_regex": "H.*", "priority": 3}
        for key, path, body in [
            ("first", "/v1/completions", many),
            ("second", "/generate", {"prompt": "a", "priority": -1}),
            ("first", "/v2/models/reciter/generate", {"text_input": "a", "priority": 3}),
        ]:
            headers = {"x-api-key": key, "x-request-id": "same"}
            assert server.request("POST", path, headers, json=body).status_code == 200
        stub.ModelInfer(grpc_request("a"), DEADLINE_S, [("x-api-key", "second")])
    *listed, second, third, fourth = jobs
    assert len({(id(job.constraint), job.request_id, job.priority) for job in listed}) == 1
    lasts = [listed[-1], second, third, fourth]
    assert [job.priority for job in lasts] == [3, -1, 2, 0]
    assert [job.client_id for job in lasts] == ["key-0", "key-1", "key-0", "key-1"]
    assert len({job.request_id for job in lasts}) == 4
