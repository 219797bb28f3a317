"""Pieces of grammar that the syntaxes other than JSON share."""

import contextlib
import re
from collections.abc import Iterator

from tokenmill.pipeline.lark import ANY_TEXT, checked_json_of, either, quote, regex
from tokenmill.pipeline.schemas import Schema, SchemaError
from tokenmill.pipeline.tool_calls.arguments.shapes import Shapes

FREE_KEY = r"/[-.$@a-zA-Z0-9_]{1,64}/"  # of an object that names no properties
# Templates write these as JSON does, or as Python does.
JSON_OF_WORD = {
    **{"true": "true", "false": "false", "null": "null"},
    **{"True": "true", "False": "false", "None": "null"},
}
_DATE = (
    r"[1-9]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|(19|2\d)(0[48]|[2468][048]|[13579][26])-02-29|2000-02-29"
)
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[-+]([01]\d|2[0-3]):[0-5]\d)"
# The others are left to the model.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "uuid": "(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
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
    """A terminal's expression for a string's own characters."""
    terms = []
    if "enum" in shape:
        terms.append(either(map(quote, shape["enum"])))
    if "minLength" in shape or "maxLength" in shape:
        most = int(shape["maxLength"]) if "maxLength" in shape else ""
        terms.append(f"/(?s:.{{{int(shape.get('minLength', 0))},{most}}})/")
    if shape.get("format") in _FORMATS:
        terms.append(regex(_FORMATS[shape["format"]]))
    if pattern := shape.get("pattern"):
        # A pattern may match anywhere, except on a side where it has an anchor.
        before = "" if re.search(r"(?<!\[)\^|\\A", pattern) else ANY_TEXT
        after = "" if re.search(r"\$|\\z", pattern) else ANY_TEXT
        terms.append(f"({before} {regex(pattern)} {after})")
    return f"({' & '.join(terms) or ANY_TEXT})"
