"""Writes a grammar in llguidance's Lark syntax. Whatever a user wrote enters it quoted.

llguidance's lexer is greedy and never goes back. So free text and the marker that ends it are one
terminal: as two, the text would swallow the start of the marker.
"""

import functools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tokenmill.pipeline.schemas import SchemaError
from tokenmill.pipeline.special_tokens import SpecialTokens

ANY_TEXT = "/(?s:.*)/"
MAX_UNORDERED = 64  # the bits of a rule's parameter
# A space, or a line break and an indent. Without a bound, a reply can run away in whitespace.
_JSON_WHITESPACE = r" |\n[ \t]{0,40}"
_MAX_FAULT_CHARACTERS = 300


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex(pattern: str) -> str:
    import llguidance

    return f"/{llguidance.regex_to_lark(pattern, 'dw')}/"


def either(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(alternatives)})"


def without(markers: Iterable[str], text: str = ANY_TEXT) -> str:
    """Those of the texts that hold none of the markers."""
    quoted = list(map(quote, markers))
    return f"({text} & ~({ANY_TEXT} {either(quoted)} {ANY_TEXT}))" if quoted else text


def json_of(schema: Mapping[str, Any], whitespace: str | None = None) -> str:
    pattern = _JSON_WHITESPACE if whitespace is None else whitespace
    options = {"whitespace_pattern": pattern} if pattern else {"whitespace_flexible": False}
    return f"%json {json.dumps({**schema, 'x-guidance': options})}"


def checked_json_of(schema: Mapping[str, Any], whitespace: str | None = None) -> str:
    """Compiled alone, so that a fault can be traced to its schema."""
    expression = json_of(schema, whitespace)
    if fault := find_expression_fault(expression):
        raise SchemaError(fault.removeprefix("failed to compile JSON schema: "))
    return expression


def find_expression_fault(expression: str) -> str:
    """Without a position, which would be one in a grammar that the user never saw."""
    return re.sub(r"^(at )?\d+\(\d+\): ", "", find_fault(f"start: {expression}"))


@functools.lru_cache(maxsize=256)
def find_fault(grammar: str) -> str:
    """Why llguidance cannot compile it, if it cannot, without the lines that quote the source."""
    import llguidance

    first, *others = llguidance.LLMatcher.validate_grammar(grammar).split("\n")
    causes = [line.removeprefix("error:") for line in others if line.startswith("error:")]
    return first[:_MAX_FAULT_CHARACTERS] + "".join(causes[:1])


class Lark:
    """Its methods take expressions and return expressions."""

    def __init__(self, specials: SpecialTokens) -> None:
        self._specials = specials
        self._names: dict[tuple[str, str], str] = {}
        self._definitions: dict[str, str] = {}
        self._parameterized: set[str] = set()

    def rule(self, body: str) -> str:
        return self._name("r", body)

    def terminal(self, body: str) -> str:
        return self._name("T", body)

    def reserve(self) -> str:
        """The name of a rule that may refer to itself. `define` gives its body."""
        return self.define(f"r{len(self._definitions)}", "")

    def define(self, name: str, body: str) -> str:
        self._definitions[name] = body
        return name

    def marker(self, text: str) -> str:
        """A format's own text, in which a special token's spelling stands for the token."""
        return _join(self._specials.split(text)) or '""'

    def at_most(self, max_tokens: int, text: str) -> str:
        """`text`, a terminal's expression, which is cut off after that many tokens."""
        name = f"r{len(self._definitions)}"
        self.define(f"{name}[max_tokens={max_tokens}]", text)
        return name

    def up_to(self, text: str, marker: str, max_tokens: int | None = None) -> str:
        """`text`, a terminal's expression, and then the marker."""
        parts = self._specials.split(marker)
        start = parts.pop(0) if parts and isinstance(parts[0], str) else ""
        body = f"{text} {quote(str(start))}"
        head = self.terminal(body) if max_tokens is None else self.at_most(max_tokens, body)
        return f"{head} {_join(parts)}"

    def in_any_order(self, required: Sequence[str], optional: Sequence[str]) -> str:
        """Each rule at most once. The rule's parameter has a bit for each that has come."""
        name = self.reserve()
        ways = [
            f"{rule} {name}::set_bit({bit}) %if bit_clear({bit})"
            for bit, rule in enumerate([*required, *optional])
        ]
        end = f'"" %if is_ones([0:{len(required)}])' if required else '""'
        self.define(name, " | ".join([end, *ways]))
        self._parameterized.add(name)
        return f"{name}::0x0"

    def finish(self, start: str) -> str:
        definitions = {"start": start, **self._definitions}
        return "".join(
            f"{name}{'::_ ' * (name in self._parameterized)}: {body}\n"
            for name, body in definitions.items()
        )

    def _name(self, prefix: str, body: str) -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = self.define(f"{prefix}{len(self._definitions)}", body)
        return self._names[prefix, body]


def _join(parts: Iterable[str | int]) -> str:
    return " ".join(f"<[{part}]>" if isinstance(part, int) else quote(part) for part in parts)
