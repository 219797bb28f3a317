"""The grammar of values in a notation that is built like JSON: its own, Python's or Gemma's."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from tokenmill.core.budget import check_cancelled
from tokenmill.pipeline.lark import ANY_TEXT, GAP, Lark, either, quote, without
from tokenmill.pipeline.schemas import SchemaError
from tokenmill.pipeline.tool_calls.arguments.custom import CustomInput, custom_input
from tokenmill.pipeline.tool_calls.arguments.numbers import number_grammar
from tokenmill.pipeline.tool_calls.arguments.shapes import AnySchema, Shape, Shapes
from tokenmill.pipeline.tool_calls.arguments.strings import (
    JSON_QUOTING,
    RAW,
    Quoting,
    string_content,
)

BARE_KEY = r"[-+.$@\w]+"
_FREE_KEY = r"/[-.$@a-zA-Z0-9_]{1,64}/"  # a bare one that the schema does not name
# Templates write these as JSON does, or as Python does.
JSON_OF_WORD = {
    **{"true": "true", "false": "false", "null": "null"},
    **{"True": "true", "False": "false", "None": "null"},
}
MAX_CALL_GRAMMAR_CHARACTERS = 2**20
_MAX_NESTING = 80  # of rules for values; llguidance compiles them by recursion
_MAX_PREFIX_ITEMS = 64


@dataclass(frozen=True)
class Pairs:
    """How an object is spelled."""

    opening: str
    assignment: str
    closing: str
    quotes_keys: bool = False


@dataclass(frozen=True, kw_only=True)
class Notation:
    objects: Pairs
    quotings: Sequence[Quoting]
    is_json: bool = False  # else it also has Python's words, and commas before closings


JSON = Notation(
    objects=Pairs("{", ":", "}", quotes_keys=True), quotings=[JSON_QUOTING], is_json=True
)


def words_of(shape: Shape, is_json: bool = False) -> list[str]:
    """The spellings of a null or a boolean."""
    values = [None] if shape.type == "null" else shape.values or [True, False]
    return [word for v in values for word in [JSON_OF_WORD[str(v)], *[str(v)] * (not is_json)]]


def is_bare(key: str, pairs: Pairs) -> bool:
    return bool(not pairs.quotes_keys and re.fullmatch(BARE_KEY, key))


def input_of(shapes: Shapes, quoting: Quoting, closing: str, lark: Lark) -> CustomInput | None:
    """A custom tool's input, if it has a grammar that can be enforced."""
    if not shapes.input_grammar:
        return None
    try:
        with lark.attempt():
            return custom_input(shapes.input_grammar, quoting, closing, lark)
    except SchemaError as error:
        shapes.leave_out(f"its grammar, which {error}")
        return None


