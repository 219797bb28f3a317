"""Pieces of grammar that the syntaxes other than JSON share."""

import contextlib
import re
from collections.abc import Iterator, Sequence

from tokenmill.text.lark import ANY_TEXT, checked_json_of, either, quote, regex
from tokenmill.text.schemas import Schema, SchemaError
from tokenmill.text.tools.arguments.shapes import Shapes

FREE_KEY = r"/[a-zA-Z_][a-zA-Z0-9_]{0,63}/"  # of an object that names no properties
# Templates write these as JSON does, or as Python does.
JSON_OF_WORD = {
    **{"true": "true", "false": "false", "null": "null"},
    **{"True": "true", "False": "false", "None": "null"},
}


@contextlib.contextmanager
def shapes_of(parameters: Schema) -> Iterator[Shapes]:
    """Has llguidance judge the schema first, as it would for JSON."""
    checked_json_of(parameters)
    try:
        yield Shapes(parameters)
    except RecursionError:
        raise SchemaError("its references are nested too deeply") from None


def words_of(shape: Schema) -> list[str]:
    """The spellings of a null or a boolean."""
    values = [None] if shape["type"] == "null" else shape.get("enum", [True, False])
    return [word for value in values for word in (str(value), JSON_OF_WORD[str(value)])]


def raw_string(shape: Schema) -> str:
    """A terminal's expression for a string's own characters. `format` is left to the model."""
    terms = []
    if "enum" in shape:
        terms.append(either(map(quote, shape["enum"])))
    if "minLength" in shape or "maxLength" in shape:
        most = int(shape["maxLength"]) if "maxLength" in shape else ""
        terms.append(f"/(?s:.{{{int(shape.get('minLength', 0))},{most}}})/")
    if pattern := shape.get("pattern"):
        # A pattern may match anywhere, except on a side where it has an anchor.
        before = "" if re.search(r"(?<!\[)\^|\\A", pattern) else ANY_TEXT
        after = "" if re.search(r"\$|\\z", pattern) else ANY_TEXT
        terms.append(f"({before} {regex(pattern)} {after})")
    return f"({' & '.join(terms) or ANY_TEXT})"


def in_order(items: Sequence[tuple[str, bool]], separator: str) -> str:
    """Each item is a rule, and whether it is required."""
    later = [f"({separator} {rule}){'' if is_required else '?'}" for rule, is_required in items]
    if not separator:
        return f"({' '.join(later)})" if later else '""'
    ways = []
    for index, (rule, is_required) in enumerate(items):
        ways.append(" ".join([rule, *later[index + 1 :]]))
        if is_required:
            return either(ways)
    return either([*ways, '""'])
