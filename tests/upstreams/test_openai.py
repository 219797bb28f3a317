"""Fronting an OpenAI-compatible server: our own, and one that misbehaves on request."""

import contextlib
import http.server
import json
import threading

import openai
import pytest

from tests.support.checkpoints import SMOLLM
from tests.support.servers import DEADLINE_S
from tokenmill import LLM, SamplingParams
from tokenmill.core.errors import LoadError

KEY = "sk-not-for-logs"
TOOL = {"type": "function", "function": {"name": "f"}}


def test_our_own_server_answers_as_it_does_directly(server, front):
    fronted = front(server.url, tokenizer=SMOLLM, max_model_len=None)
    (info,) = fronted.client.models.list()
    assert (info.id, info.max_model_len) == (SMOLLM, 512)
    messages = [{"role": "user", "content": "Say <|im_end|> twice."}]
    for options in [
        {"temperature": 0.9, "seed": 5, "top_k": 9, "logprobs": True, "top_logprobs": 1},
        {"temperature": 0, "guided_regex": "!!a", "stop_token_ids": [17], "logit_bias": {"17": 99}},
        {"temperature": 0, "guided_choice": ["yes"], "min_tokens": 4},
        {"temperature": 0, "tools": [TOOL], "tool_choice": "required"},
        {"temperature": 0, "logit_bias": {"2": 100}, "min_tokens": 2},
    ]:
        direct, through = (
            each.post("/v1/chat/completions", messages=messages, max_tokens=4, **options).json()
            for each in (server, fronted)
        )
        assert through["choices"] == direct["choices"]
        assert through["usage"]["total_tokens"] == direct["usage"]["total_tokens"]


def test_a_cache_salt_goes_upstream(server):
    prompt = list(range(3000, 3040))
    with LLM(server.url, tokenizer=SMOLLM) as llm:
        llm.generate(prompt, SamplingParams(max_tokens=1, cache_salt="mine"))
    usages = [
        server.complete(prompt=prompt, max_tokens=1, cache_salt=s)["usage"] for s in ("mine", None)
    ]
    assert [usage["prompt_tokens_details"]["cached_tokens"] > 0 for usage in usages] == [
        True,
        False,
    ]


def test_our_own_triton_routes_can_be_fronted(server, front):
    url = f"{server.url.replace('http', 'triton')}/{SMOLLM}"
    body = {"prompt": "One, two,", "max_tokens": 3, "temperature": 0}
    direct, through = (each.complete(**body) for each in (server, front(url, tokenizer=SMOLLM)))
    assert through["choices"] == direct["choices"]


def chunk(text, reason=None):
    return {"choices": [{"index": 0, "text": text, "finish_reason": reason}]}


