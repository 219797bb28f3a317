"""Structured answers: what their grammars allow, what is refused, and what a real model writes."""

import json

import jsonschema
import pytest

from tests.support.schemas import random_schema
from tests.support.scripted_text import ScriptedModel
from tokenmill import InvalidRequestError, SamplingParams
from tokenmill.core.request import Chat, Message, Text, Tool
from tokenmill.core.sampling_params import StructuredOutputsParams

MODEL = ScriptedModel()
QUESTION = [{"role": "user", "content": "Describe a city."}]
DECIMAL = {"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?!\+$)\+?\d*$"}]}
ROOT = {"$ref": "#"}
ONES = {"type": "array", "items": {"const": 1}, "minItems": 10**6}
ENDLESS = [
    {"type": "object", "properties": {"a": ROOT}, "required": ["a"]},
    {"type": ["object"], "properties": {"a": {"anyOf": [ROOT, False]}}, "required": ["a"]},
    {"type": "object", "additionalProperties": ROOT, "required": ["a"]},
    {"type": "object", "additionalProperties": ROOT, "minProperties": 1},
    {"type": "array", "prefixItems": [ROOT], "minItems": 1},
    {"type": "array", "prefixItems": [{}], "items": ROOT, "minItems": 2},
]


def prepare(params=None, **form):
    return MODEL.prepare(
        Text("a"), structured_outputs=StructuredOutputsParams(**form), **params or {}
    )


def nested(depth, inner):
    for _ in range(depth):
        inner = {"type": "array", "items": inner}
    return inner


