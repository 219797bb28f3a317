"""What all dialects do alike with a body's fields."""

import pytest

from tests.support.reciter import reciting
from tokenmill.core import log_once

HI = [{"role": "user", "content": "Hi"}]
TRITON = "/v2/models/reciter/generate"


@pytest.fixture(scope="module")
def served():
    with reciting() as running:
        running.source.say("a b c d e")
        yield running


@pytest.fixture(autouse=True)
def nothing_logged_yet(monkeypatch):
    monkeypatch.setattr(log_once, "_logged", set())


def with_max_tokens(count):
    return [
        ("/v1/completions", {"prompt": [[5.0, 6]], "max_tokens": count, "seed": 1.0}),
        ("/v1/chat/completions", {"messages": HI, "max_completion_tokens": count}),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": count}),
        ("/v1/messages", {"messages": HI, "max_tokens": count}),
        (
            "/generate",
            {"prompt": "Hi", "max_tokens": count, "stop_token_ids": [7.0], "priority": 0},
        ),
        ("/generate", {"inputs": "Hi", "parameters": {"max_new_tokens": count, "best_of": 0.0}}),
        (
            "/generate",
            {"inputs": "Hi", "req_type": "chat", "parameters": {"max_new_tokens": count}},
        ),
        (TRITON, {"text_input": "Hi", "max_tokens": count, "beam_width": 1.0}),
        (TRITON, {"text_input": "Hi", "parameters": {"max_tokens": count, "detokenize": True}}),
    ]


def test_a_whole_float_is_an_integer_and_no_other_is(served, caplog):
    for path, body in with_max_tokens(3.0):
        served.source.job = None
        assert served.post(path, **body).status_code == 200, (path, body)
        assert type(served.source.job.max_tokens) is int and served.source.job.max_tokens == 3
    assert not caplog.messages
    for count in (3.5, float("inf")):
        for path, body in with_max_tokens(count):
            assert served.post(path, **body).status_code in (400, 422), (path, body)


def test_a_quoted_number_is_a_number_and_an_empty_model_is_the_first(served):
    for path, body in with_max_tokens("3")[:7]:  # Triton's own types are tensors'
        served.source.job = None
        assert served.post(path, **body).status_code == 200, (path, body)
        assert served.source.job.max_tokens == 3
    assert served.post("/v1/completions", model="", prompt="7", top_p="0.5").status_code == 200
    assert served.source.job.sampling.top_p == 0.5
    for text in ("", "half", "NaN", "1_0", "٣", "true"):
        assert served.post("/v1/completions", prompt="Hi", top_p=text).status_code == 400, text


TOOL = {"type": "function", "function": {"name": "f", "paramters": {}}}
TENSOR = {"name": "text_input", "datatype": "BYTES", "shape": [1], "data": ["Hi"], "shap": 1}


@pytest.mark.parametrize(
    ("path", "body", "name"),
    [
        ("/v1/completions", {"prompt": "Hi", "temprature": 0}, "temprature"),
        ("/v1/completions", {"prompt": "Hi", "stream_options": {"a": 1}}, "stream_options.a"),
        ("/v1/chat/completions", {"messages": HI, "tools": [TOOL]}, "tools[].paramters"),
        ("/v1/responses", {"input": "Hi", "reasoning": {"efort": "low"}}, "reasoning.efort"),
        ("/v1/messages", {"messages": HI, "max_tokens": 1, "sytem": "a"}, "sytem"),
        ("/generate", {"prompt": "Hi", "max_token": 1}, "max_token"),
        ("/generate", {"inputs": "Hi", "parameters": {"topk": 1}}, "parameters.topk"),
        ("/generate", {"inputs": "Hi", "req_type": "chat", "steam": True}, "steam"),
        ("/v2/models/reciter/infer", {"inputs": [TENSOR]}, "inputs[].shap"),
        ("/tokenize", {"prompt": "Hi", "a\n\x1b[2J" + "b" * 999: 1}, r"a\n\x1b[2J" + "b" * 74),
    ],
)
def test_an_unknown_field_is_logged_once(served, caplog, path, body, name):
    for _ in range(2):
        assert served.post(path, **body).status_code == 200
    (message,) = caplog.messages
    assert f"unknown field '{name}'" in message


def test_the_number_of_warnings_is_bounded(served, caplog, monkeypatch):
    monkeypatch.setattr(log_once, "MAX_WARNINGS", 40)
    for request in range(5):
        served.complete(prompt="Hi", **{f"x{request}_{i}": 1 for i in range(1000)})
    assert len(caplog.messages) == 41 and "No more are logged" in caplog.messages[-1]


def test_half_of_an_emoji_is_read_as_a_replacement_character(served):
    served.complete(prompt="a\ud83d \\ud83d \udc00\U0001f363\ud83d\U0001f363")
    assert served.source.prompt == "a\ufffd \\ud83d \ufffd\U0001f363\ufffd\U0001f363"
