"""TGI's two clients, unmodified."""

import json

import huggingface_hub
import jsonschema
import pytest
import text_generation
from huggingface_hub import errors as hub_errors
from text_generation.types import Grammar

from tests.support.reciter import reciting
from tokenmill.core.errors import UpstreamError

pytestmark = pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20")
PROMPT = "The capital of France is"
TEXT = " Sushi 🍣, naturally"  # the emoji takes several tokens
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def served():
    with reciting() as running:
        yield running


def hub_client(server, **options):
    return huggingface_hub.InferenceClient(base_url=server.url, api_key="none", **options)


def tgi_client(server):
    return text_generation.Client(server.url, timeout=120)


def visible_text(tokens):
    return "".join(token.text for token in tokens if not token.special)


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({}, TEXT, "eos_token"),
        ({"max_new_tokens": 2}, " Sushi", "length"),
        ({"max_new_tokens": 3}, " Sushi \N{REPLACEMENT CHARACTER}", "length"),
        ({"stop_sequences": [", nat"]}, " Sushi 🍣, nat", "stop_sequence"),
        ({"stop_sequences": ["naturally!"]}, TEXT, "eos_token"),
    ],
)
def test_a_stream_is_the_whole_reply_token_by_token(served, options, text, reason):
    served.source.say(TEXT)
    whole = tgi_client(served).generate(PROMPT, top_n_tokens=2, **options)
    *frames, last = tgi_client(served).generate_stream(PROMPT, top_n_tokens=2, **options)
    details = whole.details

    assert whole.generated_text == last.generated_text == visible_text(details.tokens) == text
    assert [frame.token for frame in [*frames, last]] == details.tokens
    assert [frame.top_tokens for frame in [*frames, last]] == details.top_tokens
    assert {len(top) for top in details.top_tokens} == {2}
    assert not any(frame.details or frame.generated_text for frame in frames)
    for summary in (details, last.details):
        assert (summary.finish_reason, summary.generated_tokens) == (reason, len(frames) + 1)
    assert last.token.special == (reason == "eos_token") and details.prefill == []


def test_each_route_has_its_own_shape(served):
    served.source.say(" Paris")
    assert served.post("/generate", inputs=PROMPT, stream=True).json() == {
        "generated_text": " Paris"
    }
    assert served.post("/", inputs=PROMPT).json() == [{"generated_text": PROMPT + " Paris"}]
    stream = served.post("/generate_stream", inputs=PROMPT, parameters={"details": True})
    assert stream.headers["content-type"].startswith("text/event-stream")
    first, last = (json.loads(line[5:]) for line in stream.text.split("\n\n")[:-1])
    assert (first["index"], last["index"], first["token"]["logprob"]) == (1, 2, -6.0)
    assert last["details"] == {
        "finish_reason": "eos_token",
        "generated_tokens": 2,
        "seed": None,
        "input_length": 5,
    }


def test_decoding_is_greedy_unless_something_asks_for_sampling(served):
    def sampling(**body):
        assert served.post("/generate", inputs=PROMPT, **body).status_code == 200
        return served.source.job.sampling

    served.source.say("a")
    assert sampling().temperature == sampling(parameters={"do_sample": True}).temperature == 1
    assert sampling(parameters={"do_sample": False, "top_k": 3}).temperature == 1
    greedy = sampling(parameters={"seed": 0})
    assert (greedy.temperature, greedy.seed) == (0, 0)
    assert served.source.job.max_tokens == served.source.max_model_len - 5
    given = {"temperature": 5.0, "top_k": 7, "top_p": 0.9, "typical_p": 0.8, "seed": 2**63 + 1}
    given |= {"repetition_penalty": 1.2, "frequency_penalty": 0.3}
    assert given.items() <= vars(sampling(parameters=given | {"truncate": 2})).items()
    assert served.source.prompt == " France is"


def test_best_of_picks_by_the_mean_logprob_and_lists_the_rest(served):
    served.source.say(" naturally", " a a a a a a", " then")
    reply = tgi_client(served).generate(PROMPT, best_of=3, do_sample=True)
    others = reply.details.best_of_sequences
    assert reply.generated_text == " a a a a a a" and reply.details.generated_tokens == 7
    assert [(own.generated_text, own.generated_tokens) for own in others] == [
        (" naturally", 2),
        (" then", 2),
    ]


