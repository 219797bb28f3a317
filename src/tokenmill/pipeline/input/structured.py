"""The grammar of a structured answer: JSON, a regex, a choice, or the user's own grammar."""

import math
import re
from dataclasses import replace

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.sampling_params import StructuredOutputsParams
from tokenmill.pipeline.lark import (
    Lark,
    checked_json_of,
    either,
    find_expression_fault,
    quote,
    regex,
)
from tokenmill.pipeline.regexes import max_forced_characters
from tokenmill.pipeline.schemas import (
    Schema,
    SchemaError,
    clean_schema,
    listed,
    map_schemas,
    schema_text,
)
from tokenmill.pipeline.user_grammars import checked_lark

FIELD = "structured_outputs"
# llguidance works out all of a forced text anew for each token. So where one can be longer than
# this, it only masks, and the model chooses how to split the text into tokens.
_MAX_FORCED_CHARACTERS = 1024
_BLANK = r"[ \t\r\n]|\\[ nrst]|\\x(20|0[9aAdD])"
_ONLY_BLANKS = re.compile(rf"({_BLANK}|\[({_BLANK})+\]|\(\?:|[()|?*+]|\{{[\d,]+\}})*+")


def with_schema_as_text(form: StructuredOutputsParams) -> StructuredOutputsParams:
    try:
        return form if form.json is None else replace(form, json=schema_text(form.json))
    except SchemaError as error:
        raise _refusal("JSON schema", f"cannot be used: {error}") from error


def answer_grammar(form: StructuredOutputsParams, lark: Lark) -> tuple[str, bool]:
    """And whether any text that it forces is short."""
    if form.regex is not None:
        if fault := find_expression_fault(regex(form.regex)):
            raise _refusal("regex", f"does not compile: {fault}")
        is_short = max_forced_characters(form.regex) <= _MAX_FORCED_CHARACTERS
        return lark.terminal(regex(form.regex)), is_short
    if form.choice is not None:
        is_short = max(map(len, form.choice)) <= _MAX_FORCED_CHARACTERS
        return lark.terminal(either(map(quote, form.choice))), is_short
    if form.grammar is not None:  # a few rules, each using the next twice, can force gigabytes
        try:
            return lark.rule(f"%lark {{\n{checked_lark(form.grammar)}\n}}"), False
        except SchemaError as error:
            raise _refusal("grammar", str(error)) from error
    whitespace = _check_whitespace(form.whitespace_pattern)
    try:
        schema = clean_schema({"type": "object"} if form.json is None else form.json)
        rule = lark.rule(checked_json_of(schema, whitespace))
    except SchemaError as error:
        raise _refusal("JSON schema", f"cannot be used: {error}") from error
    return rule, _max_forced_in_json(schema, whitespace) <= _MAX_FORCED_CHARACTERS


def _max_forced_in_json(root: Schema, whitespace: str | None) -> float:
    """Our own whitespace leaves a choice after every token. A user's may leave none."""
    lengths: list[float] = [0]
    num_repeats = 1.0

    def measure(schema: Schema) -> Schema:
        nonlocal num_repeats
        patterns = [schema.get("pattern", ""), *listed(schema, "patternProperties")]
        texts = [*listed(schema, "properties"), *listed(schema, "required"), schema.get("const")]
        longest = max(listed(schema, "enum"), key=lambda value: len(str(value)), default="")
        lengths.extend(len(str(text)) for text in [*texts, longest])
        lengths.extend(max_forced_characters(str(pattern)) for pattern in patterns)
        lengths.append(_count(schema, "minLength"))
        num_repeats *= math.inf if "$ref" in schema else max(_count(schema, "minItems"), 1)
        return schema

    map_schemas(root, measure)
    if whitespace is None or max(lengths) > _MAX_FORCED_CHARACTERS:
        return max(lengths)
    return (
        sum(lengths) + len(lengths) * min(max_forced_characters(whitespace) + 1, 2**63)
    ) * num_repeats


def _count(schema: Schema, keyword: str) -> float:
    count = schema.get(keyword)
    return min(count, 2**63) if isinstance(count, int | float) else 0


def _refusal(what: str, clause: str) -> InvalidRequestError:
    return InvalidRequestError(f"The {what} in {FIELD} {clause}.", FIELD)


def _check_whitespace(given: str | None) -> str | None:
    """Anything but JSON's own four blanks would make the reply invalid."""
    if given is None:
        return None
    if not _ONLY_BLANKS.fullmatch(given):
        raise _refusal("whitespace pattern", "may match only spaces, tabs and line breaks")
    pattern = given.replace(r"\s", r"[ \t\r\n]")
    if fault := find_expression_fault(regex(pattern)):
        raise _refusal("whitespace pattern", f"does not compile: {fault}")
    return pattern