class ValueGrammar:
    """Its methods give None where nothing fits, and raise SchemaError."""

    def __init__(self, notation: Notation, shapes: Shapes, lark: Lark) -> None:
        self._notation = notation
        self._shapes = shapes
        self._lark = lark
        self._gap = gap = lark.terminal(GAP)
        self._comma = lark.rule(f'{gap} "," {gap}')
        self._rules: dict[str, str | None] = {}
        self._open_rules: dict[str, bool] = {}  # and whether each has been used within itself

    def arguments(self, pairs: Pairs) -> str:
        objects = (self._object(shape, pairs) for shape in self._shapes.of(self._shapes.root))
        if not (ways := list(filter(None, objects))):
            raise SchemaError("no arguments can satisfy it")
        return self._lark.rule(either(ways))

    def shape(self, shape: Shape) -> str | None:
        match shape.type:
            case "string":
                return self._string(shape)
            case "object":
                return self._object(shape, self._notation.objects)
            case "array":
                return self._array(shape)
            case "number" | "integer":
                return number_grammar(shape, self._shapes, self._lark)
        return self._lark.terminal(either(map(quote, words_of(shape, self._notation.is_json))))

    def _value(self, schema: AnySchema) -> str | None:
        if (key := repr(True if schema == {} else schema)) in self._rules:
            if (rule := self._rules[key]) in self._open_rules:
                self._open_rules[str(rule)] = True
            return rule
        check_size(self._lark)
        if len(self._open_rules) == _MAX_NESTING:
            raise SchemaError("its references are nested too deeply")
        shapes = self._shapes.of(schema)
        if all(shape.type not in ("array", "object") for shape in shapes):
            ways = list(filter(None, map(self.shape, shapes)))
            self._rules[key] = self._lark.rule(either(ways)) if ways else None
            return self._rules[key]

        rule = self._rules[key] = self._lark.reserve()
        self._open_rules[rule] = False
        ways = list(filter(None, map(self.shape, shapes)))
        if self._open_rules.pop(rule) and not ways:
            raise SchemaError("no value can satisfy one of its definitions")
        self._rules[key] = self._lark.define(rule, either(ways)) if ways else None
        return self._rules[key]

    def _object(self, shape: Shape, pairs: Pairs) -> str | None:
        assignment = self._lark.rule(f"{self._gap} {quote(pairs.assignment.strip())} {self._gap}")
        required, optional = list[str](), list[str]()
        # In the order of the rule's text, so that llguidance nests no deeper than we do.
        for key in sorted(shape.properties, key=lambda key: key not in shape.required):
            value, spelled = self._value(shape.properties[key]), self._key(key, pairs)
            if value:
                rule = self._lark.rule(f"{spelled} {assignment} {value}")
                (required if key in shape.required else optional).append(rule)
            elif key in shape.required:
                return None
        unnamed = [
            f"{self._unnamed_key(shape, pattern, pairs)} {assignment} {value}"
            for pattern, schema in [*shape.pattern_properties.items(), (None, shape.others)]
            if (value := self._value(schema))
        ]
        others = self._lark.rule(either(unnamed)) if unnamed else None
        items = members(shape, required, optional, others, self._comma, self._shapes, self._lark)
        if items is None:
            return None
        may_be_empty = not (required or shape.fewest)
        return self._enclosed(pairs.opening, items, pairs.closing, may_be_empty)

    def _key(self, key: str, pairs: Pairs) -> str:
        if is_bare(key, pairs):
            return quote(key)
        return str(self._quoted([quoting.literal(key) for quoting in self._notation.quotings]))

    def _unnamed_key(self, shape: Shape, pattern: str | None, pairs: Pairs) -> str:
        """It matches that pattern, or none. Whatever its spelling, it is no named key."""

        def content(quoting: Quoting, text: str) -> str:
            excluded = [
                *map(quoting.literal, shape.properties),
                *(quoting.regex(other) for other in shape.pattern_properties if other != pattern),
            ]
            terms = [text, *([quoting.regex(pattern)] if pattern else [])]
            if shape.pattern_properties and quoting.letters:  # classes miss some of these escapes
                excluded.append(rf"{ANY_TEXT} /\\[uUx]/ {ANY_TEXT}")
            return " & ".join([*terms, *([f"~{either(excluded)}"] if excluded else [])])

        if not pairs.quotes_keys:
            return self._lark.terminal(content(RAW, _FREE_KEY))
        return self._quoted(
            [
                content(quoting, self._lark.terminal(quoting.regex("(?s:.*)")))
                for quoting in self._notation.quotings
            ]
        )

    def _array(self, shape: Shape) -> str | None:
        prefix, others = shape.prefix[: shape.most], shape.others
        if len(prefix) > _MAX_PREFIX_ITEMS:
            self._shapes.leave_out(f"over {_MAX_PREFIX_ITEMS} prefixItems")
            prefix, others = prefix[:_MAX_PREFIX_ITEMS], True
        rules = list(itertools.takewhile(bool, map(self._value, prefix)))
        joined = f" {self._comma} ".join
        ways = [joined(map(str, rules[:n])) for n in range(max(shape.fewest, 1), len(rules) + 1)]
        has_room = len(rules) == len(prefix) and (shape.most is None or shape.most > len(rules))
        if has_room and (item := self._value(others)):
            most = shape.most and shape.most - len(rules)
            rest = repeated(item, self._comma, shape.fewest - len(rules), most)
            ways.append(joined([*map(str, rules), rest]))
        if not ways and shape.fewest:
            return None
        return self._enclosed("[", either(ways) if ways else "", "]", not shape.fewest)

    def _enclosed(self, opening: str, items: str, closing: str, may_be_empty: bool) -> str:
        gap = self._gap
        ending = gap if self._notation.is_json else either([gap, self._comma])
        inner = f"({items} {ending}){'?' * may_be_empty}" if items else ""
        return f"{quote(opening)} {gap} {inner} {quote(closing)}"

    def _string(self, shape: Shape) -> str | None:
        lark, ways = self._lark, []
        for quoting in self._notation.quotings:
            mark = lark.marker(quoting.mark)
            custom = input_of(self._shapes, quoting, quoting.mark, lark)
            if custom and not custom.is_terminal:
                ways.append(f"{mark} {custom.expression} {mark}")
                continue
            content = custom.expression if custom else None
            if content := content or string_content(shape, quoting, self._shapes, lark):
                ways.append(self._within_marks(quoting, content))
            if quoting.is_python and not custom and shape == Shape("string"):
                ways += _loose_python_strings(quoting, lark)
        return either(ways) if ways else None

    def _quoted(self, contents: Sequence[str]) -> str:
        """One content for each of the notation's quotings."""
        return either(map(self._within_marks, self._notation.quotings, contents))

    def _within_marks(self, quoting: Quoting, content: str) -> str:
        lark, mark = self._lark, quoting.mark
        if quoting.letters:
            return lark.terminal(f"{quote(mark)} ({content}) {quote(mark)}")
        return f"{lark.marker(mark)} {lark.up_to(without([mark], f'({content})'), mark)}"


