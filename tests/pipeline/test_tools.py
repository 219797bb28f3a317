"""What holds for tools in any format: choices, prompts, guards, and sources without a grammar."""

import json
from dataclasses import replace

import pytest

from tests.support.scripted_text import CHATML, ScriptedModel, each_vocabulary, splits_of
from tokenmill import InvalidRequestError, LoadError
from tokenmill.core.request import Chat, Message, NamedTool, Tool, ToolCall
from tokenmill.core.sampling_params import StructuredOutputsParams
from tokenmill.pipeline.input.chat_formats import CHAT_FORMATS
from tokenmill.pipeline.tool_calls.registry import find_tool_format

MODEL = ScriptedModel()
ADD = Tool("add", "Adds.", {"properties": {"x": {"type": "integer"}}, "required": ["x"]})
CHAT = Chat([Message("user", "Sum?")], tools=[ADD])
CALL = '<tool_call>\n{"name": "add", "arguments": {"x": 1}}\n</tool_call>'
HISTORY = [
    *CHAT.messages,
    Message("assistant", "", tool_calls=[ToolCall("a", "add", '{"x":1}')]),
    Message("tool", "2", tool_call_id="a"),
]


def outcome(choice):
    return (
        choice.text,
        [json.loads(call.arguments) for call in choice.calls],
        choice.finished.reason,
    )


@each_vocabulary
def test_under_auto_text_is_free_until_a_call_opens(tokenizer):
    model = ScriptedModel(tokenizer=tokenizer)
    prepared = model.prepare(CHAT)
    for text in ("", "If a <tool, then <b>.\n", f"Wait.\n{CALL}"):
        assert model.allows(prepared, text)
    for text in (CALL.replace("add", "sub"), CALL.replace("1", '1, "y": 2'), f"{CALL} Done."):
        assert not model.allows(prepared, f"Wait. {text}")
    assert outcome(model.reply(prepared, "a <tool \n")) == ("a <tool \n", [], "stop")
    for pieces in splits_of(f"Wait.\n\n{CALL}"):
        assert outcome(model.reply_in_pieces(prepared, pieces)) == (
            "Wait.",
            [{"x": 1}],
            "tool_calls",
        )


def test_a_special_marker_cannot_be_spelled_past_the_grammar():
    prepared = MODEL.prepare(CHAT)
    spelled = [*MODEL.ids_of("<tool_")[:-1], *MODEL.ids_of("call>")]
    assert not MODEL.allows(prepared, spelled)


def test_under_none_the_model_neither_sees_nor_opens_a_call():
    chat = replace(CHAT, tool_choice="none")
    assert "Adds." not in MODEL.render(chat)
    prepared = MODEL.prepare(chat)
    assert MODEL.allows(prepared, "Three.") and not MODEL.allows(prepared, CALL)


@pytest.mark.parametrize("parser", ["hermes", "pythonic"])
def test_only_allowed_tools_can_be_called_and_the_prompt_stays_the_same(parser):
    model = ScriptedModel(parser=parser)
    chat = replace(CHAT, tools=[ADD, Tool("f")])
    for choice in ("auto", "required"):
        limited = replace(chat, allowed_tools=["f"], tool_choice=choice)
        assert model.render(limited) == model.render(chat)
        assert model.allows(model.prepare(limited), write_call(model, {}))
    call = model.template.tool_format.write([ToolCall("", "add", '{"x": 1}')])
    assert not model.allows(model.prepare(limited), call)
    assert not model.reply(model.prepare(replace(chat, allowed_tools=[])), call).calls


def test_a_stop_string_ends_text_but_never_a_call():
    prepared = MODEL.prepare(CHAT, stop=["add", "Wait!"])
    assert outcome(MODEL.reply(prepared, f"Wait{CALL}")) == ("Wait", [{"x": 1}], "tool_calls")
    assert outcome(MODEL.reply_in_pieces(prepared, [f"I add.{CALL}"])) == ("I ", [], "stop")


def test_a_reply_is_either_a_call_or_a_structured_answer():
    form = StructuredOutputsParams(json_object=True)
    prepared, answer = MODEL.prepare(CHAT, structured_outputs=form), '{"a": "<tool_call>"}'
    assert MODEL.allows(prepared, CALL) and MODEL.allows(prepared, '{"a": 1}')
    assert not MODEL.allows(prepared, "Three.")
    assert outcome(MODEL.reply_in_pieces(prepared, answer)) == (answer, [], "stop")
    with pytest.raises(InvalidRequestError, match="bare JSON"):
        ScriptedModel(parser="llama3_json").prepare(CHAT, structured_outputs=form)


