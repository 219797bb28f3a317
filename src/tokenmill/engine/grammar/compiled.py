"""A compiled grammar, and the parsers of the replies that are following it.

All copies of an llguidance parser share one lexer, which builds its states as they are needed. So
it grows with use, and once it is past a limit, it fails for every copy.
"""

import contextlib
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tokenmill.core.grammar_cost import CompileCost

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_LEXER_STATES = 2**16
_MAX_LEXER_BYTES = 400 * MAX_LEXER_STATES
_LEXER_BYTES_PER_S = 256 * 2**20  # of CPU time; no lexer grows faster
# An object's optional property takes about four. llguidance's limit per step still bounds the time.
_MAX_ITEMS_IN_ROW = 25_000
_REPLAYED_TOKENS_PER_MASK = 256


class GrammarError(Exception):
    """Its message is a clause about the grammar."""


class CompiledGrammar:
    def __init__(self, tokenizer: "LLTokenizer", grammar: str, cost: CompileCost) -> None:
        self.cost = cost
        self._tokenizer = tokenizer
        self._grammar = grammar
        self._lock = threading.Lock()
        self._parsers = weakref.WeakKeyDictionary[object, "LLMatcher"]()
        start_s = time.thread_time()
        self._origin: LLMatcher | None = self._compile()  # at the start of a reply; only copied

        scout = self._origin.deep_copy()
        self.first_bitmask = scout.compute_bitmask()
        self.is_accepting_at_start = scout.is_accepting()
        forced_ids = scout.compute_ff_tokens()
        self.first_forced_ids = forced_ids[: scout.validate_tokens(forced_ids)]
        # A dead end that every reply would reach can be found now, by following what is forced.
        scout.consume_tokens(forced_ids)
        scout.compute_bitmask()
        if scout.is_error():
            raise GrammarError(describe_error(scout))

        # llguidance cannot take tokens back from a grammar that has `stop=` or `max_tokens=`.
        allowed = int.from_bytes(self.first_bitmask, "little")
        scout, lowest_id = self._origin.deep_copy(), (allowed & -allowed).bit_length() - 1
        self.can_roll_back = scout.consume_token(lowest_id) and scout.rollback(1)
        self.spent_s = time.thread_time() - start_s  # of CPU time, on the present lexer

    @property
    def max_bytes(self) -> int:
        """llguidance does not tell a lexer's size, so this goes by the time spent on it."""
        lexer_bytes = min(int(self.spent_s * _LEXER_BYTES_PER_S), _MAX_LEXER_BYTES)
        return self.cost.kept_bytes + lexer_bytes

    @contextlib.contextmanager
    def parser_of(self, owner: object, token_ids: Sequence[int]) -> Iterator["LLMatcher"]:
        """The owner's parser. If it has none, it gets one that has consumed the tokens."""
        with self._lock:
            start_s = time.thread_time()
            if owner not in self._parsers:
                self._parsers[owner] = self._replay(token_ids)
            yield self._parsers[owner]
            self.spent_s += time.thread_time() - start_s

    def drop_parser(self, owner: object) -> None:
        with self._lock:
            self._parsers.pop(owner, None)

    def drop_lexer(self) -> None:
        """With every parser. The next that is asked for compiles the grammar again."""
        with self._lock:
            self._origin, self.spent_s = None, 0.0
            self._parsers.clear()

    def _replay(self, token_ids: Sequence[int]) -> "LLMatcher":
        if self._origin is None:
            self._origin = self._compile()
        parser = self._origin.deep_copy()
        for start in range(0, len(token_ids), _REPLAYED_TOKENS_PER_MASK):
            parser.compute_bitmask()  # which renews the lexer's fuel
            parser.consume_tokens(list(token_ids[start : start + _REPLAYED_TOKENS_PER_MASK]))
        return parser

    def _compile(self) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(
            max_items_in_row=_MAX_ITEMS_IN_ROW,
            initial_lexer_fuel=self.cost.lexer_fuel,
            max_lexer_states=MAX_LEXER_STATES,
            verbose_errors=False,
        )
        return LLMatcher(self._tokenizer, self._grammar, log_level=0, limits=limits)


def has_lexer_failed(parser: "LLMatcher") -> bool:
    return parser.is_error() and "lexer error" in parser.get_error()


def describe_error(parser: "LLMatcher") -> str:
    """Without the lines that quote the grammar, which the caller may never have seen."""
    message = parser.get_error().partition("\n")[0]
    return "no text can satisfy it." if message == "NoExtensionBias" else message
