r"""Writes a custom tool's grammar anew, for its place inside a string.

llguidance's lexer never goes back, so `.*` would swallow the backslash of a `\n` that follows it.
A grammar without recursion therefore becomes a single terminal.
"""

import graphlib
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from tokenmill.core.request import ToolGrammar
from tokenmill.core.sampling_params import MAX_GRAMMAR_CHARACTERS
from tokenmill.pipeline.lark import Lark, find_expression_fault, regex, without
from tokenmill.pipeline.regexes import atoms_of, first_bytes
from tokenmill.pipeline.schemas import SchemaError
from tokenmill.pipeline.tool_calls.arguments.strings import Quoting, in_regex
from tokenmill.pipeline.user_grammars import checked_lark

_STRING = r'"(?:\\.|[^"\\\n])*"'
_TOKEN = re.compile(
    rf"(?P<skipped>(?:#|//).*|->[ \t]*[-\w]+|\n(?=\s*\|)|[ \t\r]+)|(?P<newline>\n)"
    rf"|(?P<range>{_STRING}\s*\.\.\s*{_STRING})|(?P<string>{_STRING}i?)"
    r"|(?P<regex>/(?:\\.|[^/\\])+/[imsux]*)|(?P<head>[?!]?[-\w]+[ \t]*:(?!:)|%ignore)"
    r"|(?P<repeat>[*+?]|~\s*\d+(?:\s*\.\.\s*\d+)?|\{[\d,\s]+\})|(?P<sign>[|()\[\]])"
    r"|(?P<import>%import.*)|(?P<name>[-\w]+)|(?P<other>.)"
)
_DECIMAL = r"([0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = rf"([0-9]+[eE][-+]?[0-9]+|{_DECIMAL}([eE][-+]?[0-9]+)?)"
_UNSIGNED = {"INT": "[0-9]+", "FLOAT": _FLOAT, "NUMBER": f"({_FLOAT}|[0-9]+)"}
# What `%import common` offers.
_COMMON = {
    **_UNSIGNED,
    **{f"SIGNED_{name}": f"[-+]?{pattern}" for name, pattern in _UNSIGNED.items()},
    **{"DIGIT": "[0-9]", "HEXDIGIT": "[0-9a-fA-F]", "DECIMAL": _DECIMAL},
    **{"LCASE_LETTER": "[a-z]", "UCASE_LETTER": "[A-Z]", "LETTER": "[a-zA-Z]"},
    **{"WORD": "[a-zA-Z]+", "CNAME": "[_a-zA-Z][_a-zA-Z0-9]*"},
    **{"WS_INLINE": r"[ \t]+", "WS": r"[ \t\f\r\n]+", "ESCAPED_STRING": r'"([^"\\]|\\.)*"'},
    **{"CR": r"\r", "LF": r"\n", "NEWLINE": r"(\r?\n)+"},
    **{"SH_COMMENT": "#.*", "SQL_COMMENT": "--.*", "CPP_COMMENT": r"\/\/.*"},
    "C_COMMENT": r"\/\*([^*]|\*+[^*\/])*\*+\/",
}
_IGNORED = "%ignore"


class _Token(NamedTuple):
    kind: str  # "regex", "name", "repeat" or "sign"
    text: str


class CustomInput(NamedTuple):
    expression: str
    is_terminal: bool


