"""What bodies become, and what the real client makes of scripted events."""

import openai
import pytest

from tests.support.scripted_events import CALLS, CUT_OFF, say
from tokenmill.core.errors import UpstreamError, UpstreamTimeoutError
from tokenmill.core.events import Delta, Finished
from tokenmill.core.request import Chat, Infill, Message, NamedTool, Text, Tool, ToolCall
from tokenmill.core.sampling_params import SamplingParams, StructuredOutputsParams

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"city": {"type": ["string", "null"], "default": None}}}
FUNCTION = {"name": "weather", "description": "Now.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]


@pytest.fixture
def request_of(scripted):
    def request_of(route, **body):
        server, model = scripted
        model.script = say("Hello")
        response = server.post(route, **body)
        assert response.status_code == 200, response.text
        return model.requests[-1]

    return request_of


@pytest.fixture
def choice_of(scripted):
    """The whole reply's, after checking that the client joins the stream to the same."""

    def choice_of(script, **options):
        server, model = scripted
        model.script = script
        completions = server.client.chat.completions
        arguments = {"model": model.name, "messages": HI, **options}
        whole = completions.create(**arguments)
        with completions.stream(**arguments, stream_options={"include_usage": True}) as stream:
            list(stream)
            streamed = stream.current_completion_snapshot
        ignored = {"parsed": True, "tool_calls": {"__all__": {"index"}}}
        messages = [
            reply.choices[0].message.model_dump(exclude=ignored, exclude_none=True)
            for reply in (whole, streamed)
        ]
        assert messages[0] == messages[1] and whole.usage == streamed.usage
        assert whole.choices[0].finish_reason == streamed.choices[0].finish_reason
        return messages[0], whole.choices[0].finish_reason, whole.usage

    return choice_of


def test_only_what_was_sent_is_passed_on(request_of):
    assert request_of(COMPLETIONS, prompt="a", n=None).params == SamplingParams()
    request = request_of(CHAT, messages=HI)
    assert request.params == SamplingParams(max_tokens=None)
    assert request.prompt == Chat([Message("user", "Hi")], tools=[])
    search = {"best_of": 3, "use_beam_search": True, "length_penalty": 2, "early_stopping": "never"}
    for sent in (search, {"typical_p": 0.5, "bad_words": ["x"]}):
        assert request_of(COMPLETIONS, prompt="a", **sent).params == SamplingParams(**sent)


@pytest.mark.parametrize(
    ("sent", "options"),
    [
        ({"response_format": {"type": "json_object"}}, {"json_object": True}),
        *(
            ({"response_format": form}, {"json": SCHEMA})
            for form in [
                {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}},
                {"type": "json_object", "schema": SCHEMA},
                {"type": "json_object", "value": SCHEMA},
                {"type": "json_schema", "value": {"name": "a", "schema": SCHEMA}},
            ]
        ),
        ({"response_format": {"type": "regex", "value": "a+"}}, {"regex": "a+"}),
        ({"structured_outputs": {"json": SCHEMA, "disable_fallback": False}}, {"json": SCHEMA}),
        (
            {"guided_json": "{}", "guided_whitespace_pattern": " ?"},
            {"json": "{}", "whitespace_pattern": " ?"},
        ),
        ({"guided_regex": "a+", "response_format": {"type": "text"}}, {"regex": "a+"}),
        ({"guided_choice": ["a", "b"]}, {"choice": ["a", "b"]}),
        ({"guided_grammar": 'root ::= "a"'}, {"grammar": 'root ::= "a"'}),
    ],
)
def test_each_form_of_constraint(request_of, sent, options):
    params = request_of(CHAT, messages=HI, **sent).params
    assert params.structured_outputs == StructuredOutputsParams(**options)