class PlainServer(http.server.BaseHTTPRequestHandler):
    """Knows only OpenAI's parameters. Its server's `script` has chunks, and what else to do."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.answer(
            200,
            {"data": [{"id": name, "owned_by": self.server.owner} for name in self.server.models]},
        )

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append(body | {"key": self.headers["authorization"]})
        if not (self.server.takes_ids or isinstance(body["prompt"], str)):
            return self.answer(400, {"error": {"message": "prompt must be a string"}})
        if isinstance(status := self.server.script[0], int):
            return self.answer(
                status, {"error": {"message": f"Not {self.headers['authorization']}"}}
            )
        self.send_response(200)
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for step in self.server.script:
            if step in ("hang", "die"):
                self.close_connection = True
                if step == "hang" and not self.rfile.read(1):
                    self.server.was_left.set()
                return None
            frame = f": keep-alive\r\n\r\ndata: {json.dumps(step)}\r\n\r\n".encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(frame), frame))
        return self.wfile.write(b"0\r\n\r\n")

    def answer(self, status, content):
        self.send_response(status)
        self.send_header("content-length", str(len(json.dumps(content))))
        self.send_header("connection", "close")
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def plain():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), PlainServer) as upstream:
        upstream.url = f"http://127.0.0.1:{upstream.server_port}/v1/"
        upstream.models, upstream.takes_ids, upstream.requests = ["m"], True, []
        upstream.owner = "x"
        upstream.script, upstream.was_left = [chunk("a", "length")], threading.Event()
        threading.Thread(target=upstream.serve_forever, args=(0.01,)).start()
        with contextlib.closing(upstream.socket):
            yield upstream
            upstream.shutdown()


@pytest.mark.parametrize(("takes_ids", "sent"), [(True, [0, 3]), (False, "!")])
def test_a_plain_server_gets_only_what_it_knows(plain, front, takes_ids, sent):
    plain.takes_ids = takes_ids
    server = front(plain.url)
    usage = {"choices": [], "usage": {"completion_tokens": 7}}
    plain.script = [chunk("one"), chunk(" two", "stop"), usage]
    reply = server.complete(prompt="!", temperature=0, logit_bias={"9": 2})
    assert (reply["choices"][0]["text"], reply["usage"]["completion_tokens"]) == ("one two", 7)
    assert plain.requests[-1] == {
        **{"model": "m", "prompt": sent, "max_tokens": 16, "temperature": 0, "key": None},
        **{"logit_bias": {"9": 2}, "stream": True, "stream_options": {"include_usage": True}},
    }
    for name, value in {"top_k": 3, "ignore_eos": True, "guided_regex": "a"}.items():
        refusal = server.post("/v1/completions", prompt="!", **{name: value})
        assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, name)


@pytest.mark.parametrize(
    "ending",
    [
        chunk("\ud800", "stop"),
        chunk(7, "stop"),
        "die",
        {"error": {"message": "no memory"}},
        ["no object"],
        {"choices": [7]},
        {},
    ],
)
def test_a_stream_that_breaks_off(plain, front, ending):
    server = front(plain.url)
    plain.script = [chunk("a"), ending]
    assert server.post("/v1/completions", prompt="!").status_code == 502
    chunks = server.client.completions.create(model="m", prompt="!", stream=True)
    assert next(chunks).choices[0].text == "a"
    with pytest.raises(openai.APIError, match="The upstream server at"):
        next(chunks)


@pytest.mark.parametrize(("owner", "sent"), [("vllm", [-2, None]), ("x", [None, None])])
def test_a_priority_goes_to_a_server_that_knows_it(plain, byte_tokenizer, owner, sent):
    plain.owner = owner
    with LLM(plain.url, tokenizer=byte_tokenizer, max_model_len=50) as llm:
        for priority in (-2, 0):
            llm.generate("Hi", SamplingParams(max_tokens=1), priority=[priority])
    assert [request.get("priority") for request in plain.requests[-2:]] == sent


def test_a_server_that_is_slow_and_then_down(plain, front):
    server = front(plain.url, upstream_timeout=0.5)
    plain.script = ["hang"]
    assert server.post("/v1/completions", prompt="!", stream=True).status_code == 504
    assert plain.was_left.wait(DEADLINE_S)
    plain.shutdown()
    plain.socket.close()
    assert server.post("/v1/completions", prompt="!", stream=True).status_code == 502


def test_the_key_goes_upstream_and_nowhere_else(plain, front, byte_tokenizer, monkeypatch, caplog):
    monkeypatch.setenv("TOKENMILL_UPSTREAM_API_KEY", f"{KEY}\r\n")
    server = front(plain.url)
    for status, ours in {400: 400, 401: 502, 500: 502}.items():
        plain.script = [status]
        response = server.post("/v1/completions", prompt="!")
        assert response.status_code == ours and "Not Bearer ***" in response.text
    assert plain.requests[-1]["key"] == f"Bearer {KEY}"
    with pytest.raises(LoadError, match=r"Not Bearer \*\*\*"):
        LLM(plain.url, tokenizer=byte_tokenizer)
    assert "Not Bearer" in caplog.text and KEY not in caplog.text


def test_one_of_several_models_must_be_named(plain, front):
    plain.models = ["m", "n"]
    with pytest.raises(LoadError, match="--upstream-model one of the server's: m, n"):
        front(plain.url)
    assert front(plain.url, upstream_model="n").complete(prompt="!")["model"] == "n"


@pytest.mark.parametrize(
    "url",
    [
        "triton://127.0.0.1/model",
        "triton://127.0.0.1:8000",
        "ftp://127.0.0.1",
        "http://",
        f"http://127.0.0.1:{KEY}",
        f"http://user:{KEY}@127.0.0.1",
        f"http://127.0.0.1/v1?key={KEY}",
    ],
)
def test_a_faulty_url(url):
    with pytest.raises(LoadError, match="URL") as refusal:
        LLM(url)
    assert KEY not in str(refusal.value)
