"""Every way of sending an image, and every limit on it, through a server on loopback."""

import base64
import http.server
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from tests.support.servers import serve_in_thread, wait_until
from tests.support.vision import data_url, noise, to_file
from tokenmill.core.config import ModelConfig
from tokenmill.loader.load import load

FILE, OTHER_FILE = to_file(noise(60, 40)), to_file(noise(60, 40, 1))
URL = data_url(FILE)
NUM_PLACEHOLDERS = 4 * (3 * 2 + 1)
MAX_BYTES = 20_000


class Host(http.server.ThreadingHTTPServer):
    """Serves pictures, well and badly."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.name = f"127.0.0.1:{self.server_port}"
        self.paths = []
        self.may_end = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.01]).start()

    def __exit__(self, *error):
        self.may_end.set()
        self.shutdown()
        self.server_close()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        name, _, target = self.path[1:].partition("?")
        self.send_response({"to": 302, "loop": 307, "missing": 404}.get(name, 200))
        self.send_header("Location", target or self.path)
        self.end_headers()
        self.wfile.write(FILE + bytes(MAX_BYTES * (name == "large")))
        if name == "slow":
            self.server.may_end.wait()

    def log_message(self, *message):
        pass


@pytest.fixture(scope="module")
def hosts():
    with Host() as allowed, Host() as other:
        yield allowed, other


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media") / "pictures"
    folder.mkdir()
    (folder / "a b.png").write_bytes(FILE)
    (folder.parent / "pictures.png").write_bytes(FILE)
    (folder / "link.png").symlink_to(folder.parent / "pictures.png")
    return folder


@pytest.fixture(scope="module")
def served(tiny_vlm, hosts, pictures):
    config = ModelConfig(
        model=str(tiny_vlm("idefics3")),
        threads=1,
        max_images=3,
        max_image_size=MAX_BYTES,
        allowed_media_domains=(hosts[0].name,),
        allowed_local_media_path=str(pictures),
        media_timeout=1,
    )
    with serve_in_thread(load(config).model) as running:
        yield running


def part(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}


def ask(served, *parts):
    content = [part(own) for own in parts] + [{"type": "text", "text": "What?"}]
    return served.client.chat.completions.create(
        model=served.model,
        messages=[{"role": "user", "content": content}],
        max_tokens=6,
        temperature=0,
        logprobs=True,
    )


def refusal(served, *urls):
    with pytest.raises(openai.BadRequestError) as error:
        ask(served, *urls)
    assert error.value.body["param"] == "messages"
    return error.value.body["message"]


def test_each_dialect_gives_the_same_reply_and_count(served):
    chat = ask(served, URL)
    text, num_tokens = chat.choices[0].message.content, chat.usage.prompt_tokens
    assert ask(served, data_url(OTHER_FILE)).choices[0].logprobs != chat.choices[0].logprobs
    assert num_tokens > ask(served).usage.prompt_tokens + NUM_PLACEHOLDERS

    content = [{"type": "input_image", "image_url": URL}, {"type": "input_text", "text": "What?"}]
    response = served.client.responses.create(
        input=[{"role": "user", "content": content}], max_output_tokens=6, temperature=0
    )
    assert (response.output_text, response.usage.input_tokens) == (text, num_tokens)

    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(FILE).decode()}
    content = [{"type": "image", "source": source}, {"type": "text", "text": "What?"}]
    body = {"model": served.model, "messages": [{"role": "user", "content": content}]}
    with anthropic.Anthropic(base_url=served.url, api_key="none") as client:
        message = client.messages.create(**body, max_tokens=6, extra_body={"temperature": 0})
        assert client.messages.count_tokens(**body).input_tokens == num_tokens
    assert message.content[0].text == text
    assert message.usage.input_tokens + message.usage.cache_read_input_tokens == num_tokens

    body = {"model": served.model, "stream": False, "options": {"num_predict": 6, "temperature": 0}}
    reply = served.post("/api/generate", **body, prompt="What?", images=[source["data"]]).json()
    assert reply["response"] == text


CALL = {"id": "c", "name": "look"}
SOURCE = {"type": "url", "url": URL}


@pytest.mark.parametrize(
    ("route", "history"),
    [
        (
            "chat/completions",
            [
                {"role": "assistant", "tool_calls": [{"id": "c", "function": CALL}]},
                {"role": "tool", "tool_call_id": "c", "content": [part(URL)]},
            ],
        ),
        ("chat/completions", [{"role": "system", "content": [part(URL)]}]),
        (
            "responses",
            [
                {"type": "function_call", "call_id": "c", "name": "look"},
                {
                    "type": "function_call_output",
                    "call_id": "c",
                    "output": [{"type": "input_image", "image_url": URL}],
                },
            ],
        ),
        (
            "messages",
            [
                {"role": "assistant", "content": [{"type": "tool_use", **CALL, "input": {}}]},
                {
                    "role": "user",
                    "content": [
                        {
                            "type": "tool_result",
                            "tool_use_id": "c",
                            "content": [{"type": "image", "source": SOURCE}],
                        }
                    ],
                },
            ],
        ),
    ],
)
def test_an_image_is_read_in_any_role(served, route, history):
    def reply_to(url):
        turns = [{"role": "user", "content": "Look."}, *history]
        body = {
            "input" if route == "responses" else "messages": json.loads(
                json.dumps(turns).replace(URL, url)
            )
        }
        body["max_output_tokens" if route == "responses" else "max_tokens"] = 16
        response = served.post(f"/v1/{route}", **body, temperature=0)
        assert response.status_code == 200, response.text
        usage = response.json()["usage"]
        return usage.get("prompt_tokens") or usage["input_tokens"] + usage.get(
            "cache_read_input_tokens", 0
        )

    assert reply_to(data_url(noise(60, 60))) > reply_to(URL) + 3 * 4  # another row of tiles


def test_the_list_of_models_says_so(served):
    assert served.get("/v1/models").json()["data"][0]["input_modalities"] == ["text", "image"]


def test_other_urls_of_the_same_file(served, hosts, pictures):
    header, _, digits = URL.partition(",")
    expected = ask(served, URL).choices[0].logprobs
    for url in (
        f"{header},{base64.encodebytes(FILE).decode()}",
        f"{header},{base64.urlsafe_b64encode(FILE).decode().rstrip('=')}",
        f"DATA:image/jpeg;charset=utf-8;base64,{digits.replace('+', '%2B')}",
        f"http://{hosts[0].name}/to?/picture",
        (pictures / "a b.png").as_uri(),
    ):
        assert ask(served, url).choices[0].logprobs == expected


@pytest.mark.parametrize(
    ("url", "fault"),
    [
        (data_url(FILE[:-300]), "is damaged"),
        (data_url(FILE + bytes(MAX_BYTES)), "--max-image-size"),
        ("data:image/png;base64,<>", "not valid base64"),
        ("photo.png", "has no URL.*file://"),
        ("http://{allowed}/missing", "status 404"),
        ("http://{allowed}/large", "--max-image-size"),
        ("http://{allowed}/loop", "more than 5 redirects"),
        ("http://{other}/picture", "is on the host .* --allowed-media-domains"),
        ("http://{allowed}@{other}/picture", "--allowed-media-domains"),
        ("http://{allowed}/to?http://{other}/picture", r"redirects to the host '[\d.]+:\d+'"),
        ("http://{allowed}/to?file://{folder}/a%2520b.png", "redirects to the host"),
        ("http://[/", "not valid"),
        ("file://{folder}/../pictures.png", "inside --allowed-local-media-path"),
        ("file://{folder}.png", "inside --allowed-local-media-path"),
        ("file://{folder}/link.png", "inside --allowed-local-media-path"),
        ("file://{folder}", "inside --allowed-local-media-path"),
        ("file://{folder}/%00", "has no URL"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_image_is_named(served, hosts, pictures, url, fault):
    url = url.format(allowed=hosts[0].name, other=hosts[1].name, folder=pictures)
    assert re.match(
        rf"The image at messages\[0\].content\[1\] .*{fault}", refusal(served, URL, url)
    )
    assert hosts[1].paths == []


def test_too_many_images(served):
    assert "4 images, and the limit is 3" in refusal(served, *[URL] * 4)


def test_slow_hosts_time_out_and_hold_no_worker(served, hosts):
    with ThreadPoolExecutor(6) as pool:
        slow = [pool.submit(refusal, served, f"http://{hosts[0].name}/slow") for _ in range(6)]
        wait_until(lambda: hosts[0].paths.count("/slow") == 6)  # more than there are workers
        assert all("within 1 seconds" in each.result() for each in slow)
