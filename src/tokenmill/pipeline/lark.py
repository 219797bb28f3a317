"""Writes a grammar in llguidance's Lark syntax. Whatever a user wrote enters it quoted.

llguidance's lexer is greedy and never goes back. So free text and the marker that ends it are one
terminal: as two, the text would swallow the start of the marker.
"""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tokenmill.core.budget import scratch
from tokenmill.core.grammar_cost import compile_costs, is_out_of_fuel
from tokenmill.pipeline.schemas import SchemaError
from tokenmill.pipeline.special_tokens import SpecialTokens

ANY_TEXT = "/(?s:.*)/"
# Under a negation, llguidance sees at once that this leaves nothing. For ANY_TEXT it has to search.
ANY_BYTES = r"(~/[^\s\S]/)"
# Between the tokens of a call. It is bounded, or a reply could run away in it.
GAP = r"/[ \t]{0,2}([\r\n]{1,2}[ \t]{0,40})?/"
SHORT_GAP = r"/[ \n]{0,3}/"
_NUM_PARAMETER_BITS = 64
# A space, or a line break and an indent. Without a bound, a reply can run away in whitespace.
_JSON_WHITESPACE = r" |\n[ \t]{0,40}"
_MAX_FAULT_CHARACTERS = 300
_NAME = re.compile(r"[rT]\d+")


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex(pattern: str) -> str:
    import llguidance

    return f"/{llguidance.regex_to_lark(pattern, 'dw')}/"


def either(alternatives: Iterable[str]) -> str:
    joined = " | ".join(alternatives)
    return joined if _NAME.fullmatch(joined) else f"({joined})"


def without(markers: Iterable[str], text: str = ANY_TEXT) -> str:
    """Those of the texts that hold none of the markers."""
    quoted = list(map(quote, markers))
    return f"({text} & ~({ANY_TEXT} {either(quoted)} {ANY_BYTES}))" if quoted else text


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


def find_fault(grammar: str) -> str:
    """Why llguidance cannot compile it, if it cannot, without the lines that quote the source."""
    import llguidance

    for cost in compile_costs(len(grammar)):
        limits = llguidance.LLParserLimits(initial_lexer_fuel=cost.lexer_fuel)
        with scratch(cost.scratch_bytes, "compiling the grammar"):
            fault = llguidance.LLMatcher.validate_grammar(grammar, limits=limits)
        first, *others = fault.split("\n")
        if not is_out_of_fuel(first):
            break
    causes = [line.removeprefix("error:") for line in others if line.startswith("error:")]
    return first[:_MAX_FAULT_CHARACTERS] + "".join(causes[:1])


class Lark:
    """Its methods take expressions and return expressions."""

    def __init__(self, specials: SpecialTokens) -> None:
        self._specials = specials
        self._names: dict[tuple[str, str], str] = {}
        self._definitions: dict[str, str] = {}
        self._parameterized: set[str] = set()
        self.num_characters = 0  # of all that was ever defined

    def rule(self, body: str) -> str:
        return body if _NAME.fullmatch(body) else self._name("r", body)

    def terminal(self, body: str) -> str:
        return self._name("T", body)

    def reserve(self, is_terminal: bool = False) -> str:
        """A name that is used before `define` gives its body, as by a rule that is recursive."""
        return self.define(f"{'T' if is_terminal else 'r'}{len(self._definitions)}", '""')

    def define(self, name: str, body: str) -> str:
        self._definitions[name] = body
        self.num_characters += len(name) + len(body)
        return name

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """If the block fails, what it has defined is dropped."""
        num_names, num_definitions = len(self._names), len(self._definitions)
        try:
            yield
        except SchemaError:
            while len(self._names) > num_names:
                self._names.popitem()
            while len(self._definitions) > num_definitions:
                self._parameterized.discard(self._definitions.popitem()[0])
            raise

    def marker(self, text: str) -> str:
        """A format's own text, in which a special token's spelling stands for the token."""
        return _join(self._specials.split(text)) or '""'

    def forced_marker(self, text: str) -> str:
        """As its own token, if it has one. A model that is forced would pick any split of it."""
        id = self._specials.added_id_of.get(text)
        return self.marker(text) if id is None else _join([id])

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

    def in_any_order(
        self, required: Sequence[str], optional: Sequence[str], others: str | None, separator: str
    ) -> str:
        """One item or more: each rule once at most, and `others` any number of times.

        The parameter of a rule has a bit for each that has come. Past its bits, required rules come
        last and in order, and optional ones can repeat.
        """
        counted = [*required, *optional][:_NUM_PARAMETER_BITS]
        late = required[_NUM_PARAMETER_BITS:]
        repeated = [*[*required, *optional][len(counted) + len(late) :], *filter(None, [others])]
        if len(counted) == 1 and not repeated:
            return counted[0]
        item, rest = self.reserve(), self.reserve()
        self._parameterized |= {item, rest}

        ways = [f"{r} {rest}::set_bit({i}) %if bit_clear({i})" for i, r in enumerate(counted)]
        more, ending = f"{separator} {item}::_", '""'
        if repeated:
            extra = self.rule(either(repeated))
            ways.append(f"{extra} {rest}::_")
            extras = self.rule(f"({separator} {extra})*") if late else ""
        else:
            more += f" %if not(is_ones([0:{len(counted)}]))"
            extras = ""
        if late:
            ending = " ".join(f"{separator} {rule} {extras}" for rule in late)
        if required:
            ending += f" %if is_ones([0:{len(required) - len(late)}])"
        self.define(item, " | ".join(ways))
        self.define(rest, f"{ending} | {more}")
        return f"{item}::0x0"

    def finish(self, start: str, forces_tokens: bool) -> str:
        """`forces_tokens`: a text that must come is held to the tokenizer's own split of it."""
        definitions = {"start": start, **self._definitions}
        return '%llguidance {"no_forcing": true}\n' * (not forces_tokens) + "".join(
            f"{name}{'::_ ' * (name in self._parameterized)}: {body}\n"
            for name, body in definitions.items()
        )

    def _name(self, prefix: str, body: str) -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = self.define(f"{prefix}{len(self._definitions)}", body)
        return self._names[prefix, body]


def _join(parts: Iterable[str | int]) -> str:
    return " ".join(f"<[{part}]>" if isinstance(part, int) else quote(part) for part in parts)
