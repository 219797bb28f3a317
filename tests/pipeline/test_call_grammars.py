"""A grammar takes every call that is valid, and no other."""

import json
import random
from decimal import Decimal

import jsonschema
import pytest

from tests.support.calls import random_parameters, spell_calls
from tests.support.scripted_text import CHATML, ScriptedModel, byte_tokenizer
from tokenmill.core.request import MAX_TOOLS, Chat, Message, Tool, ToolCall, ToolGrammar
from tokenmill.pipeline.tool_calls.registry import FORMATS

QUESTION = [Message("user", "Go.")]
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
# One format for each syntax of arguments.
SYNTAXES = ["hermes", "qwen3_coder", "glm47", "deepseek_v32", "gemma4", "pythonic"]
each_syntax = pytest.mark.parametrize("parser", SYNTAXES)
VOCABULARIES = [byte_tokenizer(), byte_tokenizer(())]


class Offer:
    """One tool, `f`, in one format."""

    def __init__(self, parser, tool, tokenizer=None):
        self.parser, self.model = parser, ScriptedModel(CHATML, parser, tokenizer)
        tool = tool if isinstance(tool, Tool) else Tool("f", None, tool)
        chat = Chat(QUESTION, tools=[tool], tool_choice="required", parallel_tool_calls=False)
        self.prepared = self.model.prepare(chat)

    def takes(self, arguments):
        text = spell_calls(self.parser, [("f", arguments)], random.Random(0))
        return self.reads(text) == arguments

    def reads(self, text):
        if not self.model.allows(self.prepared, text):
            return None
        (call,) = self.model.reply_in_pieces(self.prepared, text).calls
        return json.loads(call.arguments)


def one_argument(schema):
    return {"properties": {"a": schema}, "required": ["a"]}


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)
def test_a_valid_call_is_never_changed(format):
    first_seed = 100 * FORMATS.index(format)
    for seed in range(first_seed, first_seed + (12 if format.name in SYNTAXES else 3)):
        rng, model = random.Random(seed), ScriptedModel(CHATML, format.name, VOCABULARIES[seed % 2])
        drawn = {"get": random_parameters(seed), "get_more": random_parameters(seed + 50)}
        tools = [Tool(name, None, schema) for name, (schema, _) in drawn.items()]
        choice = rng.choice(["auto", "required"])
        prepared = model.prepare(Chat(QUESTION, tools=tools, tool_choice=choice))
        for _ in range(2):
            names = rng.sample(list(drawn), 1 if format.separator is None else 2)
            calls = [(name, drawn[name][1](rng)) for name in names]
            for name, arguments in calls:
                jsonschema.validate(arguments, drawn[name][0], jsonschema.Draft202012Validator)
            text = spell_calls(format.name, calls, rng)
            assert model.allows(prepared, text), (seed, text)
            reply = model.reply_in_pieces(prepared, rng.choice([[text], text]))
            assert [(call.name, json.loads(call.arguments)) for call in reply.calls] == calls
            assert (reply.text, reply.finished.reason) == ("", "tool_calls")


@each_syntax
def test_whatever_the_grammar_allows_fits_the_schema(parser):
    num_finished, first_seed = 0, 100 * SYNTAXES.index(parser)
    for seed in range(first_seed, first_seed + 16):
        schema, _ = random_parameters(seed)
        offer = Offer(parser, schema, VOCABULARIES[seed % 2])
        choice = offer.model.babble(offer.prepared, seed, max_tokens=400)
        if choice.finished.reason != "length":
            checker = jsonschema.FormatChecker(["ipv6", "email"])
            validator = jsonschema.Draft202012Validator(schema, format_checker=checker)
            validator.validate(json.loads(choice.calls[0].arguments))
            num_finished += 1
    assert num_finished >= 5  # some patterns are met only by luck


@pytest.mark.parametrize("parser", ["hermes", "glm47", "pythonic"])
@pytest.mark.parametrize(("num_required", "num_optional"), [(2, 3), (30, 34), (2, 70)])
def test_keys_come_in_any_order_and_once_each(parser, num_required, num_optional):
    keys = [f"k{index}" for index in range(num_required + num_optional)]
    offer = Offer(
        parser, {"properties": dict.fromkeys(keys, INTEGER), "required": keys[:num_required]}
    )
    some = keys[:num_required] + keys[-2:]
    assert offer.takes(dict.fromkeys(some, 1))
    assert not offer.takes(dict.fromkeys(some[1:], 1))
    text = spell_calls(parser, [("f", dict.fromkeys([*some, "k_"], 1))], random.Random(0))
    assert not offer.reads(text) and not offer.reads(text.replace("k_", "k0"))


