"""Compiles constraints, on the caller's thread and without the GIL, and keeps the results."""

import textwrap
import threading
import weakref
from typing import TYPE_CHECKING

from tokenmill.core.budget import charge, charge_each_choice, check_cancelled, scratch
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.grammar_cost import PARSER_BYTES, CompileCost, compile_costs, is_out_of_fuel
from tokenmill.core.jobs import Constraint, Vocabulary
from tokenmill.engine.grammar.compiled import CompiledGrammar, GrammarError
from tokenmill.engine.grammar.matcher import Endings, Matcher

if TYPE_CHECKING:
    from llguidance import LLTokenizer

MAX_GRAMMAR_LENGTH = 2**21
MAX_CACHED_BYTES = 64 * 2**20
_MAX_MESSAGE_LENGTH = 400
_VOCABULARY_SCRATCH_BYTES = 32 * 2**20  # for the index of its tokens, which is built once


class GrammarCompiler:
    """Safe to call from any thread."""

    def __init__(
        self,
        vocabulary: Vocabulary | None,
        vocab_size: int,
        max_cached_bytes: int = MAX_CACHED_BYTES,
    ) -> None:
        self._vocabulary = vocabulary
        self._vocab_size = vocab_size
        self._max_cached_bytes = max_cached_bytes
        self._tokenizer: LLTokenizer | None = None
        self._tokenizer_lock = threading.Lock()
        self._cache: dict[str, CompiledGrammar] = {}  # least recently used first
        self._cache_lock = threading.Lock()
        # By the id of each living constraint, so that a job that was checked never compiles again.
        self._pinned: dict[int, CompiledGrammar] = {}

    def check(self, constraint: Constraint) -> None:
        if id(constraint) in self._pinned:
            return
        try:
            compiled = self._compile(constraint)
        except GrammarError as error:
            message = f"{constraint.field} cannot be enforced: {error}"
            raise InvalidRequestError(
                textwrap.shorten(message, _MAX_MESSAGE_LENGTH), constraint.field
            ) from None
        self._keep(constraint.grammar, compiled)  # first, since a charge can start the request anew
        charge(compiled.cost.kept_bytes, "the grammar", constraint.field)
        charge_each_choice(PARSER_BYTES, "the grammar", constraint.field)
        self._pinned[id(constraint)] = compiled
        weakref.finalize(constraint, self._pinned.pop, id(constraint), None)

    def start(self, constraint: Constraint, stop_ids: frozenset[int]) -> Matcher:
        """A matcher at the start of a reply. Quick, if the constraint has been checked."""
        self.check(constraint)
        endings = Endings(constraint.end_ids, stop_ids, self._vocab_size)
        return Matcher(self._pinned[id(constraint)], endings)

    def _compile(self, constraint: Constraint) -> CompiledGrammar:
        grammar, field = constraint.grammar, constraint.field
        if not constraint.end_ids:
            raise GrammarError("the model has no end token, so no reply could end.")
        if len(grammar) > MAX_GRAMMAR_LENGTH:
            raise GrammarError(
                f"its grammar has {len(grammar)} characters, and the limit is {MAX_GRAMMAR_LENGTH}."
            )
        if compiled := self._cache.get(grammar):
            return compiled
        plain_cost, full_cost = compile_costs(len(grammar))
        try:
            return self._compile_at(plain_cost, grammar, field)
        except GrammarError as error:
            if not is_out_of_fuel(str(error)):
                raise
        return self._compile_at(full_cost, grammar, field)

    def _compile_at(self, cost: CompileCost, grammar: str, field: str) -> CompiledGrammar:
        with scratch(cost.scratch_bytes, "compiling the grammar", field):
            tokenizer = self._get_tokenizer()
            check_cancelled()
            return CompiledGrammar(tokenizer, grammar, cost)

    def _keep(self, grammar: str, compiled: CompiledGrammar) -> None:
        """Entries grow with use, so all of them are sized anew."""
        with self._cache_lock:
            self._cache.pop(grammar, None)
            self._cache[grammar] = compiled
            sizes_bytes = {key: entry.max_bytes for key, entry in self._cache.items()}
            excess_bytes = sum(sizes_bytes.values()) - self._max_cached_bytes
            for key, size_bytes in sizes_bytes.items():
                if excess_bytes <= 0:
                    break
                del self._cache[key]
                excess_bytes -= size_bytes

    def _get_tokenizer(self) -> "LLTokenizer":
        if self._vocabulary is None:
            raise GrammarError("the model has no tokenizer. Give one with --tokenizer.")
        if self._tokenizer:
            return self._tokenizer
        with scratch(_VOCABULARY_SCRATCH_BYTES, "the grammar's vocabulary"), self._tokenizer_lock:
            if self._tokenizer is None:
                from tokenmill.engine.grammar.vocabulary import build_tokenizer

                self._tokenizer = build_tokenizer(self._vocabulary, self._vocab_size)
            return self._tokenizer
