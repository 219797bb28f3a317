"""Each format's parser, grammar and history, with and without its template."""

# ruff: noqa: RUF001

import json
import re
from dataclasses import replace

import pytest

from tests.support.scripted_text import END, ScriptedModel, each_vocabulary, family_model, splits_of
from tokenmill.core.request import Chat, Message, NamedTool, Tool, ToolCall
from tokenmill.pipeline.output.reply_text import ReplyText
from tokenmill.pipeline.tool_calls.registry import FORMATS

STRING, NUMBER = {"type": "string"}, {"type": "number"}
PLACE = {
    "type": "object",
    "properties": {"lat": NUMBER, "tags": {"type": "array", "items": STRING}},
}
PROPERTIES = {
    "city": STRING,
    "days": {"type": "integer", "minimum": 1},
    "exact": {"type": "boolean"},
    "note": {"anyOf": [STRING, {"type": "null"}]},
    "place": PLACE,
    "zip": STRING,
}
TOOLS = [
    Tool("get", "Takes nothing."),
    Tool("get_weather", None, {"type": "object", "properties": PROPERTIES, "required": ["city"]}),
]
HARD = {
    "city": ' Zürich "Z" \\n\n  {x}, <b>\'s 😀\n',
    "days": 3,
    "exact": True,
    "note": None,
    "place": {"lat": -1.5, "tags": ["a]", ""]},
    "zip": "007",
}
CALLS = [("get_weather", HARD), ("get", {}), ("get_weather", {"city": "true", "note": "nullify"})]
CHAT = Chat([Message("user", "Weather?")], tools=TOOLS)

_JSON = '{"city": "Rome", "days": 2}'
_HERMES = f'<tool_call>\n{{"name": "get_weather", "arguments": {_JSON}}}\n</tool_call>'
# How each family writes one and the same call.
SPELLINGS = {
    "hermes": _HERMES,
    "generic": _HERMES,
    "llama3_json": f'{{"name": "get_weather", "parameters": {_JSON}}}',
    "mistral_array": f'[TOOL_CALLS][{{"name": "get_weather", "arguments": {_JSON}}}]',
    "mistral_ids": f"[TOOL_CALLS]get_weather[CALL_ID]abcDEF123[ARGS]{_JSON}",
    "mistral_args": f"[TOOL_CALLS]get_weather[ARGS]{_JSON}",
    "qwen3_coder": "<tool_call>\n<function=get_weather>\n<parameter=city>\nRome\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
    "glm45": "<tool_call>get_weather\n<arg_key>city</arg_key>\n<arg_value>Rome</arg_value>\n"
    "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>",
    "glm47": "<tool_call>get_weather<arg_key>city</arg_key><arg_value>Rome</arg_value>"
    "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call>",
    "deepseek_v3": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>get_weather\n"
    f"```json\n{_JSON}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek_v31": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>get_weather<｜tool▁sep｜>{_JSON}"
    "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek_v32": '<｜DSML｜function_calls>\n<｜DSML｜invoke name="get_weather">\n'
    '<｜DSML｜parameter name="city" string="true">Rome</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="days" string="false">2</｜DSML｜parameter>\n'
    "</｜DSML｜invoke>\n</｜DSML｜function_calls>",
    "gemma4": '<|tool_call>call:get_weather{city:<|"|>Rome<|"|>,days:2}<tool_call|>',
    "harmony": "<|channel|>commentary to=functions.get_weather "
    f"<|constrain|>json<|message|>{_JSON}",
    "smollm2": f'<tool_call>[{{"name": "get_weather", "arguments": {_JSON}}}]</tool_call>',
    "chatglm3": "get_weather\n ```python\ntool_call(city='Rome', days=2)\n```",
    "granite": f'<|tool_call|>[{{"name": "get_weather", "arguments": {_JSON}}}]',
    "pythonic": '[get_weather(city="Rome", days=2)]',
    "lfm2": '<|tool_call_start|>[get_weather(city="Rome", days=2)]<|tool_call_end|>',
    "nemotron_json": f'<TOOLCALL>[{{"name": "get_weather", "arguments": {_JSON}}}]</TOOLCALL>',
    "glm4": f"get_weather\n{_JSON}",
    "react": f"Action: get_weather\nAction Input: {_JSON}",
}
# Each template's format, what precedes the reply in it, and what ends that.
TEMPLATES = {
    "Qwen-Qwen2.5-7B-Instruct": ("hermes", "<|im_start|>assistant\n", "<|im_end|>"),
    "Qwen-Qwen3-0.6B": ("hermes", "<|im_start|>assistant\n", "<|im_end|>"),
    "Qwen3-Coder": ("qwen3_coder", "<|im_start|>assistant\n", "<|im_end|>"),
    "Qwen3.5-4B": ("qwen3_coder", "<|im_start|>assistant\n<think>\n", "<|im_end|>"),
    "GLM-4.6": ("glm45", "<|assistant|>", END),
    "glm4moe": ("glm45", "<|assistant|>", END),
    "meta-llama-Llama-3.1-8B-Instruct": ("llama3_json", "assistant<|end_header_id|>\n\n", "<|eot"),
    "mistralai-Mistral-Nemo-Instruct-2407": ("mistral_array", "[/INST]", END),
    "Mistral-Small-3.2-24B-Instruct-2506": ("mistral_ids", "[/INST]", END),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("mistral_args", "[/INST]", END),
    "deepseekv3": ("deepseek_v3", "<｜Assistant｜>", "<｜end▁of"),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": ("deepseek_v3", "<｜Assistant｜>", "<｜end▁of"),
    "deepseek-ai-DeepSeek-V3.1": ("deepseek_v31", "<think></think>", "<｜end▁of"),
    "google-gemma-4-31B-it": ("gemma4", "<|turn>model\n", "<|tool_response>"),
    "openai-gpt-oss-120b": ("harmony", "<|start|>assistant", "<|call|>"),
    "LFM2.5-Instruct": ("lfm2", "<|im_start|>assistant\n", "<|im_end|>"),
    "gemma3": ("generic", "<start_of_turn>model\n", "<end_of_turn>"),
    "phi3_5": ("generic", "<|assistant|>\n", "<|end|>"),
    "HuggingFaceTB-SmolLM3-3B": ("generic", "<|im_start|>assistant\n", "<|im_end|>"),
}

