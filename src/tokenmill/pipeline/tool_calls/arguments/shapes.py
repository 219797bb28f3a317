"""Takes a schema apart, for the syntaxes that llguidance's JSON compiler cannot write.

A shape is a schema with one type, only that type's keywords, and no `$ref` or `anyOf` on top.
A grammar may allow less than a schema does, such as one order of keys, but never more.
"""

from collections.abc import Iterator
from typing import Any

from tokenmill.pipeline.schemas import Schema, SchemaError, map_schemas, resolve

_MAX_SHAPES = 256
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_KEYWORDS = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": _BOUNDS,
    "integer": _BOUNDS,
    "boolean": (),
    "null": (),
    "array": ("items", "prefixItems", "additionalItems", "minItems", "maxItems"),
    "object": (
        *("properties", "required", "additionalProperties", "patternProperties"),
        *("minProperties", "maxProperties"),
    ),
}
_CLASSES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "number": (int, float),
    "integer": (int,),
    "boolean": (bool,),
    "null": (type(None),),
    "array": (list,),
    "object": (dict,),
}
# Each of these changes what the others of its type mean.
_INTERLOCKED = frozenset(
    {"items", "prefixItems", "additionalItems"}
    | {"properties", "additionalProperties", "patternProperties"}
)


def unsupported(what: str) -> SchemaError:
    return SchemaError(f"this model writes arguments in a syntax that cannot enforce {what}")


class Shapes:
    """`root` is well formed, as llguidance has compiled it."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._referenced: dict[str, list[Schema]] = {}

    def of(self, schema: Schema | bool) -> list[Schema]:
        """A value fits the schema if it fits one of these."""
        if not isinstance(schema, dict):
            return self.of({}) if schema else []
        groups = [self.of(part) for part in schema.get("allOf", ())]
        for key in schema.keys() & {"anyOf", "oneOf"}:  # llguidance allows only a disjoint oneOf
            groups.append([shape for part in schema[key] for shape in self.of(part)])
        if "$ref" in schema:
            groups.append(self._of_reference(schema["$ref"]))
        shapes = list(_split_by_type(schema))
        for group in groups:
            shapes = [both for a in shapes for b in group if (both := _intersect(a, b))]
            if len(shapes) > _MAX_SHAPES:
                raise unsupported(f"over {_MAX_SHAPES} alternatives")
        return shapes

    def standalone(self, shape: Schema) -> Schema:
        """With the root, if it refers to that."""
        is_referring = False

        def redirect(schema: Schema) -> Schema:
            nonlocal is_referring
            if "$ref" not in schema:
                return schema
            is_referring = True
            return schema | {"$ref": f"#/$defs/root{schema['$ref'][1:]}"}

        moved: Schema = map_schemas(shape, redirect)
        if is_referring:
            moved["$defs"] = {"root": map_schemas(self._root, redirect)}
        return moved

    def _of_reference(self, reference: str) -> list[Schema]:
        if reference not in self._referenced:
            self._referenced[reference] = []  # for a choice that includes itself
            self._referenced[reference] = self.of(resolve(self._root, reference))
        return self._referenced[reference]


def members(shape: Schema) -> dict[str, Schema | bool]:
    """An object's named properties."""
    for key in shape.keys() & {"patternProperties", "minProperties", "maxProperties", "enum"}:
        raise unsupported(f"{key} on an object")
    properties, others = shape.get("properties", {}), shape.get("additionalProperties", True)
    return {key: properties.get(key, others) for key in [*properties, *shape.get("required", ())]}


def _split_by_type(schema: Schema) -> Iterator[Schema]:
    types = schema.get("type", [name for name in _KEYWORDS if name != "integer"])
    listed: list[list[Any]] = [schema["enum"]] if "enum" in schema else []
    listed += [[schema["const"]]] if "const" in schema else []
    for name in [types] if isinstance(types, str) else types:
        shape: Schema | None = {"type": name} | {
            k: schema[k] for k in _KEYWORDS[name] if k in schema
        }
        for values in listed:
            shape = shape and _intersect(shape, {"type": name, "enum": values})
        if shape:
            yield shape


def _intersect(first: Schema, second: Schema) -> Schema | None:
    types = {first["type"], second["type"]}
    if len(types) > 1 and types != {"integer", "number"}:
        return None
    both = first | second | {"type": min(types)}
    clashes = {key for key in first.keys() & second.keys() if first[key] != second[key]}
    if first.keys() & _INTERLOCKED and second.keys() & _INTERLOCKED:
        clashes |= first.keys() & _INTERLOCKED
    for key in clashes - {"type", "enum", "required"}:
        raise unsupported(f"{key} from two schemas at once")
    if "required" in clashes:
        both["required"] = first["required"] + second["required"]
    if "enum" in both:
        allowed = set(map(repr, first.get("enum") or both["enum"]))
        classes = _CLASSES[both["type"]]
        both["enum"] = [v for v in both["enum"] if type(v) in classes and repr(v) in allowed]
    return both if both.get("enum", True) else None
