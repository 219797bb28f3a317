"""Keys, origins and tenants."""

import contextlib
import functools
import re

import anthropic
import grpc
import openai
import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.testclient import TestClient
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.support.reciter import Reciter
from tests.support.scripted_events import ScriptedEvents, say
from tests.support.servers import DEADLINE_S, serve_in_thread
from tokenmill.core.errors import LoadError
from tokenmill.core.server_config import ServerConfig
from tokenmill.server.app import App
from tokenmill.server.keys import Keys
from tokenmill.server.origins import Origins
from tokenmill.server.registry import ModelRegistry

HI = [{"role": "user", "content": "Hi"}]
PAGE = "https://app.example"
OPEN = {
    "/",
    "/health",
    "/health/live",
    "/ping",
    "/v2/health/live",
    "/v2/health/ready",
    "/playground/{name}",
}


def scripted(**settings):
    return serve_in_thread(ScriptedEvents(say("Hi")), ServerConfig(**settings))


@pytest.fixture(scope="module")
def keyed():
    source = Reciter()
    source.say("Hello")
    config = ServerConfig(api_key=("first", "second"), allowed_origins=(PAGE,))
    with serve_in_thread(source.model, config, with_grpc=True) as running:
        running.app.add_route("/added/later", lambda http: Response())
        yield running


@pytest.fixture(scope="module")
def keyless():
    with scripted() as running:
        yield running


def routes_of(server):
    for route in server.app.routes:
        for method in route.methods:
            yield method, route.path_format, re.sub(r"{\w+}", "main.js", route.path_format)


def test_every_route_but_health_and_the_playground_needs_a_key(keyed):
    found_open = set()
    for method, template, path in routes_of(keyed):
        if (status := keyed.request(method, path).status_code) == 401:
            assert keyed.request(method, path, {"x-api-key": "first"}).status_code != 401
        else:
            assert status == 200 and method in ("GET", "HEAD"), (method, path)
            found_open.add(template)
    assert found_open == OPEN
    for path in (
        "/nothing",
        "/health/",
        "//metrics",
        "/playground/..%2Fmetrics",
        "/metrics?/health",
    ):
        assert keyed.get(path).status_code == 401


def test_every_grpc_method_but_health_needs_a_key(keyed):
    (service,) = service_pb2.DESCRIPTOR.services_by_name.values()
    with grpc.insecure_channel(keyed.grpc_address) as channel:

        def code_of(method, *metadata):
            call = channel.unary_stream(f"/{service.full_name}/{method.name}")
            replies = call(b"", DEADLINE_S, metadata)
            with contextlib.suppress(grpc.RpcError):
                list(replies)
            return replies.code()

        def passing(*metadata):
            refused = grpc.StatusCode.UNAUTHENTICATED
            return {m.name for m in service.methods if code_of(m, *metadata) != refused}

        assert passing() == passing(("x-api-key", "firs")) == {"ServerLive", "ServerReady"}
        assert passing(("authorization", "Bearer second")) == set(service.methods_by_name)
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        with pytest.raises(grpc.RpcError, match="needs an API key"):
            stub.ServerMetadata(service_pb2.ServerMetadataRequest())


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": "Bearer first"}, 200),
        ({"Authorization": "bearer  second"}, 200),
        ({"X-Api-Key": "second", "Authorization": "Basic cHJveHk="}, 200),
        ({"Authorization": "first"}, 401),
        ({"Authorization": "Bearer"}, 401),
        ({"Authorization": "Bearer firstsecond"}, 401),
        ({"X-Api-Key": "FIRST"}, 401),
        ({"X-Api-Key": "é".encode()}, 401),
    ],
)
def test_the_forms_of_a_key(keyed, headers, status):
    assert keyed.request("GET", "/v1/models", headers).status_code == status