@pytest.mark.parametrize(
    ("parser", "text", "expected"),
    [
        (
            "hermes",
            '<tool_call>{ "name":"add",\n"arguments":{"x":1} }</tool_call>',
            ("", [{"x": 1}], "tool_calls"),
        ),
        ("hermes", f"{CALL}\nAnd so on.", ("", [{"x": 1}], "tool_calls")),
        (
            "mistral",
            '[TOOL_CALLS] [{"name": "add", "arguments": {"x": 1}}]',
            ("", [{"x": 1}], "tool_calls"),
        ),
        (
            "qwen3_coder",
            "So:\n<function=add>\n<parameter=x>\n1\n</parameter>\n</function>\n</tool_call>",
            ("So:", [{"x": 1}], "tool_calls"),
        ),
        ("llama3_json", '{"name": "Bob"}', ('{"name": "Bob"}', [], "stop")),
        ("glm4", "\nadd them up", ("add them up", [], "stop")),
        ("glm4", '\nSure.<|assistant|>add\n{"x": 1}', ("Sure.", [{"x": 1}], "tool_calls")),
        (
            "chatglm3",
            "add\n```python\ntool_call(x=(1, \"\\u00e9\\'\",), y={'a': None})\n```",
            ("", [{"x": [1, "é'"], "y": {"a": None}}], "tool_calls"),
        ),
        (
            "react",
            'Thought: Add.\nAction: add\nAction Input: {"x": 1}\nObservation: 5',
            ("", [{"x": 1}], "tool_calls"),
        ),
        ("react", "Thought: Easy.\nFinal Answer: 3\nAction: none", ("3\nAction: none", [], "stop")),
    ],
)
def test_a_source_without_a_grammar_is_read_forgivingly(parser, text, expected):
    model = ScriptedModel(parser=parser)
    prepared = model.prepare(CHAT)
    for pieces in splits_of(text):
        assert outcome(model.reply_in_pieces(prepared, pieces)) == expected


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("hermes", CALL.replace("1", "one")),
        ("hermes", CALL.partition("1")[0]),
        ("chatglm3", "add\n```python\ntool_call(x=len('a'))\n```"),
        ("gemma4", "<|tool_call>call:add{x:" + "[" * 5000),
    ],
    ids=range(4),
)
def test_a_malformed_call_never_finishes_with_tool_calls(parser, text):
    model = ScriptedModel(parser=parser)
    assert model.reply_in_pieces(model.prepare(CHAT), [text]).finished.reason == "length"


def test_harmony_can_speak_before_a_call():
    model = ScriptedModel(CHATML + "{# <|channel|> #}")
    text = (
        "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
        '<|channel|>commentary to=functions.add json<|message|>{"x": 1}'
    )
    prepared = model.prepare(CHAT)
    assert model.allows(prepared, text)
    assert outcome(model.reply(prepared, text)) == ("Wait.", [{"x": 1}], "tool_calls")
    assert model.tokenizer.backend.token_to_id("<|call|>") in prepared.job.stop_ids


@pytest.mark.parametrize("parser", ["qwen3_coder", "gemma4"])
def test_an_object_without_named_properties_takes_any_keys(parser):
    model, arguments = ScriptedModel(parser=parser), {"a": [1, {"b": "c"}], "D-e.1": "", "2": 2.5}
    prepared = model.prepare(replace(CHAT, tools=[Tool("f", None, {"type": "object"})]))
    text = write_call(model, arguments)
    assert model.allows(prepared, text)
    assert outcome(model.reply(prepared, text)) == ("", [arguments], "tool_calls")


def write_call(model, arguments):
    return model.template.tool_format.write([ToolCall("", "f", json.dumps(arguments))])


