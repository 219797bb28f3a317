"""The grammar of a structured answer: JSON, a regex, a choice, or the user's own grammar."""

import re

from tokenmill.errors import InvalidRequestError
from tokenmill.request import StructuredOutputsParams
from tokenmill.text.lark import (
    Lark,
    checked_json_of,
    either,
    find_expression_fault,
    find_fault,
    quote,
    regex,
)
from tokenmill.text.schemas import SchemaError, clean_schema

FIELD = "structured_outputs"
# llguidance compiles by recursion, and some 3,000 levels overflow its stack.
_MAX_RULES_AND_GROUPS = 1000
_MAX_OPTIONALS = 4096  # a long run of them is very slow to compile
_LARK_START = re.compile(r"^[ \t]*[?!]?start[ \t]*:(?!:)", re.MULTILINE)
# Strings, regexes and comments; or else what can open a level.
_LARK_TOKEN = re.compile(r'"(?:\\.|[^"\\\n])*"?|(?:#|//).*|/(?:\\.|[^/\\])*/?|([:(\[])')


def answer_grammar(form: StructuredOutputsParams, lark: Lark) -> str:
    if form.regex is not None:
        if fault := find_expression_fault(regex(form.regex)):
            raise InvalidRequestError(f"The regex does not compile: {fault}", FIELD)
        return lark.terminal(regex(form.regex))
    if form.choice is not None:
        return lark.terminal(either(map(quote, form.choice)))
    if form.grammar is not None:
        return lark.rule(f"%lark {{\n{_check_grammar(form.grammar)}\n}}")
    try:
        schema = clean_schema({"type": "object"} if form.json is None else form.json)
        return lark.rule(checked_json_of(schema, form.whitespace_pattern))
    except SchemaError as error:
        raise InvalidRequestError(f"The JSON schema cannot be used: {error}.", FIELD) from error


def _check_grammar(given: str) -> str:
    """As Lark. It must compile alone, so that it cannot reach out of the braces around it."""
    grammar = given.removeprefix("\ufeff").replace("\r\n", "\n")
    if not _LARK_START.search(grammar):
        _check_count(grammar.count("::="), _MAX_RULES_AND_GROUPS, "rules and groups")
        grammar = _convert_gbnf(grammar)
    num_levels = sum(map(bool, _LARK_TOKEN.findall(grammar)))
    _check_count(num_levels, _MAX_RULES_AND_GROUPS, "rules and groups")
    _check_count(grammar.count("?") + grammar.count("*"), _MAX_OPTIONALS, "optional parts")
    if fault := find_fault(grammar):
        raise InvalidRequestError(f"The grammar does not compile: {fault}", FIELD)
    return grammar


def _convert_gbnf(grammar: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    try:
        return str(gbnf_to_lark(grammar))
    except Exception as error:  # the converter raises nothing narrower
        raise InvalidRequestError(
            f"The grammar is neither Lark with a rule `start` nor GBNF with a rule `root`: {error}",
            FIELD,
        ) from error


def _check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise InvalidRequestError(f"The grammar has over {limit} {what}. Simplify it.", FIELD)