def test_each_client_understands_the_refusal(keyed):
    with pytest.raises(openai.AuthenticationError, match="key is wrong") as refusal:
        keyed.client.models.list()
    assert refusal.value.code == "invalid_api_key"
    assert refusal.value.response.headers["www-authenticate"] == "Bearer"
    assert keyed.client.with_options(api_key="first").models.list().data

    def ask(key):
        client = anthropic.Anthropic(base_url=keyed.url, api_key=key)
        return client.messages.create(model="reciter", messages=HI, max_tokens=9)

    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        ask("wrong")
    assert ask("second").content[0].text == "Hello"
    assert keyed.post("/", inputs="Hi").json()["error_type"] == "unauthorized"
    assert keyed.post("/", prompt="Hi").json()["error"]["code"] == "invalid_api_key"


def test_a_mounted_app_is_guarded_too():
    outer = Starlette()
    outer.mount("/llm", App(ModelRegistry.of(ScriptedEvents()), ServerConfig(api_key=("k",))))
    client = TestClient(outer)
    assert [client.get(f"/llm/{p}").status_code for p in ("health", "version")] == [200, 401]


def test_a_file_of_keys_as_users_save_it(tmp_path):
    path = tmp_path / "keys"
    read = functools.partial(Keys, ServerConfig(api_key=("flag",), api_key_file=str(path)))
    with pytest.raises(LoadError, match="Cannot read"):
        read()
    path.write_bytes(b"\xef\xbb\xbfone \r\n\r\n# a comment\r\n\ttwo")
    for key in ("flag", "one", "two"):
        read().check([("x-api-key", key)])
    for content, message in [
        (b"\n# none\n", "holds no key"),
        (b"one\nsecret words", "Line 2"),
        ("one".encode("utf-16"), "not UTF-8"),
    ]:
        path.write_bytes(content)
        with pytest.raises(LoadError, match=message) as error:
            read()
        assert "secret" not in str(error.value)
    with pytest.raises(LoadError, match="not one key"):
        Keys(ServerConfig(api_key=("",)))  # as from an unset variable of the shell


@pytest.mark.parametrize(
    ("address", "keys", "warns"),
    [("0.0.0.0", (), True), ("::", (), True), ("::1", (), False), ("0.0.0.0", ("k",), False)],
)
def test_listening_beyond_loopback_without_a_key_warns(caplog, address, keys, warns):
    Keys(ServerConfig(api_key=keys)).warn_if_exposed(address)
    assert ("without a key" in caplog.text) == warns


def test_another_sites_page_can_use_no_route_of_a_keyless_server(keyless):
    for method, template, path in routes_of(keyless):
        response = keyless.request(method, path, {"Origin": PAGE})
        assert response.status_code == (200 if template in OPEN and method != "POST" else 403)
        assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "any.example"}, 200),
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
        ({"Host": "[::1]:8000", "Origin": "http://[::1]:8000"}, 200),
        ({"Origin": PAGE, "Sec-Fetch-Site": "same-origin"}, 200),  # behind a proxy with TLS
        ({"Origin": PAGE, "Sec-Fetch-Site": "cross-site"}, 403),
        ({"Host": "localhost:8000", "Origin": "http://localhost:3000"}, 403),
        ({"Origin": "null"}, 403),
        # What a browser sends after DNS rebinding.
        ({"Host": "rebound.example:8000", "Origin": "http://rebound.example:8000"}, 403),
        ({"Host": "127.0.0.1.example", "Origin": "http://127.0.0.1.example"}, 403),
    ],
)
def test_which_posts_a_keyless_server_takes(keyless, headers, status):
    response = keyless.request("POST", "/v1/chat/completions", headers, json={"messages": HI})
    assert response.status_code == status


BROWSER = {"User-Agent": "Mozilla/5.0 Gecko/20100101 Firefox/140.0", "Accept-Language": "en"}


def test_a_page_on_a_rebound_name_can_read_no_route_of_a_keyless_server(keyless):
    for method, template, path in routes_of(keyless):
        if method == "GET":
            response = keyless.request(method, path, BROWSER | {"Host": "rebound.example:8000"})
            assert response.status_code == (200 if template in OPEN else 403), path


