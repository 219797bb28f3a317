"""Anthropic's client, unmodified."""

import anthropic
import jsonschema
import pydantic
import pytest

from tests.support.checkpoints import SMOLLM
from tests.support.reciter import reciting
from tests.support.scripted_events import say
from tests.support.servers import serve_in_thread
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import UpstreamError
from tokenmill.loader.load import load

HI = [{"role": "user", "content": "Hi"}]
PLACE = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "description": "Looks outside.", "input_schema": PLACE}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
# Hermes calls and <think> tags, with a switch for thinking.
TEMPLATE = """
{%- if tools %}<|im_start|>system
<tools>{{ tools | tojson }}</tools> Call them in <tool_call></tool_call> tags.<|im_end|>
{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""


def call_text(city):
    return f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


@pytest.fixture(scope="module")
def served():
    with reciting(chat_template=TEMPLATE) as running:
        running.anthropic = client_of(running)
        yield running


def client_of(server):
    # Its strict mode checks each reply and event against the client's own types.
    return anthropic.Anthropic(
        base_url=server.url, api_key="none", max_retries=0, _strict_response_validation=True
    )


def create(served, messages=HI, max_tokens=100, **options):
    """The whole message, after checking that a stream builds the same one."""
    request = {"model": served.model, "messages": messages, "max_tokens": max_tokens, **options}
    whole = served.anthropic.messages.create(**request)
    with served.anthropic.messages.stream(**request) as stream:
        kinds = [event.type for event in stream]
        streamed = stream.get_final_message()
    assert kinds[0] == "message_start" and kinds[-2:] == ["message_delta", "message_stop"]
    assert kinds.count("content_block_stop") == len(whole.content)
    random = {"id": True, "content": {"__all__": {"id", "parsed_output"}}}
    assert streamed.model_dump(exclude=random) == whole.model_dump(exclude=random)
    return whole


@pytest.mark.parametrize(
    ("options", "text", "ending", "num_tokens"),
    [
        ({}, "One, two", ("end_turn", None), 4),
        ({"max_tokens": 2}, "One,", ("max_tokens", None), 2),
        ({"stop_sequences": [", t"]}, "One", ("stop_sequence", ", t"), 3),
    ],
)
def test_each_way_to_end(served, options, text, ending, num_tokens):
    served.source.say("One, two")
    message = create(served, **options)
    assert [block.text for block in message.content] == [text]
    assert (message.stop_reason, message.stop_sequence) == ending
    usage = message.usage
    assert (usage.input_tokens, usage.output_tokens) == (
        len(served.source.job.prompt_ids),
        num_tokens,
    )


def test_a_full_context_is_told_from_max_tokens(served):
    served.source.say("word " * 100)
    message = create(served, [{"role": "user", "content": "word " * 2000}])
    assert message.stop_reason == "model_context_window_exceeded"
    assert message.usage.input_tokens + message.usage.output_tokens == 2048


def test_thinking_text_and_calls_become_blocks(served):
    served.source.say(f"<think>Two cities.</think>Looking.{call_text('Oslo')}\n{call_text('Lima')}")
    message = create(served, tools=[WEATHER], thinking={"type": "enabled", "budget_tokens": 1024})
    thinking, text, first, second = message.content
    assert (thinking.thinking, text.text) == ("Two cities.", "Looking.")
    assert [(call.name, call.input["city"]) for call in (first, second)] == [
        ("weather", "Oslo"),
        ("weather", "Lima"),
    ]
    assert first.id != second.id and message.stop_reason == "tool_use"
    assert 0 < message.usage.output_tokens_details.thinking_tokens < message.usage.output_tokens
    assert "Looks outside." in served.source.prompt

    served.source.say("Cold")
    results = [
        {
            "type": "tool_result",
            "tool_use_id": first.id,
            "content": [{"type": "text", "text": "3"}],
        },
        {"type": "tool_result", "tool_use_id": second.id, "content": "down", "is_error": True},
        {"type": "text", "text": "So?", "cache_control": {"type": "ephemeral"}},
    ]
    history = [*HI, message.to_param(), {"role": "user", "content": results}]
    reply = create(served, history, tools=[WEATHER])
    assert served.source.prompt.endswith(
        f"<think>Two cities.</think>Looking.{call_text('Oslo')}{call_text('Lima')}<|im_end|>\n"
        "<|im_start|>tool\n3<|im_end|>\n<|im_start|>tool\nError: down<|im_end|>\n"
        "<|im_start|>user\nSo?<|im_end|>\n<|im_start|>assistant\n<think></think>"
    )
    counted = served.anthropic.messages.count_tokens(
        model=served.model, messages=history, tools=[WEATHER]
    )
    assert counted.input_tokens == reply.usage.input_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_the_clients_tool_runner_whose_threads_are_not_stored(served, stream):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Looks outside."""
        served.source.say("Cold.")
        return f"3 in {city}"

    served.source.say(call_text("Oslo"))
    runner = served.anthropic.beta.messages.tool_runner(
        model=served.model, messages=HI, max_tokens=50, tools=[weather], stream=stream
    )
    assert runner.until_done().content[0].text == "Cold."
    parts = ["Looks outside.", "user\nHi", call_text("Oslo"), "tool\n3 in Oslo"]
    assert [part for part in parts if part not in served.source.prompt] == []


