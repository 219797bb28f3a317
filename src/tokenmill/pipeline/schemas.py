"""Checks a user's JSON schema before llguidance sees it. That refuses what it cannot enforce."""

import json
import re
import reprlib
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

from tokenmill.core.sampling_params import MAX_REGEX_CHARACTERS

Schema = dict[str, Any]

TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
MAX_SCHEMA_CHARACTERS = 2**18
MAX_DEPTH = 64
MAX_PROPERTIES = 256  # of one object
MAX_REFERENCED = 256
# Of all that is referred to. llguidance follows references by recursion, and at twice this depth
# it overflows its stack.
MAX_SUMMED_DEPTH = 800

_DATA = frozenset({"const", "enum", "default", "example", "examples", "required"})
_SCHEMAS_BY_NAME = frozenset({"properties", "patternProperties", "$defs", "definitions"})
# `$schema` would make llguidance skip the keywords of other drafts; `x-guidance` can loosen it.
_LEFT_OUT = frozenset({"$schema", "$id", "x-guidance"})
_VACUOUS: dict[str, tuple[Any, ...]] = {
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
}
# Any other is a mere annotation, as the standard has it.
_ENFORCED_FORMATS = (
    *("date-time", "date", "time", "duration"),
    *("email", "hostname", "ipv4", "ipv6", "uri", "uuid"),
)
_MAX_BOUND = 2**53 - 1  # llguidance holds bounds as floats
_SIGN_OF_BOUND = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_MAY_NEED_OTHER_KEYS = frozenset(
    {"additionalProperties", "patternProperties", "minProperties", "const", "enum"}
    | {"$ref", "allOf", "anyOf", "oneOf", "if", "dependencies", "dependentSchemas"}
)
_LOOK_AROUND = re.compile(r"\(\?<?[=!]")


class SchemaError(ValueError):
    """Its message is a clause about the schema."""


def schema_text(given: str | Mapping[str, Any]) -> str:
    try:
        text = given if isinstance(given, str) else json.dumps(given, default=dict)
    except (TypeError, ValueError) as error:
        raise SchemaError(f"it is not JSON ({error})") from error
    except RecursionError:
        raise SchemaError(f"it is nested over {MAX_DEPTH} deep") from None
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise SchemaError(f"it has over {MAX_SCHEMA_CHARACTERS} characters")
    return text


def parse_schema(given: str | Mapping[str, Any]) -> Schema:
    """A copy that is within the limits of size and depth."""
    text = schema_text(given)
    try:
        parsed = json.loads(text.removeprefix("\ufeff"))
    except ValueError as error:
        raise SchemaError(f"it is not JSON ({error})") from error
    except RecursionError:
        raise SchemaError(f"it is nested over {MAX_DEPTH} deep") from None
    if not isinstance(parsed, dict):
        raise SchemaError("it must be a JSON object")
    if _depth_of(parsed) > MAX_DEPTH:
        raise SchemaError(f"it is nested over {MAX_DEPTH} deep")
    return parsed


def clean_schema(given: str | Mapping[str, Any]) -> Schema:
    """A copy that is within all the limits and refers only to itself."""
    parsed = parse_schema(given)
    references: set[str] = set()
    root: Schema = map_schemas(parsed, lambda own: _narrow(_clean(own, references, own is parsed)))
    if len(references) > MAX_REFERENCED:
        raise SchemaError(f"it refers to over {MAX_REFERENCED} definitions")
    targets = {reference: resolve(root, reference) for reference in references}
    if sum(map(_depth_of, targets.values())) > MAX_SUMMED_DEPTH:
        raise SchemaError(f"its definitions are nested over {MAX_SUMMED_DEPTH} deep in all")
    _check_has_end(targets)
    return root


def map_schemas(value: Any, change: Callable[[Schema], Schema]) -> Any:
    """Changes a schema and every schema within it."""
    if isinstance(value, list):
        return [map_schemas(item, change) for item in value]
    if not isinstance(value, dict):
        return value
    changed = dict(change(value))
    for key, item in changed.items():
        if key in _SCHEMAS_BY_NAME and isinstance(item, dict):
            changed[key] = {name: map_schemas(schema, change) for name, schema in item.items()}
        elif key not in _DATA:
            changed[key] = map_schemas(item, change)
    return changed


def close_object(schema: Schema) -> Schema:
    """An object that lists its keys takes no others, unless its schema says more about them."""
    properties, required = schema.get("properties"), schema.get("required", [])
    is_listed = (
        isinstance(properties, dict)
        and isinstance(required, list)
        and all(str(key) in properties for key in required)
        and _MAY_NEED_OTHER_KEYS.isdisjoint(schema)
    )
    return schema | {"additionalProperties": False} if is_listed else schema


