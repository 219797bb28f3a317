"""Random JSON schemas, each of which can be satisfied."""

import random

_LEAVES = [
    {"type": "string"},
    {"type": "string", "minLength": 2, "maxLength": 5},
    {"type": "string", "pattern": "^[a-c]{2}-[0-9]$"},
    {"type": "string", "pattern": "x/", "maxLength": 4},
    {"type": "string", "enum": ["red", "12", 'say "é"', "it's", "null"]},
    {"enum": ["auto", 3, None, True]},
    {"const": "fixed"},
    {"type": "integer"},
    {"type": "integer", "minimum": -5, "exclusiveMaximum": 40, "multipleOf": 5},
    {"type": "number", "minimum": 0, "maximum": 1},
    {"type": "boolean"},
    {"type": "null"},
    {"type": ["string", "null"], "maxLength": 6},
    {"type": ["string", "integer"], "maxLength": 3, "minimum": 10},
    {"$ref": "#/$defs/chain"},
]
_CHAIN = {
    "type": "object",
    "properties": {"next": {"anyOf": [{"$ref": "#/$defs/chain"}, {"type": "null"}]}},
    "required": ["next"],
    "additionalProperties": False,
}


def random_schema(seed):
    """Of an object."""
    return _object(random.Random(seed), depth=2) | {"$defs": {"chain": _CHAIN}}


def _object(rng, depth):
    keys = rng.sample(["a", "ab", "Name", "type", "two words", "größe"], rng.randint(1, 3))
    return {
        "type": "object",
        "properties": {key: _value(rng, depth - 1) for key in keys},
        "required": [key for key in keys if rng.random() < 0.7],
        "additionalProperties": False,
    }


def _value(rng, depth):
    kind = rng.choice(["leaf", "leaf", "object", "array", "tuple", "anyOf"]) if depth else "leaf"
    if kind == "object":
        return _object(rng, depth + 1) if rng.random() < 0.3 else _object(rng, 1)
    if kind == "array":
        fewest = rng.randint(0, 2)
        bounds = {"minItems": fewest, "maxItems": fewest + rng.randint(0, 2)}
        return {"type": "array", "items": _value(rng, depth - 1), **bounds}
    if kind == "tuple":
        return {"type": "array", "prefixItems": rng.sample(_LEAVES, 2), "items": False}
    if kind == "anyOf":
        return {"anyOf": [_value(rng, depth), _value(rng, depth - 1)]}
    return rng.choice(_LEAVES)