def test_tools_and_their_history(request_of):
    call = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    history = [
        *HI,
        {
            "role": "assistant",
            "content": None,
            "reasoning_content": "Hm.",
            "refusal": None,
            "tool_calls": [{"id": "c", "type": "function", "function": call}],
        },
        {"role": "tool", "tool_call_id": "c", "content": [{"type": "text", "text": "Rain"}]},
    ]
    choice = {"type": "function", "function": {"name": "weather"}}
    chat = request_of(CHAT, messages=history, tools=TOOLS, tool_choice=choice).prompt
    assert chat.messages[1:] == [
        Message("assistant", "", reasoning="Hm.", tool_calls=(ToolCall("c", **call),)),
        Message("tool", ["Rain"], tool_call_id="c"),
    ]
    assert (chat.tools, chat.tool_choice) == ([Tool(**FUNCTION)], NamedTool("weather"))

    history[1:] = [
        {"role": "assistant", "function_call": call | {"arguments": {"city": "Oslo"}}},
        {"role": "function", "name": "weather", "content": "Rain"},
    ]
    options = {"functions": [FUNCTION], "function_call": {"name": "weather"}}
    legacy = request_of(CHAT, messages=history, **options).prompt
    (made,), result = legacy.messages[1].tool_calls, legacy.messages[2]
    assert made == ToolCall(made.id, **call)
    assert result == Message("tool", "Rain", {"name": "weather"}, tool_call_id=made.id)
    assert (legacy.tools, legacy.tool_choice) == (chat.tools, chat.tool_choice)
    assert chat.parallel_tool_calls and not legacy.parallel_tool_calls


def test_a_priority_reaches_the_request(request_of):
    chat = {"messages": HI, "max_tokens": 1}
    bodies = {CHAT: chat, "/v1/messages": chat, COMPLETIONS: {"prompt": "a"}}
    for route, body in (bodies | {"/v1/responses": {"input": "a"}}).items():
        assert request_of(route, **body, priority=-3).priority == -3


def test_reasoning_effort(request_of):
    chats = [request_of(CHAT, messages=HI, reasoning_effort=e).prompt for e in ("none", "low")]
    assert [(c.thinking, c.reasoning_effort) for c in chats] == [(False, None), (True, "low")]


@pytest.mark.parametrize(
    ("sent", "prompt"),
    [
        ({"prompt": "a", "suffix": "b"}, Infill("a", "b")),
        ({"prompt": "a<FILL_ME>", "infilling": True}, Infill("a", "")),
        (
            {"prompt": "a<FILL_ME>b", "infilling": True, "suffix_first": True},
            Infill("a", "b", True),
        ),
        ({"prompt": "a<FILL_ME>b", "suffix": ""}, Text("a<FILL_ME>b")),
    ],
)
def test_gaps(request_of, sent, prompt):
    assert request_of(COMPLETIONS, **sent).prompt == prompt


def test_reasoning_text_and_calls(choice_of):
    message, reason, usage = choice_of(CALLS, tools=TOOLS)
    assert message == {
        "role": "assistant",
        "content": "Let me see.",
        "reasoning": "Two cities.",
        "reasoning_content": "Two cities.",
        "tool_calls": [
            {"id": id, "type": "function", "function": {"name": "weather", "arguments": arguments}}
            for id, arguments in [("a", '{"city": "Oslo"}'), ("b", "{}")]
        ],
    }
    assert (reason, usage.completion_tokens_details.reasoning_tokens) == ("tool_calls", 2)
    hidden, *_ = choice_of(CALLS, tools=TOOLS, extra_body={"include_reasoning": False})
    assert hidden == {key: value for key, value in message.items() if "reasoning" not in key}


def test_content_is_null_only_beside_calls(choice_of):
    message, reason, _ = choice_of(CUT_OFF, tools=TOOLS)
    assert "content" not in message and reason == "length"
    assert choice_of(say(""), tools=TOOLS)[0] == {"role": "assistant", "content": ""}


def test_a_legacy_function_call(choice_of):
    script = [CUT_OFF[0], Finished(0, 0, "tool_calls", None)]
    message, reason, _ = choice_of(script, functions=[FUNCTION])
    call = {"name": "weather", "arguments": '{"ci'}
    assert (message, reason) == ({"role": "assistant", "function_call": call}, "function_call")


@pytest.mark.parametrize(("error", "status"), [(UpstreamError, 502), (UpstreamTimeoutError, 504)])
def test_an_upstreams_failure(scripted, error, status):
    server, model = scripted
    model.script = [Delta(0, 0, "Hel", ()), error("It broke off.")]
    assert server.post(CHAT, messages=HI).status_code == status
    with pytest.raises(openai.APIError, match="It broke off"):
        list(server.client.chat.completions.create(model=model.name, messages=HI, stream=True))