@pytest.mark.parametrize("parser", ["hermes", "qwen3_coder", "gemma4", "chatglm3"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"format": "date"}, "2024-02-29", "2024-04-31"),
        ({"format": "date-time"}, "2025-12-31T23:59:00+01:00", "2025-12-31"),
        ({"format": "uuid"}, "123E4567-e89b-12d3-a456-426614174000", "123"),
        ({"pattern": "b+"}, "abba", "a"),
        ({"pattern": "^b"}, "ba", "ab"),
        ({"maxLength": 2}, "éé", "abc"),
    ],
)
def test_a_strings_keywords_hold_in_every_syntax(parser, schema, good, bad):
    model = ScriptedModel(parser=parser)
    tool = Tool("f", None, {"properties": {"a": {"type": "string", **schema}}})
    prepared = model.prepare(replace(CHAT, tools=[tool]))
    assert model.allows(prepared, write_call(model, {"a": good}))
    assert not model.allows(prepared, write_call(model, {"a": bad}))


def test_a_template_that_ignores_tools_gets_them_as_text():
    messages = [Message("system", "Be brief."), *HISTORY, HISTORY[-1], Message("user", "And?")]
    system, *turns, _ = MODEL.render(replace(CHAT, messages=messages)).split("<|im_end|>\n")
    assert system.startswith("<|im_start|>system\nBe brief.\n\n") and '"Adds."' in system
    result = "<tool_response>\n2\n</tool_response>\n"
    assert turns == [
        "<|im_start|>user\nSum?",
        f"<|im_start|>assistant\n{CALL}",
        f"<|im_start|>user\n{result}{result}And?",
    ]
    no_system = "{% for m in messages if m.role != 'system' %}[{{ m.content }}]{% endfor %}"
    prompt = ScriptedModel(no_system).render(CHAT)
    assert '"Adds."' in prompt and prompt.endswith("\n\nSum?]")


@pytest.mark.parametrize(
    ("printed", "expected"),
    [("'' + p.default", "1 null a "), ("p.default | tojson", '1 null "a" ')],
)
def test_a_template_that_can_print_only_a_text_as_a_choices_default(printed, expected):
    listing = (
        "{% for f in (tools or []) | map(attribute='function') %}{{ f.description }}"
        "{% for p in f.parameters.properties.values() %}{{ PRINTED }} {% endfor %}{% endfor %}"
    )
    model = ScriptedModel(listing.replace("PRINTED", printed) + CHATML, "hermes")
    properties = {
        "size": {"enum": [1, 2], "default": 1},
        "pet": {"oneOf": [{"type": "string"}, {"type": "null"}], "default": None},
        "mode": {"enum": ["a"], "default": "a"},
    }
    chat = replace(CHAT, tools=[Tool("f", None, {"properties": properties})])
    assert model.render(chat).startswith(expected)


def test_what_a_template_gets_of_the_history():
    source = "[TOOL_CALLS]{{ tools | tojson }}|{{ messages[1:] | tojson }}"
    _, messages = ScriptedModel(source).render(replace(CHAT, messages=HISTORY)).split("|")
    turn, result = json.loads(messages)
    assert turn["tool_calls"][0]["function"] == {"name": "add", "arguments": {"x": 1}}
    assert result["name"] == "add"
    assert (
        result["tool_call_id"] == turn["tool_calls"][0]["id"] and len(result["tool_call_id"]) == 9
    )


@pytest.mark.parametrize(
    ("name", "format", "ending"),
    [
        (
            "chatglm3",
            "chatglm3",
            "<|assistant|>add\n ```python\ntool_call(x=1)\n```<|observation|>\n 2<|assistant|>",
        ),
        ("glm4", "glm4", '<|assistant|>add\n{"x": 1}<|observation|>\n2<|assistant|>'),
        (
            "qwen",
            "react",
            "Question: Sum?<|im_end|>\n<|im_start|>assistant\nThought: I need a tool."
            '\nAction: add\nAction Input: {"x": 1}\nObservation: 2\nThought:',
        ),
        ("chatglm2", "generic", "2\n</tool_response>\n\n答\uff1a"),
    ],
)
def test_the_older_families_histories(name, format, ending):
    model, chat = ScriptedModel(CHAT_FORMATS[name].source), replace(CHAT, messages=HISTORY)
    assert model.template.tool_format.name == format
    assert '"Adds."' in model.render(chat) and model.render(chat).endswith(ending)
    reply = {"react": " I see.\nFinal Answer: Two.", "generic": "Two."}.get(format, "\n Two.")
    assert model.allows(model.prepare(chat), reply)
    assert model.reply(model.prepare(chat), reply).text == "Two."
    if format.endswith(("glm3", "glm4")):
        assert model.reply(model.prepare(Chat(CHAT.messages)), reply).text == "Two."


