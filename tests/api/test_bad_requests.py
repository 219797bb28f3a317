import httpx2
import pytest

from tokenmill.server.api.wire import MAX_BODY_BYTES

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
VALID = {
    CHAT: {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2},
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 2},
}
NAN, INF = float("nan"), float("inf")
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}

EITHER_ROUTE = {
    "temperature": [-1, 2.1, NAN, INF, 10**400, "hot", True],
    "top_p": [-0.1, 1.1, NAN],
    "top_k": [-2, 1.5, 10**30],
    "min_p": [-0.1, 2],
    "seed": [2**64, "one", "1.5"],
    "n": [0, 10**6],
    "frequency_penalty": [2.5, NAN],
    "presence_penalty": [-INF],
    "repetition_penalty": [0, 1e300],
    "max_tokens": [0, -1, 10**30],
    "max_completion_tokens": [0, 10**30],
    "min_tokens": [-1, 3],
    "logit_bias": [{"x": 1}, {"-1": 1}, {"49152": 1}, {"1": NAN}, {"1": "a"}, {"9" * 5000: 1}, []],
    "stop": ["", [""], [1], ["a"] * 257, "a" * 1025],
    "stop_token_ids": [[-1], [49152], [10**30], 1],
    "top_logprobs": [1],
    "prompt_logprobs": [21, -2],
    "truncate_prompt_tokens": [0, -2],
    "stream_options": [1, {"include_usage": "yes"}],
    "tools": [[{"type": "web_search"}], [{"function": {}}], [{"name": "f", "parameters": 1}], "f"],
    "tool_choice": ["any", "required", {"type": "allowed_tools"}, {"function": {"name": "f"}}],
    "functions": [[{"name": 1}], [{"name": "f"}] * 2],
    "function_call": [{"name": "f"}],
    "reasoning_effort": ["some"],
    "response_format": [
        {"type": "xml"},
        {"type": "regex"},
        {"type": "json_schema", "json_schema": {"name": "a"}},
        {"type": "json_schema", "json_schema": {"schema": {"type": "nothing"}}},
    ],
    "structured_outputs": [{}, {"structural_tag": "{}"}, {"regex": "a", "choice": ["a"]}],
    "guided_json": ["{", {"$ref": "#/nowhere"}],
    "guided_regex": ["(", 1],
    "guided_choice": [[], [1]],
    "guided_grammar": ["start: missing"],
    "best_of": [0, 10**6],
    "length_penalty": [NAN],
    "early_stopping": ["always"],
    "typical_p": [0, 2],
    "bad_words": ["a", [""]],
    "suffix": ["end"],
    "infilling": [True],
    "guided_whitespace_pattern": [" "],
    "suffix_first": [True],
    "modalities": [["audio"]],
    "priority": [2**63, "first"],
    "thinking_token_budget": [-2],
}
ONE_ROUTE = [
    *(
        (COMPLETIONS, "prompt", value)
        for value in [None, "", [], [[]], [""], [-1], [49152], [10**30]]
    ),
    *((COMPLETIONS, "prompt", value) for value in [[1, "a"], [1.5], [True], {}, ["a"] * 4097]),
    (COMPLETIONS, "logprobs", 21),
    (CHAT, "logprobs", 2),
    *((CHAT, "messages", value) for value in [None, [], "Hi", [{}], [{"role": "<|im_end|>"}]]),
    *((CHAT, "messages", [{"role": "user", "content": value}]) for value in [1, [IMAGE], [1]]),
    (CHAT, "messages", [{"role": "user", "content": "word " * 600}]),
    (CHAT, "messages", [{"role": "assistant", "tool_calls": [{"id": "a"}]}]),
    (CHAT, "chat_template_kwargs", {"messages": []}),
]
CASES = ONE_ROUTE + [
    (route, field, value)
    for route in VALID
    for field, values in EITHER_ROUTE.items()
    for value in values
]


@pytest.mark.parametrize(("route", "field", "value"), CASES, ids=lambda value: str(value)[:24])
def test_a_bad_field_gets_400_that_names_it(server, route, field, value):
    for stream in (False, True):
        response = server.post(route, **VALID[route] | {field: value, "stream": stream})
        error = response.json()["error"]
        assert (response.status_code, error["type"]) == (400, "invalid_request_error")
        assert error["param"] == field and len(error["message"]) < 400


@pytest.mark.parametrize(
    ("route", "field", "body"),
    [
        *((route, "best_of", {"best_of": 2, "stream": True}) for route in VALID),
        *((route, "use_beam_search", {"use_beam_search": True, "stream": True}) for route in VALID),
        (CHAT, "best_of", {"best_of": 2, "n": 3}),
        (CHAT, "guided_regex", {"guided_regex": "a", "response_format": {"type": "json_object"}}),
        (CHAT, "functions", {"functions": [{"name": "f"}], "tools": [{"name": "g"}]}),
        (COMPLETIONS, "prompt", {"prompt": ["a"] * 4096, "bad_words": ["b" * 300]}),
        (COMPLETIONS, "suffix", {"prompt": [5], "suffix": "b"}),
        (COMPLETIONS, "infilling", {"prompt": "a<FILL_ME>b", "infilling": True}),
        (COMPLETIONS, "infilling", {"prompt": "<FILL_ME><FILL_ME>", "infilling": True}),
    ],
)
def test_a_bad_combination_gets_400_that_names_a_field_of_it(server, route, field, body):
    response = server.post(route, **VALID[route] | body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)


def test_messages_say_where_and_why(server):
    assert (
        server.post(COMPLETIONS, prompt=["a", None]).json()["error"]["message"][:9] == "prompt[1]"
    )
    response = server.post(CHAT, messages=[{"role": "user", "content": [IMAGE]}])
    assert response.json()["error"]["message"].startswith(
        "messages[0].content[0]: this model reads only text"
    )
    response = server.post(CHAT, **VALID[CHAT], logprobs=True, top_logprobs=21)
    assert response.json()["error"]["message"].startswith("top_logprobs must be a whole number")


@pytest.mark.parametrize(
    ("content", "status"),
    [
        (b"", 400),
        (b"{", 400),
        (b"[]", 400),
        (b"null", 400),
        (b"\xff", 400),
        (b'{"prompt": "\\ud80"}', 400),
        (b"[" * 100_000, 400),
        (b" " * (MAX_BODY_BYTES + 1), 413),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_body(server, content, status):
    response = httpx2.post(server.url + COMPLETIONS, content=content)
    assert response.status_code == status and "body" in response.json()["error"]["message"]


def test_unknown_models_and_routes(server):
    for route, body in [*VALID.items(), ("/tokenize", {}), ("/detokenize", {"tokens": []})]:
        response = server.post(route, model="other", **body)
        assert (response.status_code, response.json()["error"]["code"]) == (404, "model_not_found")
    for path, status in [("/v1/models/other", 404), ("/v1/nothing", 404), (CHAT, 405)]:
        response = server.get(path)
        assert response.status_code == status and "message" in response.json()["error"]
    assert server.post("/detokenize", tokens=[49152]).json()["error"]["param"] == "tokens"
    assert server.post("/tokenize").status_code == 400


def test_nulls_unknown_fields_and_idle_values_are_accepted(server):
    idle = {"tools": [], "tool_choice": "none", "best_of": 1, "response_format": {"type": "text"}}
    nulls = dict.fromkeys(EITHER_ROUTE)
    for route, body in VALID.items():
        assert server.post(route, **nulls | idle | body, user="me", novel=1).status_code == 200
