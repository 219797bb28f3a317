"""Joins a request's structured output, tool calls and thinking into one grammar for its reply."""

import contextlib
import hashlib
import sys
import threading
from collections.abc import Iterator

import cachetools

from tokenmill.core.budget import scratch
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.jobs import Constraint
from tokenmill.core.sampling_params import StructuredOutputsParams
from tokenmill.pipeline.input.structured import FIELD, answer_grammar, with_schema_as_text
from tokenmill.pipeline.lark import ANY_BYTES, SHORT_GAP, Lark, either, quote, regex, without
from tokenmill.pipeline.reader import BLANK
from tokenmill.pipeline.reply_structure import ReplyStructure, Span
from tokenmill.pipeline.special_tokens import SpecialTokens
from tokenmill.pipeline.tool_calls.call_grammar import CallGrammar

_MAX_CACHED_BYTES = 8 * 2**20
_SCRATCH_BYTES_PER_CHARACTER = 100  # of the tools and the answer's form

# An agent sends the same tools with every turn. By a digest of all that a grammar is written from.
_written = cachetools.LRUCache[tuple[bytes, SpecialTokens], str](_MAX_CACHED_BYTES, sys.getsizeof)
_written_lock = threading.Lock()


def build_constraint(
    structure: ReplyStructure | None,
    structured: StructuredOutputsParams | None,
    specials: SpecialTokens,
    end_ids: frozenset[int],
) -> Constraint | None:
    has_calls = bool(structure and _can_reach_calls(structure))
    limits_thinking = structure and (
        structure.forbids_thinking or structure.thinking_budget_tokens is not None
    )
    if not (structured or has_calls or limits_thinking):
        return None
    must_call = bool(structure and structure.must_call)
    field = FIELD if structured and not must_call else "tools" if has_calls else "messages"
    if not end_ids:
        raise InvalidRequestError(
            "This model names no end-of-text token, so it cannot end a constrained reply.", field
        )
    is_optional = not (structured or must_call)
    form = structured and with_schema_as_text(structured)
    source = repr((structure, form)).encode()
    key = hashlib.sha256(source).digest(), specials
    with _written_lock:
        grammar = _written.get(key)
    if grammar is None:
        try:
            with scratch(_SCRATCH_BYTES_PER_CHARACTER * len(source), "writing the grammar", field):
                grammar = _write(structure, form, Lark(specials), is_optional)
            grammar.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequestError(
                f"{field} holds half of a surrogate pair. Send whole characters.", field
            ) from error
        with _written_lock, contextlib.suppress(ValueError):  # which says that it is too large
            _written[key] = grammar
    is_only_an_answer = not structure or not (
        structure.tools or structure.start.kind == "reasoning"
    )
    return Constraint(
        grammar=grammar,
        end_ids=end_ids,
        field=field,
        origin=structured if is_only_an_answer else None,
        is_optional=is_optional,
    )


def _write(
    structure: ReplyStructure | None,
    form: StructuredOutputsParams | None,
    lark: Lark,
    is_optional: bool,
) -> str:
    answer, forces_little = answer_grammar(form, lark) if form else ("", True)
    start = _Spans(structure, lark, answer, is_optional).start if structure else answer
    # A call that is valid keeps its very tokens, however the model splits its text.
    return lark.finish(start, forces_tokens=forces_little and not (structure and structure.tools))


def _can_reach_calls(structure: ReplyStructure) -> bool:
    return bool(structure.tools) or not structure.markers.isdisjoint(structure.tool_format.triggers)


class _Spans:
    """Each span is a rule for all of the reply from there on."""

    def __init__(
        self, structure: ReplyStructure, lark: Lark, answer: str, is_optional: bool
    ) -> None:
        self._structure = structure
        self._lark = lark
        self._answer = answer
        self._is_optional = is_optional
        self._calls = CallGrammar(
            structure.tool_format, structure.tools, structure.is_parallel, lark
        )
        self._rules: dict[Span, str] = {}
        self.start = self._rule_of(structure.start)

    def _rule_of(self, span: Span) -> str:
        if span not in self._rules:
            self._rules[span] = self._lark.reserve()
            self._lark.define(self._rules[span], either(self._ways_through(span)))
        return self._rules[span]

    def _ways_through(self, span: Span) -> list[str]:
        lark, budget = self._lark, self._structure.thinking_budget_tokens
        ways = self._ways_out(SHORT_GAP, span.leads)
        if span.kind == "structured":
            gap = "" if span.keeps_leading_blanks else lark.terminal(SHORT_GAP)
            ways.append(f"{gap} {self._answer}")
        elif span.kind == "reasoning" and budget is not None:
            # The bare text outlasts the others. Once it is cut off, only a marker may come.
            text = without(span.exits)
            ways += self._ways_out(text, span.exits, budget - 1) if budget > 1 else []
            closings = either(f"{lark.forced_marker(m)} {r}" for m, r in self._rests(span.exits))
            ways.append(f"{lark.at_most(budget, text) if budget else ''} {closings}")
        elif span.kind != "junction":
            text = without(span.exits)
            if span.leads:
                led = f"{regex(f'[{BLANK}]*')} {either(map(quote, span.leads))} {ANY_BYTES}"
                text = f"{text} & ~({led})"
            text = lark.terminal(text)
            ways += self._ways_out(text, span.exits)
            if self._is_optional:  # else there is something that must still come
                ways.append(text)
        return ways

    def _ways_out(
        self, before: str, markers: dict[str, Span], max_tokens: int | None = None
    ) -> list[str]:
        up_to = self._lark.up_to
        return [f"{up_to(before, m, max_tokens)} {rest}" for m, rest in self._rests(markers)]

    def _rests(self, markers: dict[str, Span]) -> Iterator[tuple[str, str]]:
        """Each marker that may come, with the rule for all that follows it."""
        for marker, span in markers.items():
            if span.kind == "calls":
                rest = self._calls.after(marker)
            else:
                is_shut = span.kind == "reasoning" and self._structure.forbids_thinking
                rest = None if is_shut else self._rule_of(span)
            if rest:
                yield marker, rest
