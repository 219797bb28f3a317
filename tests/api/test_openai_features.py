"""Constraints, tools and search, with the real client and real weights."""

import json
import runpy
from pathlib import Path
from typing import Literal

import openai
import pydantic

from tests.support.checkpoints import SMOLLM
from tests.support.servers import serve_in_thread
from tokenmill.core.config import ModelConfig
from tokenmill.core.server_config import ServerConfig
from tokenmill.loader.load import load

QUESTION = [{"role": "user", "content": "How warm is Oslo?"}]


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]


class Report(pydantic.BaseModel):
    place: Place
    is_warm: bool | None


TOOL = openai.pydantic_function_tool(Place)


def test_a_reply_is_parsed_whole_and_streamed(server):
    completions = server.client.chat.completions
    options = {"model": SMOLLM, "messages": QUESTION, "temperature": 2, "seed": 1, "n": 2}
    whole = completions.parse(**options, response_format=Report)
    with completions.stream(**options, response_format=Report) as stream:
        streamed = stream.get_final_completion()
    reports = [choice.message.parsed for choice in whole.choices]
    assert all(isinstance(report, Report) for report in reports)
    assert [choice.message.parsed for choice in streamed.choices] == reports


def test_a_forced_call_is_parsed_whole_and_streamed(server):
    completions = server.client.chat.completions
    options = {"model": SMOLLM, "messages": QUESTION, "temperature": 0, "tools": [TOOL]}
    options |= {"tool_choice": "required", "parallel_tool_calls": False}
    whole = completions.parse(**options)
    with completions.stream(**options) as stream:
        choices = [*whole.choices, *stream.get_final_completion().choices]
    assert {(c.finish_reason, c.message.content) for c in choices} == {("tool_calls", None)}
    (first,), (second,) = (choice.message.tool_calls for choice in choices)
    assert isinstance(first.function.parsed_arguments, Place)
    assert first.function == second.function and first.id != second.id

    (cut,) = completions.create(**options, max_tokens=whole.usage.completion_tokens - 5).choices
    assert cut.finish_reason == "length"
    counted = server.post("/tokenize", **options).json()["count"]
    assert counted == whole.usage.prompt_tokens
    assert counted > server.post("/tokenize", messages=QUESTION).json()["count"]

    (legacy,) = completions.create(
        model=SMOLLM,
        messages=QUESTION,
        temperature=0,
        functions=[TOOL["function"]],
        function_call={"name": "Place"},
    ).choices
    assert legacy.finish_reason == "function_call"
    assert json.loads(legacy.message.function_call.arguments)["city"] in ("Oslo", "Lima")


def test_the_example_of_an_agent_loop(server, capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/agent_loop.py"))["main"](server.url)
    call, result, *_ = lines = capsys.readouterr().out.splitlines()
    assert call.startswith("Call: get_temperature({") and "celsius" in result
    assert any(line.startswith("Answer: ") for line in lines)


def test_a_completion_is_constrained(server):
    (choice,) = server.complete(prompt="Paris is in", guided_choice=["Peru", "Chad"])["choices"]
    assert choice["text"] in ("Peru", "Chad") and choice["finish_reason"] == "stop"


def test_best_of_returns_the_likeliest_sample_and_bills_them_all(server):
    options = {"prompt": "A", "seed": 1, "max_tokens": 3, "logprobs": 0, "ignore_eos": True}
    samples = server.complete(n=4, **options)["choices"]
    best = max(samples, key=lambda choice: sum(choice["logprobs"]["token_logprobs"]))
    reply = server.complete(best_of=4, **options)
    assert reply["choices"] == [best | {"index": 0}] and reply["usage"]["completion_tokens"] == 12


def test_beams_of_each_prompt_get_their_indexes(server):
    options = {"use_beam_search": True, "n": 2, "best_of": 3, "max_tokens": 3}
    choices = server.complete(prompt=["A", "The"], **options)["choices"]
    assert [choice["index"] for choice in choices] == [0, 1, 2, 3]
    options["temperature"] = 0.7  # which changes nothing
    alone = [choice["text"] for choice in server.complete(prompt="The", **options)["choices"]]
    assert [choice["text"] for choice in choices[2:]] == alone and alone[0] != alone[1]


def test_token_ids_on_request(server):
    options = {"max_tokens": 2, "temperature": 0, "return_token_ids": True, "logprobs": True}
    options |= {"return_tokens_as_token_ids": True, "messages": QUESTION}
    reply = server.post("/v1/chat/completions", **options).json()
    (choice,) = reply["choices"]
    names = [entry["token"] for entry in choice["logprobs"]["content"]]
    assert names == [f"token_id:{id}" for id in choice["token_ids"]] and len(names) == 2
    assert reply["prompt_token_ids"] == server.post("/tokenize", messages=QUESTION).json()["tokens"]
    for route, body in [
        ("chat/completions", {}),
        ("completions", {"prompt": reply["prompt_token_ids"]}),
    ]:
        chunks = server.stream(f"/v1/{route}", **options, **body)
        streamed = [id for chunk in chunks for id in chunk["choices"][0].get("token_ids", ())]
        assert streamed == choice["token_ids"]


def test_token_ids_as_the_servers_default(tiny):
    model = load(ModelConfig(model=str(tiny("llama")), threads=1)).model
    with serve_in_thread(model, ServerConfig(return_tokens_as_token_ids=True)) as server:
        options = {"prompt": [5], "max_tokens": 1, "logprobs": 0, "logit_bias": {7: 100}}
        by_id, by_text = (
            server.complete(**options, **own)["choices"][0]["logprobs"]
            for own in ({}, {"return_tokens_as_token_ids": False})
        )
    assert by_id["tokens"] == list(by_id["top_logprobs"][0]) == ["token_id:7"]
    assert by_text["tokens"] == [""]
