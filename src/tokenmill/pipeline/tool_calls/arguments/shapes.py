"""Takes a tool's schema apart into shapes, which any syntax can write.

A shape has one type, only that type's keywords, and no `$ref`, `allOf` or `anyOf` on top.
"""

import math
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple, get_args

from tokenmill.core.request import ToolGrammar
from tokenmill.core.sampling_params import MAX_REGEX_CHARACTERS
from tokenmill.pipeline.lark import find_expression_fault, regex
from tokenmill.pipeline.regexes import matches, whole_match
from tokenmill.pipeline.schemas import TYPES, Schema, SchemaError, admits_nothing, resolve
from tokenmill.pipeline.tool_calls.arguments.string_formats import STRING_FORMATS
from tokenmill.pipeline.tool_calls.parameters import Parameters

AnySchema = Schema | bool

_COUNTED = {"string": "Length", "array": "Items", "object": "Properties"}
_MAX_COUNT = 2**20  # a higher limit is none, since no reply is so long
_MAX_SHAPES = 1024
# Work is bounded by the schema's size. A call to llguidance counts as many steps.
_MIN_STEPS = 2000
_STEPS_PER_CHARACTER = 2
_STEPS_PER_MATCH = 20
# Keywords that no grammar here enforces, and the values with which they ask for nothing.
_UNENFORCED: dict[str, tuple[Any, ...]] = {
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
    **dict.fromkeys(["unevaluatedItems", "unevaluatedProperties"], (True, {})),
    **dict.fromkeys(["dependencies", "dependentRequired", "dependentSchemas"], ({},)),
    **dict.fromkeys(["not", "if", "contains", "$dynamicRef", "$recursiveRef"], ()),
}


class Bound(NamedTuple):
    """`sign * number` must be above `value`, or may equal it."""

    sign: int
    value: Decimal
    is_exclusive: bool

    def admits(self, number: Decimal) -> bool:
        signed = number if self.sign > 0 else number.copy_negate()
        return signed > self.value or (signed == self.value and not self.is_exclusive)


@dataclass(frozen=True)
class Shape:
    type: str
    values: Sequence[Any] | None = None  # if it is one of these scalars
    fewest: int = 0  # characters, items or properties
    most: int | None = None
    patterns: tuple[str, ...] = ()  # each matches the whole string
    bounds: tuple[Bound, ...] = ()
    multiple_of: Decimal | None = None
    prefix: Sequence[AnySchema] = ()
    properties: Mapping[str, AnySchema] = field(default_factory=dict)  # the required among them
    required: frozenset[str] = frozenset()
    pattern_properties: Mapping[str, AnySchema] = field(default_factory=dict)
    others: AnySchema = True  # items after the prefix, or additional properties