def test_an_effort_asks_for_thinking_unless_that_is_switched_off(served):
    served.source.say("Yes")
    for thinking, ending in [(anthropic.omit, "assistant\n"), ({"type": "disabled"}, "</think>")]:
        create(served, thinking=thinking, output_config={"effort": "max"})
        assert served.source.prompt.endswith(ending)


def test_thinking_that_is_left_out_of_the_reply_comes_back_in_its_signature(served):
    served.source.say("<think>Café.</think>Yes")
    message = create(served, thinking={"type": "adaptive", "display": "omitted"})
    thinking, text = message.content
    assert (thinking.thinking, text.text) == ("", "Yes")
    create(served, [*HI, message.to_param(), *HI])
    assert "<think>Café.</think>Yes" in served.source.prompt

    thinking.signature = "QW5vdGhlcidz"
    create(served, [*HI, message.to_param(), *HI])
    assert "assistant\nYes" in served.source.prompt


def test_a_real_model_answers_once_its_budget_for_thinking_is_spent():
    template = TEMPLATE.replace("{% if enable_thinking is false %}<think></think>{% endif %}", "")
    config = ModelConfig(model=SMOLLM, threads=1, chat_template=template + "<think>")
    model = load(config).model
    with serve_in_thread(model) as server:
        message = client_of(server).messages.create(
            model=SMOLLM,
            messages=[{"role": "user", "content": "Why is the sky blue?"}],
            max_tokens=12,
            thinking={"type": "enabled", "budget_tokens": 6},
            extra_body={"temperature": 0},
        )
    assert [block.type for block in message.content] == ["thinking", "text"]
    assert len(model.prompts.tokenizer.encode(message.content[0].thinking, False)) == 6


def test_a_call_that_is_cut_off_is_not_tool_use(served):
    text = call_text("Oslo")
    served.source.say(text)
    limit = len(served.source.tokenizer.encode(text[: text.index("Oslo")], False))
    message = create(served, tools=[WEATHER], max_tokens=limit)
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {})


def test_arguments_that_no_grammar_held_never_make_a_broken_reply(served):
    served.source.say(call_text("Oslo").replace('"Oslo"', "1e999"), gives_ids=False)
    request = {"messages": HI, "max_tokens": 50, "tools": [WEATHER]}
    assert served.post("/v1/messages", **request).json()["content"][0]["input"] == {"city": None}
    served.source.say(call_text("Oslo").replace('"Oslo"', "Oslo"), gives_ids=False)
    response = served.post("/v1/messages", **request)
    assert response.status_code == 500 and "weather are not JSON" in response.text


def test_system_prompts_merged_turns_and_a_prefilled_reply(served):
    served.source.say(" is blue")
    system = [{"type": "text", "text": "Be brief."}]
    start = {"role": "assistant", "content": "The sky"}
    assert create(served, [*HI, *HI, start], system=system).content[0].text == " is blue"
    assert served.source.prompt == (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi\nHi<|im_end|>\n"
        "<|im_start|>assistant\nThe sky"
    )
    create(served, [*HI, start | {"content": ""}], extra_body={"temperature": 0.5, "top_k": 3})
    assert served.source.prompt.endswith("Hi<|im_end|>\n<|im_start|>assistant\n<think></think>")
    assert (served.source.job.sampling.temperature, served.source.job.sampling.top_k) == (0.5, 3)


