"""Dialects share routes, and each has its own errors."""

import collections
import re

import httpx2
import jsonschema
import pytest
from fastapi.openapi.models import OpenAPI

from tests.support.reciter import reciting
from tokenmill.core.errors import (
    EngineStoppedError,
    GenerationError,
    UpstreamError,
    UpstreamTimeoutError,
)
from tokenmill.core.server_config import ServerConfig
from tokenmill.server.api.registry import DIALECTS

HI = [{"role": "user", "content": "Hi"}]
# A streamed request, and the way to the message in an error.
STREAMS = {
    "chat": ("/v1/chat/completions", {"messages": HI}, ["error", "message"]),
    "responses": ("/v1/responses", {"input": "Hi"}, ["error", "message"]),
    "anthropic": ("/v1/messages", {"messages": HI, "max_tokens": 9}, ["error", "message"]),
    "tgi": ("/", {"inputs": "Hi"}, ["error"]),
    "triton": ("/v2/models/reciter/generate_stream", {"text_input": "Hi"}, ["error"]),
    "ipex": ("/generate", {"inputs": "Hi", "req_type": "chat"}, ["detail"]),
    "vllm": ("/generate", {"prompt": "Hi"}, ["error", "message"]),
    "ollama": ("/api/chat", {"model": "reciter", "messages": HI}, ["error"]),
}


@pytest.fixture(scope="module")
def served():
    with reciting() as running:
        yield running


def speaker(reply):
    if isinstance(reply, list):
        return "IPEX-LLM" if isinstance(reply[0], str) else "TGI"
    marks = {"generated_text": "TGI", "text": "vLLM", "count": "vLLM", "choices": "OpenAI"}
    return next(name for key, name in marks.items() if key in reply)


@pytest.mark.parametrize("setting", ["tgi", "ipex"])
def test_a_shared_route_goes_by_the_body(setting):
    either = {"tgi": "TGI", "ipex": "IPEX-LLM"}[setting]
    with reciting(ServerConfig(generate_dialect=setting)) as served:
        served.source.say("a")
        for route, body, name in [
            ("/", {"prompt": "Hi"}, "vLLM"),
            ("/", {"messages": HI, "prompt": None}, "OpenAI"),
            ("/", {"inputs": "Hi"}, "TGI"),
            ("/generate", {"prompt": "Hi", "messages": None}, "vLLM"),
            ("/generate", {"messages": HI}, "OpenAI"),
            ("/generate", {"inputs": "Hi", "req_type": "completion"}, "IPEX-LLM"),
            ("/generate", {"inputs": "Hi", "parameters": {"min_new_tokens": 0}}, "IPEX-LLM"),
            ("/generate", {"inputs": "Hi", "parameters": {"details": False}}, "TGI"),
            ("/generate", {"inputs": "Hi", "parameters": {"top_k": 1, "seed": None}}, either),
            ("/tokenize", {"inputs": "Hi"}, "TGI"),
            ("/tokenize", {"prompt": "Hi"}, "vLLM"),
        ]:
            assert speaker(served.post(route, **body).json()) == name, (route, body)


def test_every_route_has_one_dialect_that_takes_what_is_left():
    endpoints = [endpoint for dialect in DIALECTS for endpoint in dialect.endpoints]
    takers = collections.Counter((e.method, e.path) for e in endpoints if e.when is None)
    assert takers == {(e.method, e.path): 1 for e in endpoints}


@pytest.mark.parametrize("dialect", STREAMS)
def test_a_failure_is_a_status_before_the_first_event_and_a_last_frame_after_it(served, dialect):
    route, body, way = STREAMS[dialect]
    for kind, status in [
        (GenerationError, 424 if dialect == "tgi" else 500),
        (UpstreamError, 502),
        (EngineStoppedError, 503),
        (UpstreamTimeoutError, 504),
    ]:
        served.source.say(then=kind("Gone."))
        response = served.post(route, stream=True, **body)
        found = response.json()
        for key in way:
            found = found[key]
        assert (response.status_code, found) == (status, "Gone.")

    served.source.say("Partly", then=UpstreamError("Gone."))
    assert served.post(route.removesuffix("_stream"), stream=False, **body).status_code == 502
    response = served.post(route, stream=True, **body)
    *earlier, last = re.split("\0|\n\n|(?<=})\n(?={|$)", response.text)[:-1]
    assert response.status_code == 200 and "Part" in "".join(earlier) and "Gone." in last


def test_errors_outside_any_handler_take_the_shape_of_the_paths_dialect(served):
    for response, status, keys in [
        (served.get("/v1/messages"), 405, {"type", "error"}),
        (served.post("/v1/messages/batches"), 404, {"type", "error"}),
        (served.get("/generate"), 405, {"error", "error_type"}),
        (httpx2.post(served.url + "/generate", content="{"), 422, {"error", "error_type"}),
        (served.get("/nothing"), 404, {"error"}),
    ]:
        assert (response.status_code, response.json().keys()) == (status, keys)
    assert served.get("/v2/nothing").json()["error"].startswith("There is no route GET /v2/nothing")


@pytest.mark.parametrize(
    ("method", "path", "nearest"),
    [
        ("POST", "/v1/v1/chat/completions", "POST /v1/chat/completions"),
        ("POST", "/chat/completions", "POST /v1/chat/completions"),
        ("POST", "/v1/v1/messages", "POST /v1/messages"),
        ("POST", "/v1/chat/completion", "POST /v1/chat/completions"),
        ("POST", "/api/v1/chat/completions", "POST /v1/chat/completions"),
        ("POST", "/v1/api/chat", "POST /api/chat"),
        ("POST", "/api/api/generate", "POST /api/generate"),
        ("GET", "//v1/models", "GET /v1/models"),
        ("GET", "/models", "GET /v1/models"),
        ("GET", "/v1/health", "GET /health"),
        ("GET", "/api/chat", "POST /api/chat"),
        ("GET", "/favicon.ico", None),
        ("GET", "/a" * 2000, None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_wrong_route_is_told_the_nearest(served, method, path, nearest):
    response = served.request(method, path)
    assert response.status_code in (404, 405)
    assert re.findall(r"Did you mean (.*)\?", response.text) == [nearest] * bool(nearest)


def test_the_schema_describes_every_route_and_each_body_of_a_shared_one(served):
    schema = served.get("/openapi.json").json()
    OpenAPI.model_validate(schema)
    for endpoint in (endpoint for dialect in DIALECTS for endpoint in dialect.endpoints):
        operation = schema["paths"][endpoint.path.replace(":path", "")][endpoint.method.lower()]
        assert [p["name"] for p in operation["parameters"]] == re.findall(r"{(\w+)", endpoint.path)
    for definition in schema["components"]["schemas"].values():
        jsonschema.Draft202012Validator.check_schema(definition)

    content = schema["paths"]["/generate"]["post"]["requestBody"]["content"]
    validator = jsonschema.Draft202012Validator(schema | content["application/json"]["schema"])
    assert all(map(validator.is_valid, [{"prompt": "Hi"}, {"inputs": "Hi"}, {"messages": HI}]))
    assert not validator.is_valid({"inputs": 1})
