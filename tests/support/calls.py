"""Random tools with calls that fit them, spelled in each family's format as a model might."""

# ruff: noqa: RUF001

import json
import random

TEXTS = ["plain", "", 'say "é" \\n \t 😀 </b> a/b', "it's\n\ntwo lines\n", "\x01中"]
_CHAIN = {"$ref": "#/$defs/chain"}
_BASE = {"properties": {"id": {"type": "integer"}}, "required": ["id"]}
# Each with values that fit it.
_LEAVES = [
    ({"type": "string"}, TEXTS),
    ({"type": "string", "minLength": 2, "maxLength": 3}, ["ab", "é😀\n", '"\\']),
    ({"type": "string", "pattern": "^[a-c]{2}-[0-9]$|x/"}, ["ab-1", '"é" x/\n']),
    ({"type": "string", "pattern": '^[^a]"é.$', "maxLength": 9}, ['\n"é😀', "'\"é\\"]),
    ({"type": "string", "allOf": [{"pattern": "^a"}, {"pattern": "b$"}]}, ["ab", "a\nb"]),
    ({"type": "string", "format": "date-time"}, ["2400-02-29T23:59:00.5+01:00"]),
    ({"type": "string", "format": "ipv6"}, ["::1", "1:2:3:4:5:6:7:8", "fe80::1.2.3.4"]),
    ({"type": "string", "format": "email"}, ["o'neil+x@example.org"]),
    ({"enum": ["red", "12", 'say "é"', "it's", "a/😀"]}, ["red", "12", 'say "é"', "it's", "a/😀"]),
    ({"enum": ["auto", 3, 0.5, None, True]}, ["auto", 3, 0.5, None, True]),
    ({"const": {"a": [1, "b"], "c": None}}, [{"a": [1, "b"], "c": None}]),
    ({"type": "integer"}, [0, -7, 10**20]),
    ({"type": "integer", "minimum": -5, "exclusiveMaximum": 40, "multipleOf": 5}, [-5, 0, 35]),
    ({"type": "integer", "exclusiveMinimum": 9, "maximum": 2**53 - 1}, [10, 2**53 - 1]),
    ({"type": "number"}, [2, -0.5, 1e-7, 1.5e300]),
    ({"type": "number", "exclusiveMinimum": 0, "maximum": 1}, [1, 1.0, 0.5, 1e-7]),
    ({"type": "number", "minimum": -20.5, "maximum": -0.25}, [-20.5, -3, -0.25]),
    ({"type": "boolean"}, [True, False]),
    ({"type": ["string", "null"], "maxLength": 6}, [None, "nully"]),
    ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, ["1a", 12]),
    ({}, [None, 2.5, "any", [1, {"a": []}], {"b": "c"}]),
    (_CHAIN, [{"next": None}, {"next": {"next": None, "n": 1}}]),
    (
        {"type": "object", "additionalProperties": {"type": "boolean"}},
        [{}, {"a": True, "b": False}],
    ),
    (
        {"type": "object", "allOf": [_BASE, {"properties": {"id": {"minimum": 3}, "to": _CHAIN}}]},
        [{"id": 3}, {"id": 4, "to": {"next": None}, "more": "x"}],
    ),
    (
        {
            "type": "object",
            "properties": {"n_a": {"maximum": 5}},
            "patternProperties": {"^n_": {"type": "integer"}},
            "additionalProperties": {"type": "null"},
        },
        [{"n_a": 5, "n_b": 9, "other": None}],
    ),
]
_DEFINITIONS = {
    "chain": {
        "type": "object",
        "properties": {"n": {"const": 1}, "next": {"anyOf": [_CHAIN, {"type": "null"}]}},
        "required": ["next"],
        "additionalProperties": False,
    }
}


def random_parameters(seed):
    """A schema, and a function from a generator to arguments that fit it."""
    schema, draw = _object(random.Random(seed), depth=2)
    return schema | {"$defs": _DEFINITIONS}, draw


