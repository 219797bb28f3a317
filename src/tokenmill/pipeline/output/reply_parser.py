"""Splits a reply's text, as it arrives, into reasoning, answer and tool calls."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from tokenmill.core.events import CallPiece
from tokenmill.pipeline.reader import BLANK, CutOffError, MismatchError, Reader, Reading
from tokenmill.pipeline.reply_structure import ReplyStructure, Span
from tokenmill.pipeline.tool_calls.call_parser import CallParser


class Prose(NamedTuple):
    text: str
    is_reasoning: bool = False


class ReplyParser:
    """Gives the same pieces, once joined, however the text is split. Blanks beside a marker go."""

    def __init__(
        self, structure: ReplyStructure, emit: Callable[[Prose | CallPiece], None]
    ) -> None:
        self._emit = emit
        self._reader = Reader()
        self.calls = CallParser(
            structure.tool_format, structure.tools, structure.is_parallel, self._reader, emit
        )
        self._span = structure.start
        self._blanks: list[str] = []  # held back until it is known that no marker follows
        self._reading = self._read_reply()
        self.is_over = False

    @property
    def is_thinking(self) -> bool:
        return self._span.kind == "reasoning"

    def add(self, text: str) -> None:
        self._reader.feed(text)
        next(self._reading, None)

    def close(self) -> None:
        self._reader.is_closed = True
        next(self._reading, None)

    def _read_reply(self) -> Reading[None]:
        with contextlib.suppress(CutOffError, MismatchError):
            while following := (yield from self._read_span(self._span)):
                self._span = following
        self.is_over = True

    def _read_span(self, span: Span) -> Reading[Span | None]:
        reader = self._reader
        blanks = yield from reader.skip_blanks()
        self._blanks = [blanks] if span.keeps_leading_blanks else []
        marker, following = (yield from self._peek_lead(span)), span.leads
        while True:
            if marker and following[marker].kind != "calls":
                reader.take(len(marker))
                return following[marker]
            if marker and (yield from self.calls.read()):
                return None
            # Only a source that follows no grammar can open a call that is none.
            self._write(reader.take(len(marker or "")))
            marker, following = (
                (yield from reader.stream_until(span.exits, self._write)),
                span.exits,
            )
            if marker is None:
                self._emit(Prose("".join(self._blanks) + reader.rest(), self.is_thinking))
                return None

    def _peek_lead(self, span: Span) -> Reading[str | None]:
        try:
            return (yield from self._reader.peek(span.leads))
        except CutOffError:
            if span.kind == "junction":
                raise
            return None

    def _write(self, text: str) -> None:
        kept = text.rstrip(BLANK) if self._span.exits else text
        if kept:
            self._emit(Prose("".join(self._blanks) + kept, self.is_thinking))
            self._blanks = []
        self._blanks.append(text[len(kept) :])