def test_required_keys_past_the_64th_come_last():
    keys = [f"k{index}" for index in range(66)]
    offer = Offer("mistral_args", {"properties": {"z": {}}, "required": keys})
    for order, is_taken in [([*keys[63::-1], *keys[64:], "z"], True), (keys[:-1], False)]:
        text = f"[TOOL_CALLS]f[ARGS]{json.dumps(dict.fromkeys(order, 1))}"
        assert bool(offer.reads(text)) == is_taken


@pytest.mark.parametrize("type", ["integer", "number"])
def test_a_number_is_taken_exactly_if_it_keeps_to_its_bounds(type):
    rng, marks = random.Random(0), [-100, -9.5, -1, -0.05, 0, 0.05, 0.9, 1, 19, 99.99, 100]
    for _ in range(12):
        low, high = sorted(rng.sample(marks, 2))
        keywords = (
            rng.choice(["minimum", "exclusiveMinimum"]),
            rng.choice(["maximum", "exclusiveMaximum"]),
        )
        schema = {"type": type, **dict(zip(keywords, [low, high], strict=True))}
        offer = Offer("mistral_args", {"properties": {"a": schema}})
        steps = [-1, 0, 1] if type == "integer" else map(Decimal, ["-0.001", "0.000", "0.001"])
        for text in [
            f"{step + (Decimal(str(m)) if type == 'number' else int(m))}"
            for step in steps
            for m in (low, high)
        ]:
            is_valid = jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))
            assert bool(offer.reads(f'[TOOL_CALLS]f[ARGS]{{"a": {text}}}')) == is_valid, (
                schema,
                text,
            )


@pytest.mark.parametrize(
    ("written", "value"),
    [(r"'\d+\x41'", r"\d+A"), ('"""a "b"\n\\t"""', 'a "b"\n\t'), ("''", ""), ("'''x'''", "x")],
)
def test_pythons_other_strings(written, value):
    assert Offer("pythonic", one_argument(STRING)).reads(f"[f(a={written})]") == {"a": value}


# What cannot be enforced, the log's word for it, a value that fits the rest, and one that does not.
UNENFORCEABLE = [
    ({"type": "array", "items": INTEGER, "uniqueItems": True}, "uniqueItems", [1, 1], ["a"]),
    ({"type": "string", "pattern": r"^(?!\.)\w+$", "maxLength": 2}, "pattern", ".", "abc"),
    ({"type": "integer", "not": {"const": 0}}, "not", 0, 0.5),
    ({"type": "integer", "if": {"const": 0}, "then": False}, "if", 0, 0.5),
    ({"type": "string", "format": "\x1b[2Jpath", "minLength": 1}, "format", "a", ""),
    ({"type": "object", "propertyNames": {"pattern": "^a"}}, "propertyNames", {"b": 1}, [1]),
    ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf", 1, [1]),
    ({"$ref": "https://example.org/a.json", "type": "integer"}, "$ref", 1, [1]),
    ({"type": "text", "maxItems": 0}, "type", "a", [1]),
    ({"type": "integer", "required": True, "minimum": "1", "maximum": 3}, "minimum", 0, 4),
]


@pytest.mark.parametrize("parser", ["hermes", "qwen3_coder", "gemma4"])
@pytest.mark.parametrize(("schema", "word", "good", "bad"), UNENFORCEABLE)
def test_the_rest_of_a_schema_is_enforced_and_the_log_says_so(
    parser, schema, word, good, bad, warnings
):
    offer = Offer(parser, one_argument(schema))
    assert offer.takes({"a": good}) and not offer.takes({"a": bad})
    (message,) = warnings()
    assert "'f'" in message and word in message and message.isprintable()


@pytest.fixture
def warnings(caplog, monkeypatch):
    monkeypatch.setattr("tokenmill.core.log_once._logged", set())
    monkeypatch.setattr("tokenmill.pipeline.input.constraints._written", {})
    return lambda: caplog.messages


@each_syntax
def test_schemas_as_zod_and_openapi_write_them(parser, warnings):
    for is_strict in (False, True):
        optional = one_argument({"anyOf": [{"not": {}}, INTEGER]})
        offer = Offer(parser, Tool("f", None, optional, strict=is_strict))
        assert offer.takes({"a": 1}) and not offer.takes({"a": [1]})
    offer = Offer(parser, one_argument(INTEGER | {"nullable": True}))
    assert offer.takes({"a": None}) and not offer.takes({"a": [1]})
    assert not warnings()


@pytest.mark.parametrize("word", ["dict", "OBJECT"])
def test_another_word_for_the_type_of_the_arguments(word):
    offer = Offer("hermes", one_argument(INTEGER) | {"type": word})
    assert offer.takes({"a": 1}) and not offer.takes({})


