"""Checks a user's Lark or GBNF grammar before it joins ours."""

import re

from tokenmill.pipeline.lark import find_fault
from tokenmill.pipeline.schemas import SchemaError

# llguidance compiles by recursion, and some 3,000 levels overflow its stack.
_MAX_RULES_AND_GROUPS = 1000
_MAX_OPTIONALS = 4096  # a long run of them is very slow to compile
_LARK_START = re.compile(r"^[ \t]*[?!]?start[ \t]*:(?!:)", re.MULTILINE)
# Strings, regexes, comments and the parameters of rules; or else what can open a level.
_LARK_TOKEN = re.compile(
    r'"(?:\\.|[^"\\\n])*"?|(?:#|//).*|/(?:\\.|[^/\\])*/?'
    r"|::(?:set_bit\(\d+\))?|%if (?:not\()?\w+\([\[\d:\]]+\)|([:(\[])"
)


def checked_lark(given: str) -> str:
    """It must compile alone, so that it cannot reach out of the braces around it."""
    grammar = given.removeprefix("\ufeff").replace("\r\n", "\n")
    if not _LARK_START.search(grammar):
        _check_count(grammar.count("::="), _MAX_RULES_AND_GROUPS, "rules and groups")
        grammar = _convert_gbnf(grammar)
    num_levels = sum(map(bool, _LARK_TOKEN.findall(grammar)))
    _check_count(num_levels, _MAX_RULES_AND_GROUPS, "rules and groups")
    _check_count(grammar.count("?") + grammar.count("*"), _MAX_OPTIONALS, "optional parts")
    if fault := find_fault(grammar):
        raise SchemaError(f"does not compile: {fault}")
    return grammar


def _convert_gbnf(grammar: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    try:
        return str(gbnf_to_lark(grammar))
    except Exception as error:  # the converter raises nothing narrower
        raise SchemaError(
            f"is neither Lark with a rule `start` nor GBNF with a rule `root`: {error}"
        ) from error


def _check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise SchemaError(f"has over {limit} {what}. Simplify it")