def chain_of_definitions(length, depth):
    definitions = {f"d{i}": nested(depth, {"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": {}}}


@pytest.mark.parametrize(
    ("form", "good", "bad"),
    [
        (
            {"json_object": True},
            ['{"a": [1]}', '{\n  "a": 1\n}'],
            ["[]", " {}", "{}\n", "{  }", "{\n\n}"],
        ),
        ({"json": '\ufeff{"type": "integer"}'}, ["-3"], ["3.5"]),
        ({"json": {"anyOf": [{"not": {}}, {"type": "integer"}]}}, ["3"], ["null"]),
        ({"json": {}, "whitespace_pattern": ""}, ["[1,2]"], ["[1, 2]"]),
        ({"json": {}, "whitespace_pattern": r"\s{1,3}"}, ["[1,\r\n\t2]"], ["[1,\u00a02]"]),
        (
            {"json": {"type": "array", "prefixItems": [{}], "items": ROOT, "minItems": 1}},
            ["[1, [2]]"],
            ["[1, 2]"],
        ),
        ({"json": {"type": "integer", "minimum": -(2**63), "maximum": 2**63}}, ["-7"], ["9" * 19]),
        ({"json": {"type": "number", "exclusiveMaximum": 1e308}}, ["2.5"], ["1e309"]),
        ({"json": DECIMAL}, ["2.5"], ['"+"']),
        ({"json": {"type": "null", "example": {"$ref": "other.json"}}}, ["null"], ["1"]),
        ({"json": {"type": "string", "format": "date"}}, ['"2024-02-29"'], ['"soon"']),
        ({"json": {"type": "string", "format": "path", "uniqueItems": False}}, ['"a"'], ["1"]),
        (
            {"json": {"properties": {"format": {"const": {"$ref": "x"}}}}},
            ['{"format": {"$ref": "x"}}'],
            ['{"format": 1}'],
        ),
        ({"regex": r"^\d+/\w\n$"}, ["12/a\n"], ["12/a", "٣/a\n"]),
        (
            {"choice": ["a", "ab", "", '" | "x', "\\\n\x7f"]},
            ["a", "ab", "", '" | "x', "\\\n\x7f"],
            ["x"],
        ),
        ({"regex": "a/ | /b"}, ["a/ ", " /b"], ["a", "b"]),
        ({"grammar": '?start: "a" r0\r\nr0: "b"+ // }\r\n%ignore " "'}, ["a b b"], ["a"]),
        ({"grammar": '\ufeffroot ::= word "!"\r\nword ::= [a-c]+\r\n'}, ["abc!"], ["d!"]),
    ],
)
def test_a_grammar_allows_its_own_texts_and_no_others(form, good, bad):
    prepared = prepare(**form)
    assert [text for text in good + bad if MODEL.allows(prepared, text)] == good


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({}, "exactly one"),
        ({"regex": "a", "json_object": True}, "exactly one"),
        ({"regex": "a", "whitespace_pattern": " "}, "only for JSON"),
        ({"choice": []}, "list of strings"),
        ({"choice": "ab"}, "list of strings"),
        ({"choice": ["\ud800"]}, "surrogate"),
        ({"regex": "("}, "unclosed group"),
        ({"regex": "a" * 9000}, "up to 8192"),
        ({"grammar": "what"}, "neither Lark"),
        ({"grammar": 'start: "a"\n}\nx: %lark {\nstart: "b"'}, "does not compile"),
        (
            {"grammar": "start: r0\n" + "".join(f"r{i}: r{i + 1}\n" for i in range(3000))},
            "over 1000",
        ),
        ({"grammar": 'start: A\nB: "b"\nA: ' + "B?" * 9000}, "optional parts"),
        ({"json": "{"}, "not JSON"),
        ({"json": "[]"}, "must be a JSON object"),
        ({"json": {"type": "text"}}, "Invalid type"),
        ({"json": {"$ref": "other.json"}}, "nothing is ever fetched"),
        ({"json": {"$ref": "#/$defs/missing"}}, "points at nothing"),
        ({"json": {"$ref": "#"}}, "unsatisfiable"),
        *(({"json": schema}, "no finite value fits the .ref '#'") for schema in ENDLESS),
        ({"json": {}, "whitespace_pattern": "[ *]"}, "only spaces"),
        ({"json": {}, "whitespace_pattern": "( "}, "whitespace pattern .* unclosed group"),
        ({"json": {"anyOf": [{"pattern": "(?=a)"}]}}, "look-around"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        (
            {
                "json": {
                    "$schema": "http://json-schema.org/draft-07/schema#",
                    "dependentRequired": {},
                }
            },
            "dependentRequired",
        ),
        ({"json": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "oneOf"),
        ({"json": {"minProperties": 2}}, "minProperties"),
        ({"json": {"pattern": "a" * 9000}}, "a pattern has over"),
        ({"json": {"description": "a" * 2**18}}, "characters"),
        ({"json": nested(64, {})}, "nested over 64"),
        ({"json": "[" * 100_000}, "nested over 64"),
        ({"json": chain_of_definitions(100, 30)}, "deep in all"),
        ({"json": chain_of_definitions(300, 0)}, "over 256 definitions"),
    ],
)
def test_what_cannot_be_enforced_is_refused(form, message):
    with pytest.raises(InvalidRequestError, match=message) as raised:
        prepare(**form)
    assert raised.value.field == "structured_outputs"


def test_the_deepest_schema_that_is_allowed_compiles():
    assert MODEL.allows(prepare(json=chain_of_definitions(25, 30)), "[[]]")


DOUBLING = 'start: r0\nr40: "a"\n' + "".join(f"r{i}: r{i + 1} r{i + 1}\n" for i in range(40))


@pytest.mark.parametrize(
    ("form", "is_forced"),
    [
        ({"regex": "(lorem ipsum ){3}"}, True),
        ({"regex": "(lorem ipsum ){10000}"}, False),
        ({"choice": ["lorem"]}, True),
        ({"choice": ["lorem" * 9000]}, False),
        ({"json": {"const": "lorem"}}, True),
        ({"json": {"const": "lorem" * 9000}}, False),
        ({"json": {"type": "string", "pattern": "^l*$", "minLength": 10**6}}, False),
        ({"json": {"const": [1, 2]}, "whitespace_pattern": ""}, True),
        ({"json": ONES, "whitespace_pattern": ""}, False),
        ({"grammar": DOUBLING}, False),
        ({"grammar": '%llguidance {"no_forcing": false}\nstart: "lorem"'}, False),
    ],
)
def test_only_a_short_forced_text_is_worked_out_ahead(form, is_forced):
    job = prepare(**form).job
    assert bool(MODEL.source.grammars.start(job.constraint, job.stop_ids).forced_ids) == is_forced


def test_a_grammar_is_written_once_for_equal_schemas_and_anew_for_a_changed_one():
    schema = {"type": "integer", "maximum": 5}
    first, second = (prepare(json=given).job.constraint for given in (schema, dict(schema)))
    assert first.grammar is second.grammar
    schema["maximum"] = 6
    assert MODEL.allows(prepare(json=schema), "6")


def test_stop_strings_and_stop_ids_do_not_cut_a_structured_answer():
    quote, letter = MODEL.ids_of('"x')[:2]
    prepared = prepare({"stop": "b", "stop_token_ids": [quote, letter]}, json_object=True)
    token_ids = MODEL.ids_of('{"abc": 1}x')[:-1]
    assert MODEL.fold(prepared, MODEL.as_tokens(token_ids)).text == '{"abc": 1}'


def test_a_server_without_lark_gets_the_callers_own_terms():
    form = StructuredOutputsParams(json_object=True)
    chat = Chat([Message("user", "Hi")], tools=[Tool("f")])
    assert prepare(json_object=True).job.constraint.origin == form
    assert MODEL.prepare(chat, structured_outputs=form).job.constraint.origin is None
    assert MODEL.prepare(chat).job.constraint.is_optional


def test_another_tokenmill_takes_the_grammar_of_an_agents_tools():
    properties = {f"key{index}": {"type": "string"} for index in range(5)}
    tools = [
        Tool(f"f{i}", None, {"properties": {f"own{i}": {"type": "integer"}} | properties})
        for i in range(40)
    ]
    grammar = MODEL.prepare(Chat([Message("user", "Hi")], tools=tools)).job.constraint.grammar
    call = '<tool_call>{"name": "f7", "arguments": {"key3": "", "own7": 1}}</tool_call>'
    prepared = prepare(grammar=grammar)
    assert MODEL.allows(prepared, call) and not MODEL.allows(prepared, call.replace("n7", "n8"))


def test_a_real_models_replies_validate_at_high_temperature(smollm):
    schemas = [random_schema(seed) for seed in range(12)]
    params = [
        SamplingParams(
            structured_outputs=StructuredOutputsParams(json=schema),
            temperature=1.5,
            seed=seed,
            max_tokens=40,
        )
        for seed, schema in enumerate(schemas)
    ]
    replies = [output.outputs[0] for output in smollm.generate(["JSON:"] * len(params), params)]
    finished = [
        (r.text, s) for r, s in zip(replies, schemas, strict=True) if r.finish_reason == "stop"
    ]
    assert len(finished) >= 5
    for text, schema in finished:
        jsonschema.validate(json.loads(text), schema)


def test_a_real_models_forced_calls_validate_at_high_temperature(server):
    schemas = {f"f{seed}": random_schema(seed) for seed in (3, 4)}
    choices = server.client.chat.completions.create(
        model=server.model,
        messages=QUESTION,
        tools=[
            {"type": "function", "function": {"name": n, "parameters": s}}
            for n, s in schemas.items()
        ],
        tool_choice="required",
        parallel_tool_calls=False,
        temperature=1.5,
        seed=0,
        n=8,
        max_tokens=60,
    ).choices
    assert {choice.finish_reason for choice in choices} <= {"tool_calls", "length"}
    calls = [c.message.tool_calls[0].function for c in choices if c.finish_reason == "tool_calls"]
    assert len(calls) >= 3
    for call in calls:
        jsonschema.validate(json.loads(call.arguments), schemas[call.name])


def test_a_real_model_avoids_bad_words(smollm):
    def complete(**params):
        (output,) = smollm.generate(
            "The capital of France is", SamplingParams(temperature=0, max_tokens=3, **params)
        )
        return output.outputs[0].text

    assert "Paris" in complete()
    assert "Paris" not in complete(bad_words=["Paris"])
