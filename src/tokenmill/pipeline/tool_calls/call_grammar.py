"""The grammar of a reply's calls, from their format."""

import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tokenmill.core.log_once import warn_once
from tokenmill.core.request import TOOL_NAME_CHARACTER
from tokenmill.pipeline.lark import GAP, SHORT_GAP, Lark, checked_json_of, either, quote
from tokenmill.pipeline.reader import HOLE
from tokenmill.pipeline.schemas import SchemaError, clean_schema, listed
from tokenmill.pipeline.tool_calls.arguments.shapes import Shapes
from tokenmill.pipeline.tool_calls.format import NAME_LAST, NUM_ID_CHARACTERS, ToolFormat
from tokenmill.pipeline.tool_calls.parameters import Parameters, blaming

_ID = f"/[a-zA-Z0-9]{{{NUM_ID_CHARACTERS}}}/"
_NAME = re.compile(f"{TOOL_NAME_CHARACTER}*")
# The words of a format's pattern. Blanks may stand between any two.
_WORD = re.compile(r'"[^"]*"|<[^<>]*>|\[[A-Z_]+\]|```\w*|(?<=\$name)\s(?=\w)|[\w$.=]+|\S')
_GAP = ""  # among the parts of a pattern
# Before the name is known, the parser follows every tool at once. That is slow past this many.
_MAX_TOOLS_AND_PROPERTIES_FOR_NAME_LAST = 400
_MAX_WARNINGS = 16


class CallGrammar:
    def __init__(
        self, format: ToolFormat, tools: Mapping[str, Parameters], is_parallel: bool, lark: Lark
    ) -> None:
        self._format = format
        self._lark = lark
        self._is_parallel = is_parallel
        self._num_warnings = 0
        self._gap = lark.terminal(GAP)
        self._tail = lark.rule(either(self._spaced(tail) for tail in format.tails))
        if tools:
            anything = Shapes(Parameters({"type": "object"}))
            self._any_arguments = format.arguments.grammar(anything, lark)
        self._arguments = {name: self._arguments_of(name, own) for name, own in tools.items()}
        width = sum(1 + len(listed(own.schema, "properties")) for own in tools.values())
        self._heads = [*format.heads]
        if width <= _MAX_TOOLS_AND_PROPERTIES_FOR_NAME_LAST:
            self._heads += format.nameless_heads
        self._named: dict[tuple[str, ...], str] = {}

    def after(self, marker: str) -> str | None:
        """All that follows a trigger or a lead. None if no call starts so."""
        written = "".join(marker.split())
        calls = (self._call(opening, written) for opening in self._format.openings)
        first = next(filter(None, calls), None) if self._arguments else None
        return self._lark.rule(f"{first} {self._after_first}") if first else None

    @functools.cached_property
    def _after_first(self) -> str:
        format, lark = self._format, self._lark
        separator = (format.separator or "").strip()
        # Short, since a model that would rather go on in prose writes blanks instead.
        gap = self._gap if separator else lark.terminal(SHORT_GAP)
        others = f"({gap} {self._call(separator, '')})*" if self._is_parallel else ""
        ending = self._spaced(format.closing) if format.closing else gap * self._is_parallel
        return lark.rule(f'{others} {ending} ""')

    def _arguments_of(self, name: str, parameters: Parameters) -> str:
        """What a tool that is not strict asks for is enforced as far as it can be."""
        with blaming(name):
            if parameters.is_strict:
                parameters = replace(parameters, schema=clean_schema(parameters.schema))
                checked_json_of(parameters.schema)
            shapes = Shapes(parameters)
            try:
                with self._lark.attempt():
                    rule = self._format.arguments.grammar(shapes, self._lark)
            except SchemaError as error:
                if parameters.is_strict:
                    raise
                self._warn(f"the tool {name!r} may be called with any arguments, as {error}.")
                return self._any_arguments
        if shapes.unenforced:
            self._warn(
                f"calls of the tool {name!r} are not held to: {'; '.join(shapes.unenforced)}."
            )
        return rule

    def _warn(self, message: str) -> None:
        """One request must not use up the server's whole allowance of warnings."""
        self._num_warnings += 1
        if self._num_warnings <= _MAX_WARNINGS:
            warn_once(message)
        else:
            warn_once("more tools of one request have schemas that are not fully enforced.")

    def _call(self, before: str, written: str) -> str | None:
        """The rest of a call, once that much of it is written, less its blanks."""
        ways = []
        afters_by_start: dict[tuple[str, ...], list[str]] = {}
        for head in self._heads:
            parts, unmatched = _without_start(_parts_of(before + head), written)
            if parts[:1] == ["$name"] and (name := _name_in(unmatched)) in self._arguments:
                parts, unmatched = _without_start(parts[1:], unmatched.removeprefix(name))
                if not unmatched:
                    ways.append(f"{self._join(parts)} {self._gap} {self._arguments[name]}")
            elif "$name" in parts and not unmatched:
                index = parts.index("$name")
                after = self._join(parts[index + 1 :])
                afters_by_start.setdefault(tuple(parts[:index]), []).append(after)
            elif not unmatched:
                ways.append(f"{self._join(parts)} {self._gap} {self._with_name_last}")
        for start, afters in afters_by_start.items():
            ways.append(f"{self._join(start)} {self._with_name_first(tuple(afters))}")
        return self._lark.rule(f"{either(ways)} {self._tail}") if ways else None

    def _with_name_first(self, afters: tuple[str, ...]) -> str:
        """A name, the rest of a head, and the arguments."""
        if afters not in self._named:
            after = self._lark.rule(f"{either(afters)} {self._gap}")
            calls = (f"{quote(name)} {after} {rule}" for name, rule in self._arguments.items())
            self._named[afters] = self._lark.rule(either(calls))
        return self._named[afters]

    @functools.cached_property
    def _with_name_last(self) -> str:
        before, after = self._spaced(NAME_LAST).split(quote("$name"))
        before, after = self._lark.rule(before), self._lark.rule(after)
        calls = (f"{rule} {before} {quote(name)} {after}" for name, rule in self._arguments.items())
        return self._lark.rule(either(calls))

    def _spaced(self, pattern: str) -> str:
        """With the blanks that may come before it."""
        return f"{self._gap} {self._join(parts)}" if (parts := _parts_of(pattern)) else '""'

    def _join(self, parts: Sequence[str]) -> str:
        own = {_GAP: self._gap, "$id": _ID}
        return " ".join(own.get(part) or self._lark.marker(part) for part in parts) or '""'


def _parts_of(pattern: str) -> list[str]:
    """Texts, holes and gaps."""
    words = ([_GAP, *filter(None, HOLE.split(word))] for word in _WORD.findall(pattern))
    parts = list(itertools.chain.from_iterable(words))[1:]
    # The blank that ends a name before a word must come, so no gap may swallow it.
    return [p for p, q in zip(parts, [*parts[1:], ""], strict=False) if p or not q.isspace()]


def _without_start(parts: list[str], written: str) -> tuple[list[str], str]:
    """What is left of both, once their common start is gone."""
    for index, part in enumerate(parts):
        if written and part.startswith(written) and part != written:
            return [part.removeprefix(written), *parts[index + 1 :]], ""
        if not written or not written.startswith(part):
            return parts[index:], written
        written = written.removeprefix(part)
    return [], written


def _name_in(text: str) -> str:
    return found[0] if (found := _NAME.match(text)) else ""