def custom_input(grammar: ToolGrammar, quoting: Quoting, closing: str, lark: Lark) -> CustomInput:
    """What stands in the string, which `closing` ends. Raises SchemaError."""
    if len(grammar.definition) > MAX_GRAMMAR_CHARACTERS:
        raise SchemaError(f"has over {MAX_GRAMMAR_CHARACTERS} characters")
    if grammar.syntax == "regex":
        if fault := find_expression_fault(regex(grammar.definition)):
            raise SchemaError(f"does not compile: {fault}")
        return CustomInput(lark.terminal(quoting.regex(regex(grammar.definition)[1:-1])), True)

    definitions = _parse(checked_lark(grammar.definition))
    uses = {
        name: [token.text for token in body if token.kind == "name"]
        for name, body in definitions.items()
    }
    if unknown := {name for names in uses.values() for name in names} - uses.keys():
        raise SchemaError(f"does not define {min(unknown)}")
    try:
        graphlib.TopologicalSorter(uses).prepare()
        is_terminal = True
    except graphlib.CycleError:
        _check_lexemes(definitions, quoting, closing)
        is_terminal = False

    names = {name: lark.reserve(is_terminal or not _is_rule(name)) for name in definitions}
    gap = f"{names[_IGNORED]}*" if _IGNORED in names else ""
    for name, body in definitions.items():
        words = []
        for token in body:
            word = names[token.text] if token.kind == "name" else token.text
            word = quoting.regex(word) if token.kind == "regex" else word
            if _is_rule(name) and _is_lexeme(token):
                if not (is_terminal or quoting.letters):
                    word = lark.terminal(without([closing], word))
                word = f"({gap} {word})" if gap else word
            words.append(word)
        lark.define(names[name], " ".join(words) or '""')
    whole = f"{names['start']} {gap}"
    return CustomInput(lark.terminal(whole) if is_terminal else lark.rule(whole), is_terminal)


def _is_rule(name: str) -> bool:
    return name != name.upper() and name != _IGNORED


def _is_lexeme(token: _Token) -> bool:
    return token.kind == "regex" or (token.kind == "name" and not _is_rule(token.text))


def _parse(grammar: str) -> dict[str, list[_Token]]:
    definitions: dict[str, list[_Token]] = {}
    body: list[_Token] = []
    for token in _TOKEN.finditer(grammar):
        kind, text = str(token.lastgroup), token[0]
        if kind == "head":
            body = definitions.setdefault(re.split(r"[:\s]", text.lstrip("?!"))[0], [])
            body += [_Token("sign", "|")] * bool(body)  # a further %ignore
        elif kind == "import":
            definitions |= dict(_imports(text))
        elif kind == "other":
            raise SchemaError(f"uses {text!r}, which cannot be enforced in a call")
        elif kind in ("string", "range", "regex"):
            body.append(_Token("regex", _regex_of(kind, text)))
        elif kind not in ("skipped", "newline"):
            body.append(_Token(kind, text))
    return definitions


def _imports(line: str) -> Iterator[tuple[str, list[_Token]]]:
    code = re.split("#|//", line)[0]
    for name, alias in re.findall(r"\b([A-Z_]+)\b(?:\s*->\s*([-\w]+))?", code):
        if name in _COMMON:
            yield alias or name, [_Token("regex", _COMMON[name])]


def _regex_of(kind: str, text: str) -> str:
    if kind == "regex":
        pattern, _, flags = text[1:].rpartition("/")
        pattern = pattern.replace("\n", r"\n")
        return f"(?{flags}){pattern}" if flags else pattern
    try:
        strings = [
            in_regex(json.loads(re.sub(r"\\(.)", _as_json_escape, string), strict=False))
            for string in re.findall(_STRING, text)
        ]
    except ValueError as error:
        raise SchemaError(f"has a string that cannot be read ({error})") from error
    if kind == "range":
        return f"[{'-'.join(strings)}]"
    return f"(?i){strings[0]}" if text.endswith("i") else strings[0] or "(?:)"


def _as_json_escape(escape: re.Match[str]) -> str:
    return r"\u00" if escape[1] == "x" else escape[0]


def _check_lexemes(definitions: dict[str, list[_Token]], quoting: Quoting, closing: str) -> None:
    """Refuses a terminal that could go on into the start of another's escape, or of `closing`."""
    signs = set(quoting.must_escape.encode() or closing.encode()[:1])
    used, endless = set[int](), list[set[int]]()
    for name, body in definitions.items():
        for token, following in zip(body, [*body[1:], None], strict=True):
            if token.kind != "regex":
                continue
            atoms = atoms_of(token.text)
            taken = signs & {byte for atom in atoms for byte in first_bytes(f"/{atom}/")}
            is_repeated = not _is_rule(name) and following and following.kind == "repeat"
            if taken and (is_repeated or re.search(r"(?<!\\)[*+}]\)*$", token.text)):
                endless.append(taken)
            elif atoms:
                used |= signs & set(first_bytes(f"/{atoms[0]}/"))
    if any(used - taken or not quoting.letters for taken in endless):
        raise SchemaError("is recursive, and has a terminal whose end cannot be told in a call")