class Shapes:
    def __init__(self, parameters: Parameters) -> None:
        self.root = parameters.schema
        self.input_grammar: ToolGrammar | None = parameters.input_grammar
        self.unenforced: dict[str, None] = {}  # in order of appearance
        self.is_strict = parameters.is_strict
        self._referenced: dict[str, list[Shape]] = {}
        self._patterns: dict[str, str | None] = {}
        self._num_steps_left = _MIN_STEPS + _STEPS_PER_CHARACTER * len(repr(self.root))

    def leave_out(self, what: str) -> None:
        if self.is_strict:
            raise SchemaError(f"this model writes arguments in a syntax that cannot enforce {what}")
        self.unenforced[what] = None

    def of(self, schema: Any) -> list[Shape]:
        """A value fits the schema if it fits one of these."""
        try:
            return self._of(schema)
        except RecursionError:
            raise SchemaError("its references are nested too deeply") from None

    def of_key(self, shape: Shape, key: str) -> AnySchema:
        if key in shape.properties:
            return shape.properties[key]
        matched = self._matching(shape.pattern_properties, key)
        return _all_of(*matched) if matched else shape.others

    def _of(self, schema: Any) -> list[Shape]:
        if not isinstance(schema, dict):
            return [] if schema is False else self._of({})
        if admits_nothing(schema):
            return []
        for keyword in sorted(schema.keys() & _UNENFORCED.keys()):
            if schema[keyword] not in _UNENFORCED[keyword]:
                self.leave_out(keyword)
        groups = [self._of(part) for part in self._get(schema, "allOf", list, ())]
        for keyword in ("anyOf", "oneOf"):
            if parts := self._get(schema, keyword, list):
                groups.append([shape for part in parts for shape in self._of(part)])
                # llguidance has judged a strict schema, and takes only parts that are disjoint.
                if keyword == "oneOf" and not self.is_strict:
                    self.leave_out("that only one part of oneOf fits")
        if (reference := self._get(schema, "$ref", str)) is not None:
            groups.append(self._of_reference(reference))
        if (values := self._get(schema, "enum", list)) is not None:
            groups.append(self._of_values(values))
        if "const" in schema:
            groups.append(self._of_values([schema["const"]]))

        shapes = list(self._split_by_type(schema))
        for group in groups:
            self._spend(len(shapes) * len(group))
            shapes = [both for a in shapes for b in group if (both := self._intersect(a, b))]
            if len(shapes) > _MAX_SHAPES:
                raise SchemaError(f"it has over {_MAX_SHAPES} alternatives")
        self._spend(len(shapes))
        return shapes

    def _spend(self, num_steps: int) -> None:
        self._num_steps_left -= num_steps
        if self._num_steps_left < 0:
            raise SchemaError("its parts combine in too many ways")

    def _get(self, schema: Schema, keyword: str, classes: Any, default: Any = None) -> Any:
        """The default also stands in for a value that is malformed."""
        if (value := schema.get(keyword)) is None:
            return default
        is_finite = not isinstance(value, float) or math.isfinite(value)
        if type(value) in (get_args(classes) or [classes]) and is_finite:
            return value
        self.leave_out(f"{keyword}: {reprlib.repr(value)}")
        return default

    def _of_reference(self, reference: str) -> list[Shape]:
        if reference not in self._referenced:
            try:
                if not f"{reference}/".startswith("#/"):
                    raise SchemaError("nothing is ever fetched")
                target = resolve(self.root, reference)
            except SchemaError:
                self.leave_out(f"$ref: {reprlib.repr(reference)}")
                target = True
            self._referenced[reference] = []  # for a choice that includes itself
            self._referenced[reference] = self._of(target)
        return self._referenced[reference]

    def _of_values(self, values: list[Any]) -> list[Shape]:
        shapes, scalars = [], dict[str, list[Any]]()
        for value in values:
            if isinstance(value, dict):
                properties = {key: {"const": item} for key, item in value.items()}
                shapes.append(
                    Shape("object", properties=properties, required=frozenset(value), others=False)
                )
            elif isinstance(value, list):
                prefix = [{"const": item} for item in value]
                shapes.append(Shape("array", fewest=len(value), prefix=prefix, others=False))
            elif not isinstance(value, float) or math.isfinite(value):
                type_name = {str: "string", bool: "boolean", type(None): "null"}.get(type(value))
                scalars.setdefault(type_name or "number", []).append(value)
        return [*shapes, *(Shape(type, own) for type, own in scalars.items())]

    def _split_by_type(self, schema: Schema) -> Iterator[Shape]:
        given = self._get(schema, "type", str | list, TYPES)
        types = [given] if isinstance(given, str) else given
        if not types or any(type not in TYPES for type in types):
            self.leave_out(f"type: {reprlib.repr(given)}")
            types = TYPES
        if schema.get("nullable") is True and not self.is_strict:  # as OpenAPI 3.0 writes it
            types = [*types, "null"]
        for type in TYPES:
            if type not in types or (type == "integer" and "number" in types):
                continue
            shape = Shape(type)
            if noun := _COUNTED.get(type):
                fewest = self._get(schema, f"min{noun}", int | float, 0)
                most = self._get(schema, f"max{noun}", int | float, math.inf)
                shape = Shape(
                    type, None, max(int(fewest), 0), int(most) if most <= _MAX_COUNT else None
                )
            if type == "string":
                shape = replace(shape, patterns=self._patterns_of(schema))
            elif type in ("number", "integer"):
                shape = self._with_bounds(shape, schema)
            elif type == "array":
                shape = self._with_items(shape, schema)
            elif type == "object":
                shape = self._with_properties(shape, schema)
            if _has_count(shape):
                yield shape

    def _patterns_of(self, schema: Schema) -> tuple[str, ...]:
        patterns = []
        if (format := self._get(schema, "format", str)) in STRING_FORMATS:
            patterns.append(regex(STRING_FORMATS[format])[1:-1])
        elif format and not self.is_strict:  # the standard makes it an annotation
            self.leave_out(f"format: {reprlib.repr(format)}")
        if (given := self._get(schema, "pattern", str)) and (pattern := self._pattern(given)):
            patterns.append(pattern)
        return tuple(patterns)

    def _pattern(self, given: str) -> str | None:
        if given not in self._patterns:
            self._spend(_STEPS_PER_MATCH)
            pattern = whole_match(regex(given)[1:-1]) if len(given) <= MAX_REGEX_CHARACTERS else ""
            is_usable = pattern and not find_expression_fault(f"/{pattern}/")
            self._patterns[given] = pattern if is_usable else None
        if not self._patterns[given]:
            self.leave_out(f"pattern: {reprlib.repr(given)}")
        return self._patterns[given]

    def _with_bounds(self, shape: Shape, schema: Schema) -> Shape:
        bounds = []
        for sign, keyword in [(1, "minimum"), (-1, "maximum")]:
            exclusive = f"exclusive{keyword.title()}"
            flag = schema.get(exclusive)  # a boolean in draft 4
            for name in [keyword] if isinstance(flag, bool) else [keyword, exclusive]:
                if (value := self._get(schema, name, int | float)) is not None:
                    is_exclusive = name == exclusive or flag is True
                    bounds.append(Bound(sign, decimal_of(sign * value), is_exclusive))
        step = self._get(schema, "multipleOf", int | float)
        return replace(
            shape, bounds=tuple(bounds), multiple_of=decimal_of(abs(step)) if step else None
        )

    def _with_items(self, shape: Shape, schema: Schema) -> Shape:
        is_tuple = isinstance(schema.get("items"), list)  # as drafts before 2020 write one
        prefix, others = ("items", "additionalItems") if is_tuple else ("prefixItems", "items")
        return replace(
            shape,
            prefix=self._get(schema, prefix, list, ()),
            others=self._get(schema, others, dict | bool, True),
        )

    def _with_properties(self, shape: Shape, schema: Schema) -> Shape:
        others = self._get(schema, "additionalProperties", dict | bool, True)
        given = self._get(schema, "patternProperties", dict, {})
        patterns = {self._pattern(pattern): value for pattern, value in given.items()}
        shape = replace(
            shape,
            pattern_properties={pattern: value for pattern, value in patterns.items() if pattern},
            others=True if None in patterns else others,
        )
        properties = {
            key: _all_of(value, *self._matching(shape.pattern_properties, key))
            for key, value in self._get(schema, "properties", dict, {}).items()
        }
        required = list(map(str, self._get(schema, "required", list, ())))
        properties |= {key: self.of_key(shape, key) for key in required if key not in properties}
        return replace(shape, properties=properties, required=frozenset(required))

    def _matching(self, by_pattern: Mapping[str, AnySchema], key: str) -> list[AnySchema]:
        return [value for pattern, value in by_pattern.items() if self._matches(pattern, key)]

    def _matches(self, pattern: str, text: str) -> bool:
        self._spend(_STEPS_PER_MATCH + len(pattern) // 10)
        return matches(pattern, text)

    def _intersect(self, first: Shape, second: Shape) -> Shape | None:
        types = {first.type, second.type}
        if len(types) > 1 and types != {"integer", "number"}:
            return None
        if first == Shape(second.type):
            return second
        if len({first.multiple_of, second.multiple_of} - {None}) > 1:
            self.leave_out("multipleOf from two schemas at once")
        if any(
            a.pattern_properties and (b.pattern_properties or b.others is not True)
            for a, b in [(first, second), (second, first)]
        ):
            self.leave_out("patternProperties from two schemas at once")
            first, second = (
                replace(shape, pattern_properties={}, others=True) for shape in (first, second)
            )
        keys = {**first.properties, **second.properties}
        indexes = range(max(len(first.prefix), len(second.prefix)))
        self._spend(len(keys) + len(indexes))
        both = Shape(
            min(types),
            None,
            max(first.fewest, second.fewest),
            min((shape.most for shape in (first, second) if shape.most is not None), default=None),
            tuple(dict.fromkeys(first.patterns + second.patterns)),
            tuple(dict.fromkeys(first.bounds + second.bounds)),
            first.multiple_of or second.multiple_of,
            tuple(_all_of(_item(first, index), _item(second, index)) for index in indexes),
            {key: _all_of(self.of_key(first, key), self.of_key(second, key)) for key in keys},
            first.required | second.required,
            first.pattern_properties or second.pattern_properties,
            _all_of(first.others, second.others),
        )
        if lists := [shape.values for shape in (first, second) if shape.values is not None]:
            self._spend(sum(map(len, lists)) // 8)
            allowed = set(lists[-1])
            values = [value for value in lists[0] if value in allowed and self._fits(value, both)]
            return Shape(both.type, values) if values else None
        return both if _has_count(both) else None

    def _fits(self, value: Any, shape: Shape) -> bool:
        if shape.type == "string":
            is_in_range = shape.fewest <= len(value) and (
                shape.most is None or len(value) <= shape.most
            )
            return is_in_range and all(self._matches(pattern, value) for pattern in shape.patterns)
        if shape.type in ("number", "integer"):
            steps = [shape.multiple_of, 1 if shape.type == "integer" else None]
            exact = Fraction(decimal_of(value))
            return all(bound.admits(decimal_of(value)) for bound in shape.bounds) and not any(
                exact % Fraction(step) for step in steps if step
            )
        return True


def decimal_of(number: float) -> Decimal:
    return Decimal(repr(number))


def _has_count(shape: Shape) -> bool:
    return shape.fewest <= (_MAX_COUNT if shape.most is None else shape.most)


def _item(shape: Shape, index: int) -> AnySchema:
    return shape.prefix[index] if index < len(shape.prefix) else shape.others


def _all_of(*schemas: AnySchema) -> AnySchema:
    """Flat and without repeats, so that the parts of a recursive schema come out the same again."""
    if len(schemas) == 1:
        return schemas[0]
    parts: dict[str, AnySchema] = {}
    for schema in schemas:
        inner = schema.get("allOf") if isinstance(schema, dict) and len(schema) == 1 else None
        for part in inner if isinstance(inner, list) else [schema]:
            if part is not True and part != {}:
                parts[repr(part)] = part
    return {"allOf": list(parts.values())} if len(parts) > 1 else next(iter(parts.values()), True)