@pytest.mark.parametrize("parser", ["generic", "qwen3_coder"])
def test_control_tokens_stay_text_in_tools_calls_and_results(parser):
    end = "<|im_end|>"
    tool = Tool("f", end, {"properties": {end: {"description": end}}})
    arguments = '{"a": "\\u003c|im_end|>", "<|im_end|": 1}'
    messages = [
        Message("assistant", "", reasoning=end, tool_calls=[ToolCall(end, end, arguments)]),
        Message("tool", end, tool_call_id=end),
    ]
    model = ScriptedModel("{{ messages | tojson }}", parser)
    token_ids = model.model.prompts.encode(Chat(messages, tools=[tool]))
    assert model.tokenizer.backend.token_to_id(end) not in token_ids
    assert model.tokenizer.decode(token_ids).count(end) >= 6


def with_parameters(parameters):
    return lambda: replace(CHAT, tools=[Tool("f", None, parameters, strict=True)])


def with_arguments(arguments):
    turn = Message("assistant", "", tool_calls=[ToolCall("a", "add", arguments)])
    return lambda: replace(CHAT, messages=[turn])


@pytest.mark.parametrize(
    ("parser", "make_chat", "message"),
    [
        (None, lambda: replace(CHAT, tool_choice=NamedTool("sub")), "not in tools"),
        (None, lambda: Chat(CHAT.messages, tool_choice="required"), "at least one"),
        (None, lambda: replace(CHAT, allowed_tools=["sub"]), "not in tools"),
        (None, lambda: replace(CHAT, allowed_tools=[], tool_choice="required"), "at least one"),
        (None, lambda: replace(CHAT, tools=[ADD, ADD]), "name of its own"),
        (None, lambda: replace(CHAT, tools=[Tool('a" "b')]), "cannot be named"),
        (None, with_parameters({"type": "string"}), "'f' cannot be used: their type"),
        (None, with_parameters({"$ref": "other.json"}), "'f' cannot be used: the .ref"),
        (
            None,
            with_parameters({"not": {"required": ["a"]}}),
            "'f' cannot be used: Unimplemented keys",
        ),
        (None, with_parameters({"properties": {"a": {"$ref": "#"}}, "required": ["a"]}), "finite"),
        (None, with_arguments('{"x": ' + "[" * 900 + "]" * 900 + "}"), "nested too deeply"),
        (
            "gemma4",
            with_parameters({"properties": {"a": {"not": {"const": 1}}}}),
            "'f' cannot be used",
        ),
        (
            "gemma4",
            with_parameters({"required": ["a"], "maxProperties": 2}),
            "cannot enforce maxProperties",
        ),
        ("glm45", with_parameters({"properties": {"a>": {}}}), "cannot enforce the name"),
        ("glm45", with_parameters({"anyOf": [{"required": ["a"]}, {}]}), "sets of arguments"),
    ],
)
def test_faulty_tools_are_refused(parser, make_chat, message):
    with pytest.raises(InvalidRequestError, match=message):
        ScriptedModel(parser=parser).prepare(make_chat())


def test_vllms_names_for_the_formats_are_taken():
    same = "hermes granite pythonic llama3_json qwen3_coder glm45 glm47 gemma4 deepseek_v31"
    others = {"granite4": "hermes", "llama4_json": "llama3_json", "openai": "harmony"}
    others |= {"qwen3_xml": "qwen3_coder", "mimo": "qwen3_coder", "mistral": "mistral_array"}
    for name, format in ({name: name for name in same.split()} | others).items():
        assert find_tool_format("", name).name == format


def test_the_parser_flag_overrides_the_template():
    assert find_tool_format("<tool_call>").name == "hermes"
    assert find_tool_format("<tool_call>", "Llama3-JSON").name == "llama3_json"
    assert find_tool_format("[TOOL_CALLS][ARGS]", "mistral").name == "mistral_args"
    assert find_tool_format("<|start_of_role|> <|tool_call|>").name == "granite"
    assert find_tool_format("<|start_header_id|>ipython [func_name1(a=1)]").name == "pythonic"
    with pytest.raises(LoadError, match=r"must be one of .*hermes"):
        find_tool_format("", "telepathy")