@pytest.mark.parametrize(
    ("host", "headers", "status"),
    [
        ("rebound.example:{port}", {"User-Agent": "curl/8", "Accept-Language": "en"}, 403),
        ("rebound.example.:{port}", BROWSER | {"X-Forwarded-For": "10.0.0.1"}, 403),
        ("rebound.example", {"Accept-Language": ""}, 403),
        ("localhost:{port}", BROWSER, 200),
        ("192.168.1.2:{port}", BROWSER, 200),
        ("tokenmill:{port}", BROWSER, 200),  # a container's name
        ("host.docker.internal:{port}", BROWSER, 200),
        ("llm.default.svc.cluster.local:{port}", {"User-Agent": "Prometheus/3.5"}, 200),
        ("llm.example.com", {}, 200),  # through a proxy
        ("llm.example.com:{port}", {}, 200),  # through a tunnel, or by a name in /etc/hosts
        ("llm.example.com:{port}", {"X-Forwarded-For": "10.0.0.1"}, 200),
        ("llm.example.com", BROWSER | {"Sec-Fetch-Mode": "cors"}, 200),  # a proxy with TLS
        ("llm.example.com", {"Accept-Language": "*", "Sec-Fetch-Mode": "cors"}, 200),  # Node.js
    ],
)
def test_which_gets_a_keyless_server_takes(keyless, host, headers, status):
    host = host.format(port=keyless.url.rpartition(":")[2])
    assert keyless.request("GET", "/v1/models", headers | {"Host": host}).status_code == status


def test_a_name_in_allowed_origins_is_not_taken_for_a_rebound_one():
    with scripted(allowed_origins=("http://llm.example.com",)) as server:
        headers = BROWSER | {"Host": "llm.example.com"}
        assert server.request("GET", "/metrics", headers).status_code == 200


def test_routes_answer_with_and_without_the_root_path():
    with scripted(root_path="/llm/", api_key=("key",)) as server:
        for prefix in ("", "/llm"):
            assert server.get(f"{prefix}/health").status_code == 200
            assert server.get(f"{prefix}/v1/models").status_code == 401
            assert server.request("GET", f"{prefix}/v1/models", {"x-api-key": "key"}).is_success


def test_cors_is_for_the_origins_that_are_named(keyed):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-any"}
    for origin, status in {PAGE: 200, "https://other.example": 400}.items():
        assert keyed.request("OPTIONS", "/", asking | {"Origin": origin}).status_code == status
    refused = keyed.request("POST", "/", {"Origin": PAGE})
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, PAGE)

    with scripted(allowed_origins=("HTTPS://App.Example:443/",)) as server:
        for origin, status in {PAGE: 200, f"{PAGE}:444": 403}.items():
            assert server.request("GET", "/version", {"Origin": origin}).status_code == status
    with pytest.raises(LoadError, match="an origin such as"):
        Origins(["app.example"])


def test_every_dialect_keeps_the_caches_of_two_salts_apart(babbling):
    text = "Say it again. " * 9
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": 1}
    with babbling() as server:
        for number, (route, body, parameters) in enumerate(
            [
                ("/v1/chat/completions", chat, None),
                ("/v1/completions", {"prompt": text}, None),
                ("/v1/responses", {"input": text, "max_output_tokens": 1}, None),
                ("/v1/messages", chat, None),
                ("/generate", {"prompt": text}, None),
                ("/generate", {"inputs": text}, {"max_new_tokens": 1}),
                ("/generate", {"inputs": text, "req_type": "chat"}, {"max_new_tokens": 1}),
                ("/v2/models/m/generate", {"text_input": text}, {}),
            ]
        ):
            hits = [server.metrics()["vllm:prefix_cache_hits_total"]]
            for tenant in "121":
                salt = {"cache_salt": f"{tenant}{number}"}
                own = salt if parameters is None else {"parameters": parameters | salt}
                assert server.post(route, **body, **own).status_code == 200
                hits.append(server.metrics()["vllm:prefix_cache_hits_total"])
            assert hits[0] == hits[1] == hits[2] < hits[3], (route, body)
