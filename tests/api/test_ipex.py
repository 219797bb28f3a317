import json

import pytest

from tests.support.reciter import reciting
from tokenmill.core.server_config import ServerConfig


@pytest.fixture(scope="module")
def served():
    with reciting(ServerConfig(generate_dialect="ipex")) as running:
        yield running


def test_a_whole_reply_is_an_id_and_the_text(served):
    served.source.say(" Paris")
    (first_id, text), (second_id, _) = (served.post("/generate", inputs="Hi").json() for _ in "12")
    assert text == " Paris" and first_id != second_id and served.source.prompt == "Hi"
    assert (served.source.job.max_tokens, served.source.job.sampling.temperature) == (32, 0)


@pytest.mark.parametrize(("limit", "reason"), [(2, "length"), (3, "stop")])
@pytest.mark.parametrize(("route", "stream"), [("/generate", True), ("/generate_stream", False)])
def test_streams_have_true_indexes_and_finish_reasons(served, route, stream, limit, reason):
    def choices(req_type):
        body = {"inputs": "Hi", "req_type": req_type, "parameters": {"max_new_tokens": limit}}
        response = served.post(route, stream=stream, **body)
        chunks = [json.loads(line[5:]) for line in response.text.split("\n\n")[:-1]]
        assert {(c["id"], c["model"]) for c in chunks} == {(chunks[0]["id"], "reciter")}
        assert served.source.prompt == "Hi"
        return [chunk["choices"][0] for chunk in chunks]

    served.source.say(" Paris!")
    assert [(c["index"], c["text"], c["finish_reason"]) for c in choices("completion")] == [
        (0, " Paris", None),
        (0, "!", None),
        (0, "", reason),
    ]
    assert [c["delta"]["content"] for c in choices("chat")] == [" Paris", "!", None]


def test_parameters_reach_the_engine(served):
    served.source.say("a")
    given = {"temperature": 0.5, "top_k": 7, "top_p": 0.9, "typical_p": 0.8}
    given |= {"repetition_penalty": 1.2}
    served.post("/generate", inputs="Hi", parameters=given | {"min_new_tokens": 1})
    job = served.source.job
    assert given.items() <= vars(job.sampling).items() and job.min_tokens == 1
    served.post("/generate", inputs="Hi", parameters=given | {"do_sample": False})
    assert served.source.job.sampling.temperature == 0


def test_what_the_original_passes_on_unchecked_is_taken(served):
    served.source.say("a")
    off = {"temperature": 0, "top_k": 0, "top_p": 1.0, "typical_p": 1, "do_sample": True}
    lengths = {"max_new_tokens": "8", "min_new_tokens": 9.0}
    parameters = off | lengths | {"details": False, "stop": []}
    assert served.post("/generate", inputs="Hi", parameters=parameters).status_code == 200
    job = served.source.job
    assert (job.sampling.temperature, job.min_tokens, job.max_tokens) == (0, 8, 8)


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ({"req_type": "poem"}, "req_type"),
        ({"parameters": []}, "parameters"),
        ({"parameters": {"min_new_tokens": -1}}, "min_new_tokens must be"),
        ({"parameters": {"min_new_tokens": 1, "stop": ["a"]}}, "stop is TGI's"),
    ],
)
def test_errors_name_the_parameter(served, body, complaint):
    response = served.post("/generate_stream", inputs="Hi", **body)
    assert response.status_code == 422 and complaint in response.json()["detail"]