def check_size(lark: Lark) -> None:
    check_cancelled()
    if lark.num_characters > MAX_CALL_GRAMMAR_CHARACTERS:
        raise SchemaError(
            f"the grammar of all the tools has over {MAX_CALL_GRAMMAR_CHARACTERS} characters"
        )


def members(
    shape: Shape,
    required: Sequence[str],
    optional: Sequence[str],
    others: str | None,
    separator: str,
    shapes: Shapes,
    lark: Lark,
) -> str | None:
    """One member of an object or more, from their rules. Empty if only `{}` fits."""
    num_named = len(required) + len(optional)
    if shape.fewest > max(len(required), 1):  # a grammar cannot keep every key from coming twice
        shapes.leave_out("minProperties")
    if shape.most is not None and shape.most <= len(required):
        optional, others = [], None
    elif shape.most is not None and num_named and (others or shape.most < num_named):
        shapes.leave_out("maxProperties")
    if required or optional:
        return lark.in_any_order(required, optional, others, separator)
    if others:
        return repeated(others, separator, 1, shape.most)
    return None if shape.fewest else ""


def repeated(item: str, separator: str, fewest: int, most: int | None) -> str:
    """Once at least."""
    counts = f"{max(fewest - 1, 0)},{'' if most is None else most - 1}"
    return item if most == 1 else f"{item} ({separator} {item}){{{counts}}}"


def _loose_python_strings(quoting: Quoting, lark: Lark) -> list[str]:
    """With backslashes that escape nothing, and in triple quotes."""
    mark, character = quoting.mark, rf"({quoting.any_character}|\\[^xuUN0-7\n\r\x00])"
    return [
        lark.terminal(f"/{mark}{character}*{mark}/"),
        lark.terminal(rf"/{mark * 3}({mark}{{0,2}}({character}|\n))*{mark * 3}/"),
    ]