each_format = pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)
each_template = pytest.mark.parametrize("name", TEMPLATES)


def calls_of(choice):
    return [(call.name, json.loads(call.arguments)) for call in choice.calls]


def as_history(calls):
    return [ToolCall(f"call_{i}", name, json.dumps(given)) for i, (name, given) in enumerate(calls)]


def assert_round_trip(model, chat, text, calls):
    """The grammar takes the text, and it parses to the calls however it is split."""
    for choice in ("auto", "required"):
        prepared = model.prepare(replace(chat, tool_choice=choice))
        assert model.allows(prepared, text), choice
    replies = [model.reply_in_pieces(prepared, pieces) for pieces in splits_of(text)]
    for reply in [model.reply(prepared, text), *replies]:
        assert (reply.text, calls_of(reply), reply.finished.reason) == ("", calls, "tool_calls")


@each_format
@each_vocabulary
def test_a_call_as_the_family_writes_it(format, tokenizer):
    model = ScriptedModel(parser=format.name, tokenizer=tokenizer)
    text = SPELLINGS[format.name]
    assert_round_trip(model, CHAT, text, [("get_weather", json.loads(_JSON))])
    required = model.prepare(replace(CHAT, tool_choice="required"))
    for wrong in (re.sub(r"\b2\b", "0", text), text.replace("get_", "set_"), "Sunny.", ""):
        assert not model.allows(required, wrong), wrong
    assert not model.allows(model.prepare(replace(CHAT, tool_choice=NamedTool("get"))), text)


@each_format
def test_awkward_values_and_parallel_calls(format):
    model = ScriptedModel(parser=format.name)
    calls = CALLS[:1] if format.separator is None else CALLS
    text = format.write([replace(call, id="abcDEF123") for call in as_history(calls)])
    assert_round_trip(model, CHAT, text, calls)
    one_only = model.prepare(replace(CHAT, parallel_tool_calls=False))
    assert model.allows(one_only, text) == (len(calls) == 1)


@each_format
def test_a_call_streams_and_one_that_is_cut_off_finishes_with_length(format):
    model = ScriptedModel(parser=format.name)
    prepared = model.prepare(replace(CHAT, tool_choice="required"))
    token_ids = model.ids_of(SPELLINGS[format.name])
    reply, pieces = ReplyText(prepared.request.params, prepared.structure, model.tokenizer), []
    for token_id in token_ids[:-1]:
        reply.add_token(token_id, is_shown=True)
        pieces += reply.take()[2]
    first, *pieces = pieces
    assert first.id and first.name == "get_weather" and not first.arguments
    assert not any(piece.id or piece.name for piece in pieces)
    assert "m" in [piece.arguments for piece in pieces]
    for length in range(1, len(token_ids), 3):
        cut = model.fold(prepared, model.as_tokens(token_ids[:length], "length"))
        assert (cut.text, cut.finished.reason) == ("", "length")
        assert all(
            call.name == "get_weather" and _JSON.startswith(call.arguments) for call in cut.calls
        )


@each_template
@each_vocabulary
def test_calls_that_the_familys_template_renders(name, tokenizer):
    model, (format, before, after) = family_model(name, tokenizer), TEMPLATES[name]
    assert model.template.tool_format.name == format
    calls = CALLS[:1] if model.template.tool_format.separator is None else CALLS
    turn = Message("assistant", "", tool_calls=as_history(calls))
    chat = replace(CHAT, messages=[*CHAT.messages, turn], add_generation_prompt=False)
    text = model.render(chat).rpartition(before)[2].partition(after)[0]
    assert_round_trip(
        model, replace(CHAT, thinking=False if "deepseek" in name else None), text, calls
    )


@each_template
def test_the_familys_template_shows_the_tools_and_the_whole_history(name):
    model = family_model(name)
    calls = as_history([("get_weather", {"city": "Rome"}), ("get_weather", {"city": "Oslo"})])
    messages = [
        *CHAT.messages,
        Message("assistant", "Let me see.", reasoning="Two cities.", tool_calls=calls),
        Message("tool", ["sunny"], tool_call_id=calls[0].id),
        Message("tool", "rainy", tool_call_id=calls[1].id),
    ]
    prompt = model.render(replace(CHAT, messages=messages))
    for text in ("Takes nothing.", "Weather?", "Rome", "Oslo", "sunny", "rainy"):
        assert prompt.count(text) == 1, text
    assert prompt.index("Rome") < prompt.index("sunny") < prompt.index("rainy")
    assert '\\"city' not in prompt and "None" not in prompt
    for reply in ([Message("assistant", "Mixed.")], []):
        prompt = model.render(replace(CHAT, messages=[*messages, *reply, Message("user", "Ta")]))
        assert prompt.index("rainy") < prompt.rindex("Ta")
