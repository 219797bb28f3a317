"""The Responses API, with the real client: on scripted events, and then on real weights."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.checkpoints import SMOLLM
from tests.support.scripted_events import CALLS, CUT_OFF, say
from tokenmill.core.errors import UpstreamError
from tokenmill.core.request import Message, NamedTool, Tool, ToolCall
from tokenmill.server.api.openai.responses.store import Record, ResponseStore

ROUTE = "/v1/responses"
TOOL = {"type": "function", "name": "weather", "parameters": {"type": "object"}, "strict": False}
QUESTION = "What is the capital of France?"


class Capital(pydantic.BaseModel):
    city: Literal["Paris", "Oslo"]


def stream_of(server, **body):
    """The events, each checked against the client's own types, which it does not enforce."""
    frames = server.post(ROUTE, **body, stream=True).text.removesuffix("\n\n").split("\n\n")
    events = [json.loads(frame.partition("\ndata: ")[2]) for frame in frames]
    for number, (frame, event) in enumerate(zip(frames, events, strict=True)):
        assert frame.startswith(f"event: {event['type']}\n") and event["sequence_number"] == number
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    return events


def without_ids(items):
    return [{key: value for key, value in item.items() if key != "id"} for item in items]


def test_the_events_of_reasoning_text_and_calls(scripted):
    server, model = scripted
    model.script = CALLS
    events = stream_of(server, input="Hi", tools=[TOOL])

    def item(kind, num_deltas):
        own = [f"{kind}.delta"] * num_deltas + [f"{kind}.done"]
        parted = ["content_part.added", *own, "content_part.done"] if "text" in kind else own
        return ["output_item.added", *parted, "output_item.done"]

    assert [event["type"].removeprefix("response.") for event in events] == [
        *("created", "in_progress"),
        *item("reasoning_text", 2),
        *item("output_text", 2),
        *item("function_call_arguments", 2),
        *item("function_call_arguments", 1),
        "completed",
    ]
    output = events[-1]["response"]["output"]
    assert events[0]["response"]["output"] == []
    assert [e["item"] for e in events if e["type"].endswith("item.done")] == output
    assert all(e["item_id"] == output[e["output_index"]]["id"] for e in events if "item_id" in e)

    whole = server.post(ROUTE, input="Hi", tools=[TOOL]).json()
    assert without_ids(whole["output"]) == without_ids(output)
    response = Response.model_validate(whole)
    reasoning, _, *calls = response.output
    assert (reasoning.content[0].text, response.output_text) == ("Two cities.", "Let me see.")
    assert [(c.call_id, c.arguments) for c in calls] == [("a", '{"city": "Oslo"}'), ("b", "{}")]
    usage = response.usage
    assert (usage.total_tokens, usage.output_tokens_details.reasoning_tokens) == (12, 2)
    with server.client.responses.stream(model=model.name, input="Hi", tools=[TOOL]) as stream:
        snapshots = [event.snapshot for event in stream if event.type.endswith("arguments.delta")]
        assert stream.get_final_response().output_text == response.output_text
    assert snapshots == ['{"city"', '{"city": "Oslo"}', "{}"]


def test_a_reply_that_is_cut_off_or_fails_says_so(scripted):
    server, model = scripted
    model.script = CUT_OFF
    response = stream_of(server, input="Hi")[-1]["response"]
    assert (response["status"], response["output"][0]["status"]) == ("incomplete", "incomplete")
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}

    model.script = [CALLS[0], UpstreamError("It broke off.")]
    *_, failed, error = stream_of(server, input="Hi")
    assert (failed["response"]["status"], error["message"]) == ("failed", "It broke off.")
    with pytest.raises(openai.APIError, match="It broke off"):
        list(server.client.responses.create(model=model.name, input="Hi", stream=True))


@pytest.mark.parametrize("stream", [False, True])
def test_a_stored_conversation_equals_one_that_is_sent_whole(scripted, stream):
    server, model = scripted
    responses, model.script = server.client.responses, CALLS
    first = responses.create(model=model.name, input="Hi", instructions="Old.", stream=stream)
    first = list(first)[-1].response if stream else first
    results = [{"type": "function_call_output", "call_id": id, "output": "Rain"} for id in "ab"]
    model.script = say("Wet.")
    second = responses.create(model=model.name, input=results, previous_response_id=first.id)
    assert responses.retrieve(first.id) == first
    responses.delete(first.id)
    responses.create(
        model=model.name, input="?", instructions="New.", previous_response_id=second.id
    )
    calls = (ToolCall("a", "weather", '{"city": "Oslo"}'), ToolCall("b", "weather", "{}"))
    expected = [
        Message("system", "New."),
        Message("user", "Hi"),
        Message("assistant", "Let me see.", reasoning="Two cities.", tool_calls=calls),
        *(Message("tool", "Rain", tool_call_id=id) for id in "ab"),
        Message("assistant", "Wet."),
        Message("user", "?"),
    ]
    assert model.requests[-1].prompt.messages == expected

    hi, query = ({"role": "user", "content": text} for text in ("Hi", "?"))
    items = [hi, *first.output, *results, *second.output, query]
    unstored = responses.create(model=model.name, input=items, instructions="New.", store=False)
    assert model.requests[-1].prompt.messages == expected
    for gone in (first, unstored):
        for use in (responses.retrieve, responses.delete):
            with pytest.raises(openai.NotFoundError):
                use(gone.id)
        with pytest.raises(openai.BadRequestError) as refusal:
            responses.create(model=model.name, input="?", previous_response_id=gone.id)
        assert refusal.value.code == "previous_response_not_found"


