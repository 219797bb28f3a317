"""Compiles constraints, on the caller's thread and without the GIL, and keeps the results."""

import functools
import textwrap
import threading
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.jobs import Constraint, Vocabulary
from tokenmill.engine.grammar.matcher import Endings, Matcher, describe_error

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_GRAMMAR_LENGTH = 2**20
_NUM_CACHED_GRAMMARS = 64
_MAX_MESSAGE_LENGTH = 400
# An object's optional property takes about four. llguidance's limit per step still bounds the time.
_MAX_ITEMS_IN_ROW = 25_000


@dataclass(frozen=True)
class _Compiled:
    parser: "LLMatcher"  # at the start of a reply; it is only ever copied
    can_roll_back: bool


class GrammarCompiler:
    """Safe to call from any thread."""

    def __init__(self, vocabulary: Vocabulary | None, vocab_size: int) -> None:
        self._vocabulary = vocabulary
        self._vocab_size = vocab_size
        self._tokenizer: LLTokenizer | None = None
        self._tokenizer_lock = threading.Lock()
        self._compile_cached = functools.lru_cache(_NUM_CACHED_GRAMMARS)(self._compile)
        # By the id of each living constraint, so that a job that was checked never compiles again.
        self._pinned: dict[int, _Compiled] = {}

    def check(self, constraint: Constraint) -> None:
        if id(constraint) in self._pinned:
            return
        try:
            if not constraint.end_ids:
                raise InvalidRequestError("the model has no end token, so no reply could end.")
            self._pinned[id(constraint)] = self._compile_cached(constraint.grammar)
        except InvalidRequestError as error:
            message = f"{constraint.field} cannot be enforced: {error}"
            raise InvalidRequestError(
                textwrap.shorten(message, _MAX_MESSAGE_LENGTH), constraint.field
            ) from None
        weakref.finalize(constraint, self._pinned.pop, id(constraint), None)

    def start(self, constraint: Constraint, stop_ids: frozenset[int]) -> Matcher:
        """A matcher at the start of a reply. Quick, if the constraint has been checked."""
        self.check(constraint)
        compiled = self._pinned[id(constraint)]
        endings = Endings(constraint.end_ids, stop_ids, self._vocab_size)
        return Matcher(compiled.parser.deep_copy(), endings, compiled.can_roll_back)

    def _compile(self, grammar: str) -> _Compiled:
        if len(grammar) > MAX_GRAMMAR_LENGTH:
            raise InvalidRequestError(
                f"its grammar has {len(grammar)} characters, and the limit is {MAX_GRAMMAR_LENGTH}."
            )
        tokenizer = self._get_tokenizer()
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(max_items_in_row=_MAX_ITEMS_IN_ROW, verbose_errors=False)
        parser = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
        allowed = int.from_bytes(parser.compute_bitmask(), "little")  # also warms its caches

        # A dead end that every reply would reach can be found now, by following what is forced.
        scout = parser.deep_copy()
        scout.consume_tokens(scout.compute_ff_tokens())
        scout.compute_bitmask()
        if scout.is_error():
            raise InvalidRequestError(describe_error(scout))

        # llguidance cannot take tokens back from a grammar that has `stop=` or `max_tokens=`.
        scout, lowest_id = parser.deep_copy(), (allowed & -allowed).bit_length() - 1
        return _Compiled(parser, scout.consume_token(lowest_id) and scout.rollback(1))

    def _get_tokenizer(self) -> "LLTokenizer":
        if self._vocabulary is None:
            raise InvalidRequestError("the model has no tokenizer. Give one with --tokenizer.")
        with self._tokenizer_lock:
            if self._tokenizer is None:
                from tokenmill.engine.grammar.vocabulary import build_tokenizer

                self._tokenizer = build_tokenizer(self._vocabulary, self._vocab_size)
            return self._tokenizer