def test_a_source_of_text_alone_gives_tokens_without_ids_or_logprobs(served):
    served.source.say(" Paris, France", gives_ids=False)
    whole = tgi_client(served).generate(PROMPT)
    frames = list(tgi_client(served).generate_stream(PROMPT))
    assert whole.generated_text == visible_text(f.token for f in frames) == " Paris, France"
    assert {(token.id, token.logprob) for token in whole.details.tokens} == {(-1, None)}
    assert whole.details.generated_tokens == frames[-1].details.generated_tokens == 4
    with pytest.raises(text_generation.errors.ValidationError, match="top_n_tokens"):
        tgi_client(served).generate(PROMPT, top_n_tokens=1)


def test_tokenize_info_and_health(served):
    tokens = served.post("/tokenize", inputs="Héllo world").json()
    assert [token["id"] for token in tokens] == served.source.tokenizer.encode("Héllo world", True)
    assert tokens[-1] == {"id": tokens[-1]["id"], "text": " world", "start": 5, "stop": 11}
    cut = served.post("/tokenize", inputs="Héllo world", parameters={"truncate": 1})
    assert cut.json() == tokens[-1:] and served.post("/tokenize", inputs="").json() == []
    client = hub_client(served, provider="hf-inference")  # which these two calls insist on
    info = client.get_endpoint_info()
    assert (info["model_id"], info["max_total_tokens"]) == ("reciter", 2048)
    assert client.health_check()
    assert served.get("/").status_code == served.get("/ping").status_code == 200


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_new_tokens", 0),
        ("max_new_tokens", 10**30),
        ("temperature", 0),
        ("top_p", 1),
        ("typical_p", float("nan")),
        ("seed", 2**64),
        ("truncate", 10**30),
        ("best_of", -1),
        ("best_of", 2),
        ("top_n_tokens", 21),
        ("top_n_tokens", -1),
        ("stop", [""]),
        ("watermark", True),
        ("adapter_id", "mine"),
        ("grammar", {"type": "regex", "value": {}}),
        ("grammar", {"type": "json_schema", "value": {"type": "object"}}),
    ],
)
def test_a_bad_parameter_is_named(served, name, value):
    for route in ("/", "/generate", "/generate_stream"):
        response = served.post(route, inputs=PROMPT, parameters={name: value})
        assert (response.status_code, response.json()["error_type"]) == (422, "validation")
        assert name in response.json()["error"]


def test_the_clients_raise_their_own_errors(served):
    with pytest.raises(text_generation.errors.ValidationError, match=r"or set truncate\.$"):
        next(tgi_client(served).generate_stream("word " * 3000))
    with pytest.raises(hub_errors.ValidationError, match="decoder_input_details cannot be stream"):
        hub_client(served).text_generation(
            PROMPT, stream=True, details=True, decoder_input_details=True
        )
    served.source.say(" Paris", then=UpstreamError("It broke off."))
    stream = hub_client(served).text_generation(PROMPT, stream=True)
    assert next(stream) == " Paris"
    with pytest.raises(hub_errors.IncompleteGenerationError, match="broke off"):
        next(stream)


def test_a_real_model_scores_its_prompt_and_replays_a_drawn_seed(server):
    options = {"details": True, "max_new_tokens": 4, "return_full_text": False, "do_sample": True}
    drawn = hub_client(server).text_generation(PROMPT, decoder_input_details=True, **options)
    replayed = hub_client(server).text_generation(PROMPT, seed=drawn.details.seed, **options)
    assert replayed.details.tokens == drawn.details.tokens
    scored = server.complete(prompt=PROMPT, echo=True, logprobs=0, max_tokens=0)["choices"][0]
    assert [(token.text, token.logprob) for token in drawn.details.prefill] == list(
        zip(scored["logprobs"]["tokens"], scored["logprobs"]["token_logprobs"], strict=True)
    )


def test_a_real_model_follows_each_kind_of_grammar(server):
    reply = tgi_client(server).generate(PROMPT, grammar=Grammar(type="regex", value=r"\d\d"))
    assert reply.generated_text.isdecimal() and reply.details.finish_reason == "eos_token"
    for kind, value in [("json", json.dumps(SCHEMA)), ("json_schema", {"schema": SCHEMA})]:
        text = hub_client(server).text_generation(
            PROMPT, grammar={"type": kind, "value": value}, return_full_text=False
        )
        jsonschema.validate(json.loads(text), SCHEMA)
    with pytest.raises(hub_errors.ValidationError, match="grammar"):
        hub_client(server).text_generation(PROMPT, grammar={"type": "regex", "value": "("})


def test_chats_of_the_hubs_client_need_no_model_name(served):
    served.source.say("Hello")
    for model in (None, "tgi"):
        reply = hub_client(served).chat_completion([{"role": "user", "content": "Hi"}], model=model)
        assert reply.choices[0].message.content == "Hello"
    assert served.post("/v1/completions", model="", prompt="Hi").status_code == 200
