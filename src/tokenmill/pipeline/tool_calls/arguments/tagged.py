"""Arguments as one tag each. Strings are unquoted, so a value's type comes from the schema."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenmill.pipeline.lark import (
    ANY_TEXT,
    MAX_UNORDERED,
    Lark,
    either,
    json_of,
    quote,
    regex,
    without,
)
from tokenmill.pipeline.reader import Emit, Reader, Reading
from tokenmill.pipeline.schemas import Schema
from tokenmill.pipeline.tool_calls.arguments.json import copy_container, escaping, to_json
from tokenmill.pipeline.tool_calls.arguments.pieces import (
    FREE_KEY,
    JSON_OF_WORD,
    raw_string,
    shapes_of,
    words_of,
)
from tokenmill.pipeline.tool_calls.arguments.shapes import Shapes, members, unsupported

_HOLES = {"$key": re.compile(r'[^<>"\n]*'), "$is_string": re.compile("[a-z]*")}
_OPENERS = {"array": "[", "object": "{"}
_NUMBERS = {"integer": "-?(0|[1-9][0-9]*)"}
_NUMBERS["number"] = _NUMBERS["integer"] + r"(\.[0-9]+)?([eE][-+]?[0-9]+)?"
_SCALAR_RUN = re.compile(r"[-+.\w]*")


class _Value:
    """What an argument can be. A text that fits both a string and another type is the other."""

    def __init__(self, shapes: list[Schema]) -> None:
        self.strings = [shape for shape in shapes if shape["type"] == "string"]
        self.containers = [shape for shape in shapes if shape["type"] in _OPENERS]
        self.openers = sorted({_OPENERS[shape["type"]] for shape in self.containers})
        self.words = [w for s in shapes if s["type"] in ("null", "boolean") for w in words_of(s)]
        self.has_free_string = any("enum" not in shape for shape in self.strings)
        # Beside a free string, nothing would tell whether digits keep within a number's bounds.
        self.numbers = [
            shape
            for shape in shapes
            if shape["type"] in _NUMBERS and not (self.has_free_string and len(shape) > 1)
        ]
        self.scalar = "|".join([*self.words, *(_NUMBERS[shape["type"]] for shape in self.numbers)])

    def is_scalar(self, text: str) -> bool:
        is_listed = any(text in shape.get("enum", ()) for shape in self.strings)
        return bool(text and re.fullmatch(self.scalar, text) and not is_listed)


@dataclass(frozen=True)
class TaggedArguments:
    opening: str  # holds `$key`, and can hold `$is_string`
    closing: str
    after: str = ""

    @property
    def markers(self) -> list[str]:
        return [self.opening, self.closing]

    def grammar(self, parameters: Schema, lark: Lark) -> str:
        with shapes_of(parameters) as shapes:
            return lark.rule(self._object(_only_object(shapes, parameters), shapes, lark))

    def read(self, parameters: Schema, reader: Reader, emit: Emit) -> Reading[None]:
        shapes = Shapes(parameters)
        shape = _only_object(shapes, parameters)
        named, others = members(shape), shape.get("additionalProperties") or True
        emit("{")
        separator = ""
        while filled := (yield from reader.attempt(reader.expect(self.opening, _HOLES))):
            if self.opening.endswith("\n"):
                yield from reader.accept("\n")
            emit(f"{separator}{to_json(filled['$key'])}: ")
            value = _Value(shapes.of(named.get(filled["$key"], others)))
            yield from self._read_value(value, reader, emit)
            separator = ", "
        emit("}")

    def write(self, arguments: Mapping[str, Any]) -> str:
        return "".join(
            self.opening.replace("$is_string", to_json(isinstance(value, str))).replace("$key", key)
            + (value if isinstance(value, str) else to_json(value))
            + self.closing
            + self.after
            for key, value in arguments.items()
        )

    def _object(self, shape: Schema, shapes: Shapes, lark: Lark) -> str:
        named, required = members(shape), shape.get("required", ())
        if not named and (others := shapes.of(shape.get("additionalProperties", True))):
            return f"{self._argument(FREE_KEY, _Value(others), shapes, lark)}*"
        rules = {}
        for key, schema in named.items():
            if not _HOLES["$key"].fullmatch(key) or not key or key != key.strip():
                raise unsupported(f"the name {key!r}")
            if own := shapes.of(schema):
                rules[key] = self._argument(quote(key), _Value(own), shapes, lark)
        if not 0 < len(rules) <= MAX_UNORDERED:
            return (
                " ".join(rule + "?" * (key not in required) for key, rule in rules.items()) or '""'
            )
        return lark.in_any_order(
            [rule for key, rule in rules.items() if key in required],
            [rule for key, rule in rules.items() if key not in required],
        )

    def _argument(self, key: str, value: _Value, shapes: Shapes, lark: Lark) -> str:
        closing = lark.marker(self.closing)
        strings = [lark.up_to(self._string(shape, value), self.closing) for shape in value.strings]
        others = [lark.up_to(quote(word), self.closing) for word in value.words]
        for shape in value.containers + value.numbers:
            if value.has_free_string and shape["type"] in _NUMBERS:
                others.append(lark.up_to(regex(_NUMBERS[shape["type"]]), self.closing))
            else:
                others.append(f"{lark.rule(json_of(shapes.standalone(shape)))} {closing}")

        before, after = self.opening.split("$key")
        ways = [
            f"{lark.marker(after.replace('$is_string', is_string))} {either(values)}"
            for is_string, values in {"true": strings, "false": others}.items()
            if values
        ]
        return lark.rule(f"{lark.marker(before)} {key} {either(ways)} {lark.marker(self.after)}")

    def _string(self, shape: Schema, value: _Value) -> str:
        text = without([self.closing], raw_string(shape))
        if value.openers:
            return f"({text} & ~({either(map(quote, value.openers))} {ANY_TEXT}))"
        return text

    def _read_value(self, value: _Value, reader: Reader, emit: Emit) -> Reading[None]:
        if not value.strings:
            yield from reader.skip_blanks()
        if (yield from reader.peek(value.openers)):
            yield from copy_container(reader, emit)
            yield from reader.expect(self.closing)
            return
        start = (yield from reader.read_run(_SCALAR_RUN)) if value.scalar else ""
        if value.is_scalar(start) and (yield from reader.accept(self.closing)):
            emit(JSON_OF_WORD.get(start, start))
            return
        emit(f'"{start}')
        yield from reader.stream_through([self.closing], escaping(emit))
        emit('"')


def _only_object(shapes: Shapes, parameters: Schema) -> Schema:
    first, *others = shapes.of(parameters) or [{}]
    if others or not first:
        raise unsupported("a choice between sets of arguments")
    return first