def close_objects(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """Each object in it, unless some are parts of one. A faulty schema is left to be refused."""
    try:
        schema = parse_schema(given)
    except SchemaError:
        return given
    joins_objects = False

    def close(own: Schema) -> Schema:
        nonlocal joins_objects
        sources = own.keys() & {"properties", "$ref", "anyOf", "oneOf"}
        joins_objects |= len(sources) + len(listed(own, "allOf")) > 1
        return close_object(own)

    closed: Schema = map_schemas(schema, close)
    return schema if joins_objects else closed


def resolve(root: Schema, reference: str) -> Any:
    target: Any = root
    try:
        for step in unquote(reference).split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            target = target[int(name) if isinstance(target, list) else name]
    except (LookupError, TypeError, ValueError):
        raise SchemaError(f"the $ref {reprlib.repr(reference)} points at nothing") from None
    return target


def _depth_of(value: Any) -> int:
    depth, items = 0, [value]
    while level := [item for item in items if isinstance(item, dict | list)]:
        depth += 1
        items = [item for own in level for item in (own.values() if isinstance(own, dict) else own)]
    return depth


def _clean(schema: Schema, references: set[str], is_root: bool) -> Schema:
    if (reference := schema.get("$ref")) is not None:
        if not isinstance(reference, str) or not f"{reference}/".startswith("#/"):
            raise SchemaError(
                f"the $ref {reprlib.repr(reference)} is not a pointer into the schema, and nothing "
                "is ever fetched. Put the definition under $defs"
            )
        references.add(reference)
    if "$id" in schema and not is_root and '"$ref"' in json.dumps(schema):
        raise SchemaError("a $ref within a nested $id is not supported")
    if any(len(listed(schema, key)) > MAX_PROPERTIES for key in ("properties", "required")):
        raise SchemaError(f"an object has over {MAX_PROPERTIES} properties")
    patterns = [schema.get("pattern"), *listed(schema, "patternProperties")]
    if any(len(str(pattern)) > MAX_REGEX_CHARACTERS for pattern in patterns):
        raise SchemaError(f"a pattern has over {MAX_REGEX_CHARACTERS} characters")
    fewest = schema.get("minProperties")
    if isinstance(fewest, int | float) and fewest > max(len(listed(schema, "required")), 1):
        # A grammar cannot keep a key from coming twice.
        raise SchemaError("minProperties cannot be enforced. List the properties in required")
    return {
        key: value
        for key, value in schema.items()
        if key not in _LEFT_OUT
        and value not in _VACUOUS.get(key, ())
        and (key != "format" or value in _ENFORCED_FORMATS)
    }


def _narrow(schema: Schema) -> Schema:
    """Gives up values that llguidance cannot write, and that a reply can do without."""
    narrowed = dict(schema)
    if admits_nothing(schema):
        del narrowed["not"]
        narrowed["enum"] = []
    for key, sign in _SIGN_OF_BOUND.items():
        if isinstance(bound := schema.get(key), int | float) and sign * bound > _MAX_BOUND:
            narrowed[key] = sign * _MAX_BOUND
    # Such as a decimal, given as a number or as a string.
    if isinstance(choices := schema.get("anyOf"), list):
        narrowed["anyOf"] = [choice for choice in choices if not _looks_around(choice)] or choices
    return narrowed


def admits_nothing(schema: Schema) -> bool:
    """zod writes `never` and `undefined` so, also as one choice of an optional value."""
    return schema.get("not") is True or schema.get("not") == {}


def _looks_around(schema: Any) -> bool:
    return isinstance(schema, dict) and bool(_LOOK_AROUND.search(str(schema.get("pattern"))))


def _check_has_end(targets: Mapping[str, Any]) -> None:
    """Refuses a recursion that no finite value satisfies, since llguidance would follow it."""
    finite: set[str] = set()

    def has_end(schema: Any) -> bool:
        if not isinstance(schema, dict):
            return schema is not False
        choices = (listed(schema, key) or [True] for key in ("anyOf", "oneOf"))
        types = listed(schema, "type") or [schema.get("type")]
        return (
            (schema.get("$ref") is None or schema["$ref"] in finite)
            and all(map(has_end, listed(schema, "allOf")))
            and all(any(map(has_end, choice)) for choice in choices)
            and any(all(map(has_end, _required_parts(schema, type))) for type in types)
        )

    while found := {ref for ref in targets.keys() - finite if has_end(targets[ref])}:
        finite |= found
    if endless := targets.keys() - finite:
        raise SchemaError(
            f"it is unsatisfiable, as no finite value fits the $ref {reprlib.repr(min(endless))}"
        )


def _required_parts(schema: Schema, type: Any) -> list[Any]:
    """The schemas of what every value of that type must hold."""
    if type == "array" and isinstance(fewest := schema.get("minItems"), int | float):
        parts = [*listed(schema, "prefixItems"), schema.get("items")]
        return [part for index, part in enumerate(parts) if index < fewest]
    if type != "object":
        return []
    properties = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
    others = None if "patternProperties" in schema else schema.get("additionalProperties")
    parts = [properties.get(str(key), others) for key in listed(schema, "required")]
    return [others] if schema.get("minProperties") and not properties else parts


def listed(schema: Schema, key: str) -> list[Any]:
    """Empty where the value is malformed, which llguidance reports."""
    value = schema.get(key)
    return list(value) if isinstance(value, list | dict) else []