def chain_of_definitions(length):
    links = {f"d{i}": {"items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(length)}
    return one_argument({"$ref": "#/$defs/d0"}) | {"$defs": links | {f"d{length}": {}}}


@pytest.mark.parametrize("parser", ["hermes", "glm47"])
@pytest.mark.parametrize(
    "schema",
    [
        one_argument({"type": "integer", "minimum": 2, "maximum": 1}),
        one_argument({"type": "string", "pattern": "^abc", "maxLength": 2}),
        {
            "allOf": [
                {"anyOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]} for i in range(30)
            ]
        },
        chain_of_definitions(100),
    ],
    ids=["empty range", "empty string", "exponential", "deep"],
)
def test_a_tool_whose_schema_is_of_no_use_takes_any_arguments(parser, schema, warnings):
    assert Offer(parser, schema).takes({"b": [1]})
    assert "any arguments" in warnings()[-1]


def test_the_deepest_schema_that_is_enforced_compiles(warnings):
    assert Offer("hermes", chain_of_definitions(75)).takes({"a": [[]]}) and not warnings()


def test_a_strict_tool_is_enforced_whole():
    step = {"type": "integer", "allOf": [{"multipleOf": 2}, {"multipleOf": 3}]}
    offer = Offer("hermes", Tool("f", None, one_argument(step), strict=True))
    assert offer.takes({"a": 6}) and not offer.takes({"a": 4})


PATCH = ToolGrammar(
    "lark",
    """
start: "BEGIN" LF change+ "END"i LF?  // a comment
?change: "file " /(.+)/ LF line* -> edit
       | "@" ("0".."9") ~ 1..2 LF
line: ("+" | "-") /(.*)/ LF
%import common.LF
""",
)
SUM = ToolGrammar(
    "lark",
    'start: term ("+" term)*\nterm: NUMBER | ESCAPED_STRING | "(" start ")"\n'
    '%import common (NUMBER, ESCAPED_STRING)\n%ignore " "',
)
WORDS = ToolGrammar("lark", 'start: WORD+ "\\x21"\n%import common.WORD\n%ignore /[ \\n]/')


@each_syntax
@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (
            PATCH,
            ["BEGIN\nfile a/é.py\n+\tprint(\"\\n\", '<b>')\n-\n@12\nEND\n", "BEGIN\n@1\nend"],
            ["BEGIN\nfile a\nx\nEND", "BEGIN\n@123\nEND", "BEGIN\n@1\n"],
        ),
        (SUM, ['(1 + ("a\\"" + 2.5)) '], ["(1", "1 + a"]),
        (WORDS, [" ab\ncd !\n"], ["ab", "!"]),
        (ToolGrammar("regex", r'\d+\n"[^x]*'), ["12\n\"\n'é"], ["12", '1\n"x']),
    ],
    ids=["patch", "recursive", "ignoring", "regex"],
)
def test_a_custom_tools_grammar_holds_inside_any_string(parser, grammar, good, bad, warnings):
    tokenizer = VOCABULARIES[parser in ("qwen3_coder", "deepseek_v32")]  # as in those families
    offer = Offer(parser, Tool.custom("f", None, grammar), tokenizer)
    assert [text for text in good + bad if offer.takes({"input": text})] == good
    assert not warnings()


@pytest.mark.parametrize(
    "definition",
    ["start: (", "start: %json {}", 'start: /.*/ "\\n" start?'],
)
def test_a_custom_grammar_that_cannot_be_enforced_leaves_the_input_free(definition, warnings):
    offer = Offer("hermes", Tool.custom("f", None, ToolGrammar("lark", definition)))
    assert offer.takes({"input": "any"}) and not offer.takes({})
    assert "its grammar" in warnings()[0]


@pytest.mark.parametrize("parser", ["qwen3_coder", "glm47", "gemma4"])
def test_an_unquoted_string_can_end_far_below_its_maximum_length(parser):
    schema = one_argument({"type": "string", "minLength": 1, "maxLength": 50_000})
    assert Offer(parser, schema, byte_tokenizer(())).takes({"a": "short"})


@pytest.mark.parametrize("parser", ["hermes", "pythonic"])
def test_the_most_tools_that_a_request_may_have(parser):
    model = ScriptedModel(CHATML, parser)
    tools = [Tool(f"f{i}", None, one_argument(INTEGER), is_listed=not i) for i in range(MAX_TOOLS)]
    prepared = model.prepare(Chat(QUESTION, tools=tools))
    for value, is_allowed in [(1, True), ("a", False)]:
        call = ToolCall("", tools[-1].name, json.dumps({"a": value}))
        assert model.allows(prepared, model.template.tool_format.write([call])) == is_allowed
