"""The grammar of a reply's calls, from their format."""

from collections.abc import Mapping

from tokenmill.pipeline.lark import Lark, either
from tokenmill.pipeline.schemas import Schema
from tokenmill.pipeline.tool_calls.format import NUM_ID_CHARACTERS, ToolFormat
from tokenmill.pipeline.tool_calls.parameters import blaming

_ID = f" /[a-zA-Z0-9]{{{NUM_ID_CHARACTERS}}}/ "


class CallGrammar:
    def __init__(
        self, format: ToolFormat, tools: Mapping[str, Schema], is_parallel: bool, lark: Lark
    ) -> None:
        self._format = format
        self._lark = lark
        self._is_parallel = is_parallel
        self._calls: list[tuple[str, str]] = []  # each head's text, and the rule for what follows
        tail = either(map(self._pattern, format.tails))
        for name, parameters in tools.items():
            with blaming(name):
                rest = lark.rule(f"{format.arguments.grammar(parameters, lark)} {tail}")
            self._calls += [(head.replace("$name", name), rest) for head in format.heads]

    def after(self, marker: str) -> str | None:
        """All that follows a trigger or a lead. None if no call starts so."""
        format, marker = self._format, marker.lstrip()
        firsts = [
            f"{self._pattern(start.removeprefix(marker))} {rest}"
            for head, rest in self._calls
            if (start := (format.opening + head).lstrip()).startswith(marker)
        ]
        if not firsts:
            return None
        others = ""
        if self._is_parallel:
            calls = (f"{self._pattern(f'{format.separator}{h}')} {rest}" for h, rest in self._calls)
            others = f"{self._lark.rule(either(calls))}*"
        return self._lark.rule(f"{either(firsts)} {others} {self._lark.marker(format.closing)}")

    def _pattern(self, text: str) -> str:
        return _ID.join(map(self._lark.marker, text.split("$id")))