def test_models(served):
    (info,) = served.anthropic.models.list()
    assert (info.id, info.type) == ("reciter", "model")
    assert served.anthropic.models.retrieve("reciter") == info
    with pytest.raises(anthropic.NotFoundError) as raised:
        served.anthropic.models.retrieve("other")
    assert raised.value.body["error"]["type"] == "not_found_error"


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"max_tokens": None}, "max_tokens: Field required"),
        ({"max_tokens": -1}, "max_tokens must be"),
        ({"messages": []}, "messages is empty"),
        ({"messages": [{"role": "assistant", "content": ""}]}, "messages is empty"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "content[0]: this model reads"),
        ({"messages": [{"role": "user", "content": [{"type": "x" * 9999}]}]}, "content[0]"),
        ({"messages": [{"role": "user", "content": [{"type": "thinking"}]}]}, "role assistant"),
        ({"messages": [{"role": "user", "content": "word " * 3000}]}, "context length"),
        ({"thinking": {"type": "enabled", "budget_tokens": -1}}, "thinking.budget_tokens"),
        ({"stop_sequences": [""]}, "stop_sequences takes"),
        ({"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "Hosted"),
        ({"tools": [{"name": "weather"}]}, "tools[0].input_schema"),
        ({"tools": [WEATHER, WEATHER]}, "two tools"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool"}}, "needs a name"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "other"}}, "other"),
        ({"compaction": {"type": "summarize"}}, "compaction: this is not supported"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_request_says_why(served, changes, complaint):
    with pytest.raises(anthropic.BadRequestError) as raised:
        served.anthropic.messages.create(
            model=served.model, messages=HI, max_tokens=5, stream=True, extra_body=changes
        )
    error = raised.value.body["error"]
    assert error["type"] == "invalid_request_error"
    assert complaint in error["message"] and len(error["message"]) < 600


def test_an_error_in_a_stream_is_raised(served):
    served.source.say("Well", then=UpstreamError("It broke off."))
    with served.anthropic.messages.stream(model=served.model, messages=HI, max_tokens=5) as stream:
        assert next(stream.text_stream) == "Well"
        with pytest.raises(anthropic.APIStatusError, match="broke off"):
            next(stream.text_stream)


def test_a_real_model_is_held_to_a_tool_and_to_a_schema(server):
    class Answer(pydantic.BaseModel):
        is_raining: bool

    messages = client_of(server).messages
    request = {"model": server.model, "messages": HI, "extra_body": {"temperature": 0}}
    policy = {"type": "any", "disable_parallel_tool_use": True}
    message = messages.create(**request, max_tokens=60, tools=[WEATHER], tool_choice=policy)
    (call,) = message.content
    jsonschema.validate(call.input, PLACE)
    assert (call.name, message.stop_reason) == ("weather", "tool_use")
    parsed = messages.parse(**request, max_tokens=30, output_format=Answer)
    assert isinstance(parsed.parsed_output, Answer)
    warmed = messages.create(**request, max_tokens=0)
    assert (warmed.content, warmed.stop_reason) == ([], "max_tokens")


def test_a_silent_stream_is_kept_alive_with_pings(scripted, monkeypatch):
    server, model = scripted
    for name in ("KEEP_ALIVE_S", "_HEADERS_DELAY_S"):
        monkeypatch.setattr(f"tokenmill.server.api.http.{name}", 0.01)
    monkeypatch.setattr(model, "queued_s", 0.3)
    model.script = say("Hello")
    request = {"model": model.name, "messages": HI, "max_tokens": 5}
    frames = server.post("/v1/messages", **request, stream=True).text
    assert frames.startswith('event: ping\ndata: {"type":"ping"}\n\n')
    with client_of(server).messages.stream(**request) as stream:
        assert stream.get_final_text() == "Hello"
