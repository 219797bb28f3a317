"""Arguments as a JSON object."""

import json
from collections.abc import Mapping
from typing import Any

from tokenmill.pipeline.lark import GAP, Lark, checked_json_of
from tokenmill.pipeline.reader import Emit, MismatchError, Reader, Reading
from tokenmill.pipeline.schemas import SchemaError
from tokenmill.pipeline.tool_calls.arguments.shapes import Shapes
from tokenmill.pipeline.tool_calls.arguments.values import JSON, ValueGrammar
from tokenmill.pipeline.tool_calls.parameters import Parameters

_DEPTH_CHANGES = {"{": 1, "[": 1, "}": -1, "]": -1, '"': 0}


class JsonArguments:
    markers = ()

    def grammar(self, shapes: Shapes, lark: Lark) -> str:
        try:
            with lark.attempt():
                return ValueGrammar(JSON, shapes, lark).arguments(JSON.objects)
        except SchemaError:
            if not shapes.is_strict or shapes.input_grammar:
                raise
        # llguidance enforces a few more combinations of keywords, with keys in the schema's order.
        return lark.rule(checked_json_of(shapes.root, GAP[1:-1]))

    def read(self, parameters: Parameters, reader: Reader, emit: Emit) -> Reading[None]:
        return copy_object(reader, emit)

    def write(self, arguments: Mapping[str, Any]) -> str:
        return to_json(arguments)


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def escaping(emit: Emit) -> Emit:
    """For raw text that goes inside a JSON string."""
    return lambda text: emit(to_json(text)[1:-1])


def copy_object(reader: Reader, emit: Emit) -> Reading[None]:
    yield from reader.skip_blanks()
    if not (yield from reader.peek(["{"])):
        raise MismatchError
    yield from copy_container(reader, emit)


def copy_container(reader: Reader, emit: Emit) -> Reading[None]:
    """The JSON object or array that comes next, as it stands."""
    depth = 0
    while True:
        sign = yield from reader.stream_through(_DEPTH_CHANGES, emit)
        emit(sign)
        if sign == '"':
            while (yield from reader.stream_through(['"', "\\"], emit)) == "\\":
                emit("\\" + (yield from reader.read_character()))
            emit('"')
        if not (depth := depth + _DEPTH_CHANGES[sign]):
            return