def _object(rng, depth):
    names = rng.sample(["a", "ab", "name", "type", "two words", "größe"], rng.randint(1, 4))
    parts = {name: _value(rng, depth - 1) for name in names}
    required = [name for name in names if rng.random() < 0.5]
    is_open = rng.random() < 0.3
    schema = {
        "type": "object",
        "properties": {name: part[0] for name, part in parts.items()},
        "required": required,
        "additionalProperties": is_open and {"type": "integer"},
    }

    def draw(rng):
        value = {n: parts[n][1](rng) for n in names if n in required or rng.random() < 0.7}
        return value | ({"abc": 1, "n": 2} if is_open else {})

    return schema, draw


def _value(rng, depth):
    kind = rng.choice(["leaf", "leaf", "object", "array", "tuple"]) if depth else "leaf"
    if kind == "object":
        return _object(rng, depth)
    if kind == "leaf":
        schema, values = rng.choice(_LEAVES)
        return schema, lambda rng: rng.choice(values)
    (first, draw_first), (item, draw_item) = _value(rng, depth - 1), _value(rng, depth - 1)
    fewest = rng.randint(0, 2)
    schema = {"type": "array", "items": item, "minItems": fewest, "maxItems": 3}
    draws = [draw_first if kind == "tuple" else draw_item, draw_item, draw_item]
    return (
        schema | ({"prefixItems": [first]} if kind == "tuple" else {}),
        lambda rng: [draw(rng) for draw in draws[: rng.randint(fewest, 3)]],
    )


def _json_calls(key="arguments", end=""):
    return [
        f'{{~"name"~:~"NAME"~,~"{key}"~:~@{end}~}}',
        f'{{~"{key}"~:~@~,~"name"~:~"NAME"{end}~}}',
    ]


_HERMES = ("json", "#", [f"<tool_call>~{c}~</tool_call>" for c in _json_calls()], "\n")
_DEEPSEEK = "<｜tool▁calls▁begin｜>~#~<｜tool▁calls▁end｜>"
# The syntax of arguments, the whole reply, the forms of a call, and what stands between two calls.
# The calls stand at the #, the arguments at the @, and blanks may stand at each tilde.
_FORMS = {
    "hermes": _HERMES,
    "generic": _HERMES,
    "smollm2": ("json", "<tool_call>~[~#~]~</tool_call>", _json_calls(), "~,~"),
    "nemotron_json": ("json", "<TOOLCALL>~[~#~]~</TOOLCALL>", _json_calls(), "~,~"),
    "granite": ("json", "<|tool_call|>~[~#~]", _json_calls(), "~,~"),
    "llama3_json": (
        "json",
        "#",
        [
            '{ "parameters":~@~,~"name"~:~"NAME"~}',
            '{"name":"NAME"~,~"parameters"~:~@~}',
            '{\n    "type": "function"~,~"name"~:~"NAME"~,~"parameters"~:~@~}',
            *(f"<|python_tag|>~{call}" for call in _json_calls("parameters") + _json_calls()),
        ],
        None,
    ),
    "mistral_array": (
        "json",
        "[TOOL_CALLS]~[~#~]",
        _json_calls() + _json_calls(end='~,~"id"~:~"abcDEF123"'),
        "~,~",
    ),
    "mistral_ids": ("json", "#", ["[TOOL_CALLS]~NAME[CALL_ID]abcDEF123[ARGS]~@"], ""),
    "mistral_args": ("json", "#", ["[TOOL_CALLS]~NAME~[ARGS]~@"], ""),
    "deepseek_v3": (
        "json",
        _DEEPSEEK,
        ["<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME~```json~@~```~<｜tool▁call▁end｜>"],
        "\n",
    ),
    "deepseek_v31": (
        "json",
        _DEEPSEEK,
        ["<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>~@~<｜tool▁call▁end｜>"],
        "",
    ),
    "harmony": (
        "json",
        "#",
        [
            "<|channel|>commentary to=functions.NAME~<|constrain|>~json<|message|>~@",
            " to=functions.NAME<|channel|>commentary json<|message|>@",
            "<|channel|>commentary to=functions.NAME json<|message|>@",
        ],
        None,
    ),
    "glm4": ("json", "#", ["NAME\n~@", "<|assistant|>~NAME~@"], None),
    "react": ("json", "#", ["Action:~NAME\n~Action Input:~@"], None),
    "chatglm3": ("python", "#", ["NAME\n~```python~tool_call(~@~)~```"], None),
    "pythonic": ("python", "[#~]", ["NAME(~@~)"], "~,~"),
    "lfm2": ("python", "<|tool_call_start|>[#~]<|tool_call_end|>", ["NAME(~@~)"], "~,~"),
    "gemma4": ("gemma", "#", ["<|tool_call>call:NAME~@~<tool_call|>"], ""),
    "qwen3_coder": (
        "<parameter=KEY>\nVALUE\n</parameter>",
        "#",
        ["<tool_call>~<function=NAME>~@~</function>~</tool_call>"],
        "\n",
    ),
    **dict.fromkeys(
        ["glm45", "glm47"],
        (
            "<arg_key>KEY</arg_key>~<arg_value>VALUE</arg_value>",
            "#",
            ["<tool_call>NAME~@~</tool_call>"],
            "\n",
        ),
    ),
    "deepseek_v32": (
        '<｜DSML｜parameter name="KEY" string="FLAG">VALUE</｜DSML｜parameter>',
        "<｜DSML｜function_calls>~#~</｜DSML｜function_calls>",
        ['<｜DSML｜invoke name="NAME">~@~</｜DSML｜invoke>'],
        "\n",
    ),
}


