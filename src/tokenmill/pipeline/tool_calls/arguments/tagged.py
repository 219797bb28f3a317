"""Arguments as one tag each. Strings are unquoted, so a value's type comes from the schema."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tokenmill.pipeline.lark import ANY_BYTES, ANY_TEXT, GAP, Lark, either, quote, regex, without
from tokenmill.pipeline.reader import Emit, Reader, Reading
from tokenmill.pipeline.schemas import SchemaError
from tokenmill.pipeline.tool_calls.arguments.json import copy_container, escaping, to_json
from tokenmill.pipeline.tool_calls.arguments.numbers import NUMBER_REGEXES
from tokenmill.pipeline.tool_calls.arguments.shapes import AnySchema, Shape, Shapes
from tokenmill.pipeline.tool_calls.arguments.strings import RAW, in_regex, string_content
from tokenmill.pipeline.tool_calls.arguments.values import (
    JSON,
    JSON_OF_WORD,
    ValueGrammar,
    check_size,
    input_of,
    members,
    words_of,
)
from tokenmill.pipeline.tool_calls.parameters import Parameters

_HOLES = {"$key": re.compile(r'[^<>"\n]*'), "$is_string": re.compile("[a-z]*")}
_FREE_KEY = r'/[^<>"\s\x1c-\x1f]([^<>"\n]{0,62}[^<>"\s\x1c-\x1f])?/'
_OPENERS = {"array": "[", "object": "{"}
_SCALAR_RUN = re.compile(r"[-+.\w]*")


class _Value:
    """What an argument can be. A text that fits both a string and another type is the other."""

    def __init__(self, shapes: list[Shape]) -> None:
        self.strings = [shape for shape in shapes if shape.type == "string"]
        self.containers = [shape for shape in shapes if shape.type in _OPENERS]
        self.openers = sorted({_OPENERS[shape.type] for shape in self.containers})
        self.words = [w for s in shapes if s.type in ("null", "boolean") for w in words_of(s)]
        self.has_free_string = any(shape.values is None for shape in self.strings)
        # Beside a free string, nothing would tell whether digits keep within a number's bounds.
        self.numbers = [
            shape
            for shape in shapes
            if shape.type in NUMBER_REGEXES
            and not (self.has_free_string and shape != Shape(shape.type))
        ]
        self.scalar = "|".join([*self.words, *(NUMBER_REGEXES[s.type] for s in self.numbers)])

    def is_scalar(self, text: str) -> bool:
        is_listed = any(text in (shape.values or ()) for shape in self.strings)
        return bool(text and re.fullmatch(self.scalar, text) and not is_listed)


@dataclass(frozen=True)
class TaggedArguments:
    opening: str  # holds `$key`, and can hold `$is_string`
    closing: str
    after: str = ""
    padding: str = ""  # on both sides of a value, and no part of it; a model may leave it out

    @property
    def markers(self) -> list[str]:
        return [self.opening, self.closing]

    def grammar(self, shapes: Shapes, lark: Lark) -> str:
        return _Grammar(self, shapes, lark).arguments()

    def read(self, parameters: Parameters, reader: Reader, emit: Emit) -> Reading[None]:
        emit("{")
        separator, types = "", _ArgumentTypes(parameters)
        while filled := (yield from reader.attempt(reader.expect(self.opening, _HOLES))):
            if self.padding:
                yield from reader.accept(self.padding)
            emit(f"{separator}{to_json(filled['$key'])}: ")
            own = types.of(filled["$key"])
            if flag := filled.get("$is_string"):
                own = [shape for shape in own if (shape.type == "string") == (flag == "true")]
            yield from self._read_value(_Value(own), reader, emit)
            separator = ", "
        emit("}")

    def write(self, arguments: Mapping[str, Any]) -> str:
        return "".join(
            self.opening.replace("$is_string", to_json(isinstance(value, str))).replace("$key", key)
            + self.padding
            + (value if isinstance(value, str) else to_json(value))
            + self.padding
            + self.closing
            + self.after
            for key, value in arguments.items()
        )

    def _read_value(self, value: _Value, reader: Reader, emit: Emit) -> Reading[None]:
        closings = [self.padding + self.closing, self.closing]
        if not value.strings:
            yield from reader.skip_blanks()
        if (yield from reader.peek(value.openers)):
            yield from copy_container(reader, emit)
            yield from reader.expect(self.closing)
            return
        start = (yield from reader.read_run(_SCALAR_RUN)) if value.scalar else ""
        if value.is_scalar(start):
            if not value.has_free_string and not any(
                text.startswith(start) for shape in value.strings for text in shape.values or ()
            ):
                yield from reader.skip_blanks()
            if (yield from reader.accept(*closings)):
                emit(JSON_OF_WORD.get(start, start))
                return
        emit(f'"{start}')
        yield from reader.stream_through(closings, escaping(emit))
        emit('"')


class _Grammar:
    def __init__(self, syntax: TaggedArguments, shapes: Shapes, lark: Lark) -> None:
        self._syntax = syntax
        self._shapes = shapes
        self._lark = lark
        self._gap = lark.terminal(GAP)
        self._json = ValueGrammar(JSON, shapes, lark)

    def arguments(self) -> str:
        shapes, lark = self._shapes, self._lark
        shape = _only_object(shapes)
        required, optional = list[str](), list[str]()
        for key in sorted(shape.properties, key=lambda key: key not in shape.required):
            if not _HOLES["$key"].fullmatch(key) or not key or key != key.strip():
                shapes.leave_out(f"the name {key!r}")
            elif rule := self._argument(quote(key), shape.properties[key]):
                (required if key in shape.required else optional).append(rule)
            elif key in shape.required:
                raise SchemaError("no arguments can satisfy it")

        unnamed: list[str] = []
        for pattern, schema in [*shape.pattern_properties.items(), (None, shape.others)]:
            excluded = [
                *map(quote, shape.properties),
                *(f"/{other}/" for other in shape.pattern_properties if other != pattern),
            ]
            terms = [_FREE_KEY, pattern and f"/{pattern}/", excluded and f"~{either(excluded)}"]
            if schema is not False:
                key = lark.terminal(" & ".join(map(str, filter(None, terms))))
                unnamed += filter(None, [self._argument(key, schema)])
        others = lark.rule(either(unnamed)) if unnamed else None
        items = members(shape, required, optional, others, self._gap, shapes, lark)
        if items is None:
            raise SchemaError("no arguments can satisfy it")
        return lark.rule(f"({items}){'?' * (not required and not shape.fewest)}" if items else '""')

    def _argument(self, key: str, schema: AnySchema) -> str | None:
        lark, shapes = self._lark, self._shapes.of(schema)
        check_size(lark)
        before, after = self._syntax.opening.split("$key")
        by_flag = {"": shapes}
        if "$is_string" in after:
            strings = [shape for shape in shapes if shape.type == "string"]
            by_flag = {"true": strings, "false": [s for s in shapes if s.type != "string"]}
        ways = [
            f"{self._tags(after.replace('$is_string', flag))} {lark.rule(either(values))}"
            for flag, own in by_flag.items()
            if (values := self._values(_Value(own)))
        ]
        return lark.rule(f"{lark.marker(before)} {key} {either(ways)}") if ways else None

    def _tags(self, text: str) -> str:
        """Blanks may stand between two tags."""
        return f" {self._gap} ".join(map(self._lark.marker, re.split(r"(?<=>)\s*(?=<)", text)))

    def _values(self, value: _Value) -> list[str]:
        """Each with its closing."""
        lark, closing = self._lark, self._syntax.closing
        ways = [way for shape in value.strings if (way := self._string(shape, value))]
        scalars = list(map(quote, value.words))
        others = value.containers
        if value.has_free_string:
            scalars += (regex(NUMBER_REGEXES[shape.type]) for shape in value.numbers)
        else:
            others = [*others, *value.numbers]
        rules = list(filter(None, map(self._json.shape, others)))
        # Beside a string, any other blank would be the start of that string.
        before = f"{quote(self._syntax.padding)}?" if value.strings else self._gap
        if value.strings:
            ways += [self._padded(either(scalars))] if scalars else []
        else:
            rules += scalars
        if rules:
            ways.append(f"{before} {either(rules)} {self._gap} {lark.marker(closing)}")
        return ways

    def _string(self, shape: Shape, value: _Value) -> str | None:
        syntax, lark = self._syntax, self._lark
        custom = input_of(self._shapes, RAW, syntax.closing, lark)
        if custom and not custom.is_terminal:
            padding = quote(syntax.padding)
            return f"{padding} {custom.expression} {padding}? {lark.marker(syntax.closing)}"
        text = custom.expression if custom else string_content(shape, RAW, self._shapes, lark)
        if text and value.openers:
            text = f"{text} & ~({either(map(quote, value.openers))} {ANY_BYTES})"
        is_trimmable = not (custom or shape.values or shape.fewest or shape.patterns)
        return text and self._padded(lark.terminal(text), is_trimmable and not value.openers)

    def _padded(self, text: str, is_trimmable: bool = False) -> str:
        """With the closing. `is_trimmable`: a text still fits once padding is cut from it."""
        padding, closing = self._syntax.padding, self._syntax.closing
        if padding and is_trimmable:
            text = f"{quote(padding)}? {text} {quote(padding)}?"
        elif padding:
            text = f"({quote(padding)} {text} | {text} & ~({quote(padding)} {ANY_BYTES}))"
            text = f"{text} {quote(padding)} | {text} & ({ANY_TEXT} /[^{in_regex(padding)}]/)?"
        return self._lark.up_to(without([closing], f"({text})"), closing)


def _only_object(shapes: Shapes) -> Shape:
    """A value's type must be known when its key comes, so several sets of arguments are merged."""
    objects = shapes.of(shapes.root)
    if len(objects) == 1:
        return objects[0]
    if not objects:
        raise SchemaError("no arguments can satisfy it")
    shapes.leave_out("a choice between sets of arguments")
    keys = {key: None for shape in objects for key in shape.properties}
    is_closed = all(shape.others is False and not shape.pattern_properties for shape in objects)
    return Shape(
        "object",
        properties={
            key: {"anyOf": [shape.properties[key] for shape in objects if key in shape.properties]}
            for key in keys
        },
        required=frozenset.intersection(*(shape.required for shape in objects)),
        others=not is_closed,
    )


class _ArgumentTypes:
    """For reading. Any value may come where the schema is of no help."""

    def __init__(self, parameters: Parameters) -> None:
        self._shapes = Shapes(replace(parameters, is_strict=False))
        self._object = Shape("object")
        with contextlib.suppress(SchemaError):
            self._object = _only_object(self._shapes)

    def of(self, key: str) -> list[Shape]:
        with contextlib.suppress(SchemaError):
            if shapes := self._shapes.of(self._shapes.of_key(self._object, key)):
                return shapes
        return Shapes(Parameters({})).of(True)
