"""The grammar of a structured answer: JSON, a regex, a choice, or the user's own grammar."""

import re

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.sampling_params import StructuredOutputsParams
from tokenmill.pipeline.lark import (
    Lark,
    checked_json_of,
    either,
    find_expression_fault,
    find_fault,
    quote,
    regex,
)
from tokenmill.pipeline.schemas import SchemaError, clean_schema

FIELD = "structured_outputs"
# llguidance compiles by recursion, and some 3,000 levels overflow its stack.
_MAX_RULES_AND_GROUPS = 1000
_MAX_OPTIONALS = 4096  # a long run of them is very slow to compile
_LARK_START = re.compile(r"^[ \t]*[?!]?start[ \t]*:(?!:)", re.MULTILINE)
# Strings, regexes and comments; or else what can open a level.
_LARK_TOKEN = re.compile(r'"(?:\\.|[^"\\\n])*"?|(?:#|//).*|/(?:\\.|[^/\\])*/?|([:(\[])')
_BLANK = r"[ \t\r\n]|\\[ nrst]|\\x(20|0[9aAdD])"
_ONLY_BLANKS = re.compile(rf"({_BLANK}|\[({_BLANK})+\]|\(\?:|[()|?*+]|\{{[\d,]+\}})*+")


def answer_grammar(form: StructuredOutputsParams, lark: Lark) -> str:
    if form.regex is not None:
        if fault := find_expression_fault(regex(form.regex)):
            raise _refusal("regex", f"does not compile: {fault}")
        return lark.terminal(regex(form.regex))
    if form.choice is not None:
        return lark.terminal(either(map(quote, form.choice)))
    if form.grammar is not None:
        return lark.rule(f"%lark {{\n{_check_grammar(form.grammar)}\n}}")
    whitespace = _check_whitespace(form.whitespace_pattern)
    try:
        schema = clean_schema({"type": "object"} if form.json is None else form.json)
        return lark.rule(checked_json_of(schema, whitespace))
    except SchemaError as error:
        raise _refusal("JSON schema", f"cannot be used: {error}") from error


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
        raise _refusal("grammar", f"does not compile: {fault}")
    return grammar


def _convert_gbnf(grammar: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    try:
        return str(gbnf_to_lark(grammar))
    except Exception as error:  # the converter raises nothing narrower
        raise _refusal(
            "grammar", f"is neither Lark with a rule `start` nor GBNF with a rule `root`: {error}"
        ) from error


def _check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise _refusal("grammar", f"has over {limit} {what}. Simplify it")