def spell_calls(format_name, calls, rng):
    """Each call is a name and its arguments. Keys come in a random order."""
    syntax, whole, forms, separator = _FORMS[format_name]
    written = [
        rng.choice(forms).replace("NAME", name).replace("@", _arguments(syntax, arguments, rng))
        for name, arguments in calls
    ]
    text = whole.replace("#", (separator or "").join(written))
    first, *pieces = filter(None, text.split("~"))
    return first + "".join(rng.choice(["", "", " ", "\n", "\r\n\t", "\n    "]) + p for p in pieces)


def _arguments(syntax, arguments, rng):
    items = _shuffled(arguments, rng)
    if syntax in ("json", "gemma"):
        return _spell(syntax, arguments, rng)
    if syntax == "python":
        pairs = [f"{_key(syntax, key, rng)}~=~{_spell(syntax, v, rng)}" for key, v in items]
        return "~,~".join(pairs) + rng.choice(["", ","]) * bool(pairs)
    tags = []
    for key, value in items:
        text = value if isinstance(value, str) else _spell("json", value, rng)
        # A model may leave out the line breaks around a value.
        tag = syntax.replace("\n", "") if text == text.strip() and rng.random() < 0.3 else syntax
        flag = json.dumps(isinstance(value, str))
        tags.append(tag.replace("KEY", key).replace("FLAG", flag).replace("VALUE", text))
    return "~".join(tags)


def _shuffled(value, rng):
    return rng.sample(list(value.items()), len(value))


def _key(syntax, key, rng):
    return key if key.isidentifier() else _spell(syntax, key, rng)


def _spell(syntax, value, rng):
    if isinstance(value, dict):
        pairs = (
            (_key(syntax, key, rng) if syntax == "gemma" else _spell(syntax, key, rng))
            + f"~:~{_spell(syntax, item, rng)}"
            for key, item in _shuffled(value, rng)
        )
        return f"{{~{'~,~'.join(pairs)}~}}"
    if isinstance(value, list):
        return f"[~{'~,~'.join(_spell(syntax, item, rng) for item in value)}~]"
    if isinstance(value, str):
        if syntax == "gemma":
            return f'<|"|>{value}<|"|>'
        escaped = json.dumps(value)
        ways = [escaped, json.dumps(value, ensure_ascii=False)]
        if syntax == "python":
            return rng.choice([*ways, repr(value), ascii(value)])
        return rng.choice([*ways, escaped.replace("/", "\\/").replace("<", "\\u003C")])
    if isinstance(value, float) and "e" not in repr(value):
        return repr(value) + rng.choice(["", "0"])
    return rng.choice([json.dumps(value), repr(value)]) if syntax == "python" else json.dumps(value)