def test_the_options(scripted):
    server, model = scripted
    model.script = say("Hello")
    options = {
        "tools": [TOOL],
        "tool_choice": {"type": "function", "name": "weather"},
        "text": {"format": {"type": "json_schema", "name": "a", "schema": {"type": "object"}}},
        "reasoning": {"effort": "low"},
        "truncation": "auto",
        "max_output_tokens": 5,
        "metadata": {"a": "b"},
    }
    response = server.post(ROUTE, input="Hi", **options).json()
    assert {name: response[name] for name in options} == options
    chat, params = model.requests[-1].prompt, model.requests[-1].params
    assert chat.tools == [Tool("weather", None, {"type": "object"})]
    assert (chat.tool_choice, chat.reasoning_effort) == (NamedTool("weather"), "low")
    assert params.structured_outputs.json == {"type": "object"}
    assert (params.max_tokens, params.truncate_prompt_tokens) == (5, -1)


def test_the_store_forgets_what_has_gone_unused():
    store, record = ResponseStore(max_bytes=30), Record(b"12345", b"67890")
    for name in "abc":
        store.add(name, record)
    store.get("a")
    store.remove("c")
    for name, added in [("d", record), ("e", record), ("f", Record(b"", b"x" * 31))]:
        store.add(name, added)
    assert [name for name in "abcdef" if store.get(name)] == ["a", "d", "e"]


def test_a_real_reply_is_that_of_a_chat(server):
    options = {"model": SMOLLM, "temperature": 0, "top_logprobs": 1}
    (choice,) = server.client.chat.completions.create(
        messages=[{"role": "user", "content": QUESTION}], logprobs=True, **options
    ).choices
    response = server.client.responses.create(input=QUESTION, **options)
    assert (response.status, response.output_text) == ("completed", choice.message.content)
    scores = [entry.model_dump() for entry in response.output[0].content[0].logprobs]
    assert scores == choice.logprobs.model_dump()["content"][:-1]  # the end of text shows no text


def test_a_real_reply_is_parsed(server):
    options = {"model": SMOLLM, "input": QUESTION, "temperature": 0}
    parsed = server.client.responses.parse(**options, text_format=Capital).output_parsed
    with server.client.responses.stream(**options, text_format=Capital) as stream:
        assert stream.get_final_response().output_parsed == parsed and isinstance(parsed, Capital)
    tools = [openai.pydantic_function_tool(Capital)]
    (call,) = server.client.responses.parse(
        **options, tools=tools, tool_choice="required", parallel_tool_calls=False
    ).output
    assert isinstance(call.parsed_arguments, Capital)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("input", []),
        ("input", "word " * 600),
        ("input", [{"type": "item_reference", "id": "a"}]),
        ("input", [{"role": "tool", "content": "a"}]),
        ("input", [{"role": "user", "content": [{"type": "input_image"}]}]),
        ("input", [{"type": "function_call_output", "call_id": 1, "output": "a"}]),
        ("max_output_tokens", 0),
        ("max_output_tokens", -1),
        ("top_logprobs", 21),
        ("tools", [{"type": "namespace", "tools": []}]),
        ("tools", [{"type": "custom", "name": "a", "format": {"type": "grammar"}}]),
        ("tool_choice", {"type": "web_search"}),
        ("text", {"format": {"type": "json_schema", "name": "a", "schema": {"type": "nothing"}}}),
        ("reasoning", {"effort": "some"}),
        ("background", True),
        ("conversation", "a"),
        ("prompt", {"id": "a"}),
        ("n", 2),
        ("logprobs", True),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_field_gets_400_that_names_it(server, field, value):
    response = server.post(ROUTE, **{"input": "Hi", "stream": True, field: value})
    assert response.status_code == 400
    assert response.json()["error"]["param"].partition(".")[0] == field


@pytest.mark.parametrize("script", [CALLS, [UpstreamError("It broke off.")]])
def test_a_silent_stream_is_kept_alive_with_events(scripted, monkeypatch, script):
    server, model = scripted
    for name in ("KEEP_ALIVE_S", "_HEADERS_DELAY_S"):
        monkeypatch.setattr(f"tokenmill.server.api.http.{name}", 0.01)
    monkeypatch.setattr(model, "queued_s", 0.3)
    model.script = script
    kinds = [event["type"].removeprefix("response.") for event in stream_of(server, input="Hi")]
    assert kinds[:3] == ["created", "in_progress", "in_progress"] and kinds.count("created") == 1
    assert kinds[-1] == ("completed" if script is CALLS else "error")
