"""Arguments in a notation that is built like JSON but spelled otherwise: Gemma's, or Python's."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenmill.pipeline.lark import Lark, either, json_of, quote, without
from tokenmill.pipeline.reader import Emit, MismatchError, Reader, Reading
from tokenmill.pipeline.schemas import Schema
from tokenmill.pipeline.tool_calls.arguments.json import escaping, to_json
from tokenmill.pipeline.tool_calls.arguments.pieces import (
    FREE_KEY,
    JSON_OF_WORD,
    raw_string,
    shapes_of,
    words_of,
)
from tokenmill.pipeline.tool_calls.arguments.shapes import Shapes, members, unsupported

_WORD = re.compile(r"[-+.$@\w]*")  # a number, a keyword or a key
_BRACKETS = {"[": "]", "(": ")"}
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", "'": "'", '"': '"'}
_NUM_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


@dataclass(frozen=True)
class Pairs:
    """How an object is spelled."""

    opening: str
    assignment: str
    closing: str
    quotes_keys: bool = False


@dataclass(frozen=True, kw_only=True)
class LiteralArguments:
    arguments: Pairs
    objects: Pairs
    comma: str
    quotes: Sequence[str]
    has_escapes: bool = False  # with backslashes
    sorts_keys: bool = False

    @property
    def markers(self) -> Sequence[str]:
        return self.quotes

    def grammar(self, parameters: Schema, lark: Lark) -> str:
        with shapes_of(parameters) as shapes:
            grammar = _Grammar(self, shapes, lark)
            return either(grammar.object(s, self.arguments) for s in shapes.of(parameters))

    def read(self, parameters: Schema, reader: Reader, emit: Emit) -> Reading[None]:
        yield from reader.expect(self.arguments.opening)
        yield from self._read_items(self.arguments.closing, self.arguments, reader, emit)

    def write(self, arguments: Mapping[str, Any]) -> str:
        return self._write_object(arguments, self.arguments)

    def ordered(self, keys: Mapping[str, Any]) -> list[str]:
        return sorted(keys, key=str.lower) if self.sorts_keys else list(keys)

    def _write_object(self, value: Mapping[str, Any], pairs: Pairs) -> str:
        written = (
            (key if is_bare(key, pairs) else self._write(key))
            + pairs.assignment
            + self._write(value[key])
            for key in self.ordered(value)
        )
        return pairs.opening + self.comma.join(written) + pairs.closing

    def _write(self, value: Any) -> str:
        if isinstance(value, dict):
            return self._write_object(value, self.objects)
        if isinstance(value, list):
            return f"[{self.comma.join(map(self._write, value))}]"
        if self.has_escapes:
            return repr(value)
        return self.quotes[0] + value + self.quotes[0] if isinstance(value, str) else to_json(value)

    def _read_items(
        self, closing: str, pairs: Pairs | None, reader: Reader, emit: Emit
    ) -> Reading[None]:
        """Of an object or an array, whose opening has been read."""
        emit("{" if pairs else "[")
        separator = ""
        yield from reader.skip_blanks()
        while not (yield from reader.accept(closing)):
            emit(separator)
            if pairs:
                if not (yield from self._read_string(reader, emit)):
                    emit(to_json((yield from reader.read_run(_WORD))))
                yield from reader.expect(pairs.assignment)
                emit(": ")
            yield from self._read_value(reader, emit)
            yield from reader.skip_blanks()
            yield from reader.accept(",")
            yield from reader.skip_blanks()
            separator = ", "
        emit("}" if pairs else "]")

    def _read_value(self, reader: Reader, emit: Emit) -> Reading[None]:
        yield from reader.skip_blanks()
        if (yield from reader.accept(self.objects.opening)):
            yield from self._read_items(self.objects.closing, self.objects, reader, emit)
        elif bracket := (yield from reader.accept(*_BRACKETS)):
            yield from self._read_items(_BRACKETS[bracket], None, reader, emit)
        elif not (yield from self._read_string(reader, emit)):
            if not (word := (yield from reader.read_run(_WORD))):
                raise MismatchError
            emit(JSON_OF_WORD.get(word, word))

    def _read_string(self, reader: Reader, emit: Emit) -> Reading[bool]:
        if not (mark := (yield from reader.accept(*self.quotes))):
            return False
        emit('"')
        ends = [mark, "\\"] if self.has_escapes else [mark]
        while (yield from reader.stream_through(ends, escaping(emit))) != mark:
            letter, digits = (yield from reader.read_character()), ""
            for _ in range(_NUM_HEX_DIGITS.get(letter, 0)):
                digits += yield from reader.read_character()
            character = chr(int(digits, 16)) if digits else _ESCAPED.get(letter, f"\\{letter}")
            escaping(emit)(character.encode(errors="replace").decode())
        emit('"')
        return True


def is_bare(key: str, pairs: Pairs) -> bool:
    return bool(key and _WORD.fullmatch(key) and not pairs.quotes_keys)


class _Grammar:
    def __init__(self, syntax: LiteralArguments, shapes: Shapes, lark: Lark) -> None:
        self._syntax = syntax
        self._shapes = shapes
        self._lark = lark
        self._comma = quote(syntax.comma)
        self._rules: dict[str, str | None] = {}

    def object(self, shape: Schema, pairs: Pairs) -> str:
        named, required = members(shape), shape.get("required", ())
        assignment = quote(pairs.assignment)
        if not named and (value := self._value(shape.get("additionalProperties", True))):
            key = self._quoted(FREE_KEY) if pairs.quotes_keys else FREE_KEY
            inner = self._repeated(f"{key} {assignment} {value}", 0, None)
        else:
            items = [
                (self._lark.rule(f"{self._key(key, pairs)} {assignment} {value}"), key in required)
                for key in self._syntax.ordered(named)
                if (value := self._value(named[key]))
            ]
            inner = self._in_order(items)
        return f"{quote(pairs.opening)} {inner} {quote(pairs.closing)}"

    def _in_order(self, items: Sequence[tuple[str, bool]]) -> str:
        """Each item is a rule, and whether it is required. Only the first to come has no comma."""
        later = [
            f"({self._comma} {rule}){'' if is_required else '?'}" for rule, is_required in items
        ]
        ways = []
        for index, (rule, is_required) in enumerate(items):
            ways.append(" ".join([rule, *later[index + 1 :]]))
            if is_required:
                return either(ways)
        return either([*ways, '""'])

    def _key(self, key: str, pairs: Pairs) -> str:
        return quote(key) if is_bare(key, pairs) else self._string({"enum": [key]})

    def _value(self, schema: Schema | bool) -> str | None:
        """None if nothing fits."""
        if (key := repr(schema)) not in self._rules:
            shapes = self._shapes.of(schema)
            rule = self._rules[key] = self._lark.reserve() if shapes else None
            if rule:
                self._lark.define(rule, either(map(self._shape, shapes)))
        return self._rules[key]

    def _shape(self, shape: Schema) -> str:
        match shape["type"]:
            case "string":
                return self._string(shape)
            case "object":
                return self.object(shape, self._syntax.objects)
            case "array":
                return f'"[" {self._items(shape)} "]"'
            case "number" | "integer":
                return self._lark.rule(json_of(shape))
        return either(map(quote, words_of(shape)))

    def _string(self, shape: Schema) -> str:
        syntax = self._syntax
        if not syntax.has_escapes:
            for value in shape.get("enum", ()):
                if syntax.quotes[0] in value:
                    raise unsupported(f"the value {value!r}")
            return self._quoted(without(syntax.quotes, raw_string(shape)))
        if shape.keys() - {"type"} == {"enum"}:
            return either(quote(repr(value)) for value in shape["enum"])
        if shape.keys() == {"type"}:
            escape = r"""\\[nrt\\'"]"""
            bodies = {mark: rf"/([^{mark}\\\n]|{escape})*/" for mark in syntax.quotes}
        else:
            bodies = {mark: without([mark, "\\"], raw_string(shape)) for mark in syntax.quotes}
        return either(self._quoted(body, mark) for mark, body in bodies.items())

    def _quoted(self, text: str, mark: str | None = None) -> str:
        mark = mark or self._syntax.quotes[0]
        return f"{self._lark.marker(mark)} {self._lark.up_to(text, mark)}"

    def _items(self, shape: Schema) -> str:
        if "enum" in shape:
            raise unsupported("enum on an array")
        fewest, most = int(shape.get("minItems", 0)), shape.get("maxItems")
        items = shape.get("items", True)
        fixed = items if isinstance(items, list) else shape.get("prefixItems")
        if not fixed:
            item = None if most == 0 else self._value(items if items != [] else False)
            return self._repeated(item, fewest, most and int(most)) if item else '""'
        rules = [self._value(schema) for schema in fixed[: None if most is None else int(most)]]
        if fewest > len(rules) or None in rules:
            raise unsupported("more items, or fewer, than prefixItems lists")
        return f" {self._comma} ".join(map(str, rules))

    def _repeated(self, item: str, fewest: int, most: int | None) -> str:
        counts = f"{{{max(fewest - 1, 0)},{'' if most is None else most - 1}}}"
        others = "" if most == 1 else f"({self._comma} {item}){counts}"
        return f"({item} {others}){'' if fewest else '?'}"
