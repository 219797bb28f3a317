"""vLLM's old /generate, through LlamaIndex's client and by hand."""

import atexit
import json

import pytest
import requests
from llama_index.llms.vllm import VllmServer

from tests.support.reciter import reciting
from tokenmill.core.errors import UpstreamError
from tokenmill.core.server_config import ServerConfig

atexit.unregister(VllmServer.close)  # it would import torch as the tests end


@pytest.fixture(scope="module")
def served():
    with reciting() as running:
        yield running


@pytest.mark.parametrize("route", ["", "/generate"])
def test_llama_index_completes_and_streams(served, route):
    served.source.say(" Paris 🍣. Rome")
    llm = VllmServer(api_url=served.url + route, stop=["."], top_k=5)
    assert llm.complete("Où? ").text == "Où?  Paris 🍣"
    assert (served.source.job.max_tokens, served.source.job.sampling.top_k) == (512, 5)
    pieces = list(llm.stream_complete("Où? "))
    assert "".join(piece.delta for piece in pieces) == " Paris 🍣"
    assert len(pieces) > 2 and pieces[-1].text == "Où?  Paris 🍣"


def test_llama_index_posts_chats_to_the_same_url(served):
    served.source.say("Hello there")
    llm = VllmServer(model=served.model, api_url=served.url, openai_like=True)
    assert llm.complete("Hi").text == list(llm.stream_complete("Hi"))[-1].text == "Hello there"


def test_llama_index_never_takes_a_failure_for_a_reply(served):
    with pytest.raises(requests.HTTPError) as raised:
        VllmServer(api_url=served.url, top_p=2).complete("Hi")
    assert raised.value.response.json()["error"]["param"] == "top_p"
    served.source.say(" Paris", then=UpstreamError("It broke off."))
    with pytest.raises(KeyError, match="text"):
        list(VllmServer(api_url=served.url).stream_complete("Hi"))


def test_the_older_client_sends_all_of_its_sampling_params(served):
    served.source.say("a", "b c d")
    idle = {"best_of": 2, "use_beam_search": False, "early_stopping": False, "length_penalty": 1.0}
    idle |= {"logits_processors": None, "logprobs": None, "stop": [], "stop_token_ids": []}
    body = {"prompt": ">", "n": 2, "top_k": -1, **idle}
    assert served.post("/generate", **body).json() == {"text": [">a", ">b c d"]}
    assert served.source.job.max_tokens == 16
    *_, last, after = served.post("/generate", stream=True, **body).content.split(b"\0")
    assert (json.loads(last), after) == ({"text": [">a", ">b c d"]}, b"")


def test_pieces_can_end_with_a_newline():
    with reciting(ServerConfig(vllm_stream_separator="newline")) as served:
        served.source.say("a\nb")
        lines = served.post("/generate", prompt=">", max_tokens=3, stream=True).text.split("\n")
    assert [json.loads(line)["text"] for line in lines[:-1]] == [[">a"], [">a\n"], [">a\nb"]]


def test_a_real_model_searches_and_follows_a_constraint(server):
    search = {"prompt": "Once", "n": 2, "use_beam_search": True, "max_tokens": 3, "temperature": 0}
    beams = [choice["text"] for choice in server.complete(**search)["choices"]]
    assert server.post("/generate", **search).json()["text"] == [f"Once{text}" for text in beams]
    assert server.post("/generate", stream=True, **search).status_code == 400
    assert server.post("/", prompt="Once", guided_choice=["!?"]).json() == {"text": ["Once!?"]}
