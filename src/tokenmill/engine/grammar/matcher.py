"""One reply's place in its grammar: which tokens may come next, and whether it has ended."""

import contextlib
import copy
import itertools
import time
from array import array
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from tokenmill.engine.grammar.compiled import CompiledGrammar, describe_error, has_lexer_failed

if TYPE_CHECKING:
    from llguidance import LLMatcher

Mask = NDArray[np.uint32]  # bit i % 32 of word i // 32 allows token i

# Each draft needs a mask, which other replies wait for.
_MAX_FORCED_DRAFTS = 16
_FIRST_COST_S = 0.0005  # of an ordinary step


class Endings:
    """The ids that can end a job's replies."""

    def __init__(self, end_ids: frozenset[int], stop_ids: frozenset[int], vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.end_ids = end_ids  # where the grammar must end
        self.stop_ids = stop_ids  # where it may; elsewhere they are tokens like any other
        self.stop_or_end_ids = stop_ids | end_ids
        self.end_mask = _mask_of(end_ids, vocab_size)
        self.stop_mask = _mask_of(stop_ids, vocab_size)


class Matcher:
    """A step calls `fill_mask`, then `try_draft` and `fill_mask` per draft, and last `advance`.

    After a failure, `error` says why and no token is allowed. Its forks fail with it, as one job.
    """

    def __init__(self, grammar: CompiledGrammar, endings: Endings) -> None:
        self.num_mask_words = len(endings.end_mask)
        self.has_ended = False
        self._errors: list[str] = []  # shared with its forks
        # The CPU time of its latest step, by which a scheduler can foresee that of the next.
        self.cost_s = _FIRST_COST_S
        self._spent_s = 0.0
        self._grammar = grammar
        self._endings = endings
        self._token_ids = array("i")  # drafts included
        # The ids that would end the reply: before any draft, and after each.
        self._ending_ids: list[frozenset[int]] = []
        self._set_mask(grammar.first_bitmask, grammar.is_accepting_at_start)
        # What must come next, as far as it can be drafted.
        self.forced_ids = self._draftable(grammar.first_forced_ids[:_MAX_FORCED_DRAFTS])

    @property
    def error(self) -> str | None:
        return self._errors[0] if self._errors else None

    def fork(self) -> Self:
        """The twin gets a parser only once it needs one."""
        twin = copy.copy(self)
        twin._token_ids, twin._ending_ids = self._token_ids[:], self._ending_ids[:]
        return twin

    def usable_drafts(self, draft_ids: Sequence[int]) -> Sequence[int]:
        """Their longest start that the grammar takes, and that cannot end the reply."""
        if self._errors or not (usable := self._draftable(draft_ids)):
            return ()
        with self._parser() as parser:
            return usable[: parser.validate_tokens(list(usable))]

    def fill_mask(self, mask: Mask, may_stop: bool, banned_ids: Collection[int]) -> None:
        """Stop ids and banned ids are left out only if that leaves something."""
        mask[:] = self._mask
        if not may_stop and self._ending_ids[-1]:
            _narrow(mask, self._endings.stop_mask)
        if banned_ids:
            _narrow(mask, _mask_of(banned_ids, self._endings.vocab_size))

    def try_draft(self, draft_id: int) -> None:
        self._consume(draft_id)

    def advance(self, token_ids: Sequence[int]) -> None:
        """Takes the tokens that were sampled: confirmed drafts or earlier output, and one more."""
        *earlier_ids, last_id = token_ids
        num_drafts = len(self._ending_ids) - 1
        if (num_refuted := num_drafts - len(earlier_ids)) > 0:
            with self._parser() as parser:
                is_rolled_back = parser.rollback(num_refuted)
            if not is_rolled_back:  # another reply has made the lexer fail
                self._grammar.drop_parser(self)
            del self._token_ids[-num_refuted:], self._ending_ids[-num_refuted:]
        elif num_refuted < 0:
            self._grammar.drop_parser(self)
            self._token_ids.extend(earlier_ids[num_drafts:-1])
            self._consume(earlier_ids[-1])

        self.has_ended = last_id in self._ending_ids[-1]
        if not self.has_ended:
            self._ending_ids.clear()
            forced_ids = self._consume(last_id)
            self.forced_ids = self.usable_drafts(forced_ids[:_MAX_FORCED_DRAFTS])
        self.cost_s, self._spent_s = self._spent_s, 0.0

    @contextlib.contextmanager
    def _parser(self) -> Iterator["LLMatcher"]:
        start_s = time.thread_time()
        with self._grammar.parser_of(self, self._token_ids) as parser:
            yield parser
        self._spent_s += time.thread_time() - start_s

    def _draftable(self, token_ids: Sequence[int]) -> Sequence[int]:
        if not self._grammar.can_roll_back:
            return ()
        stop_ids, end_ids = self._endings.stop_ids, self._endings.end_ids
        return list(
            itertools.takewhile(lambda id: id not in stop_ids and id not in end_ids, token_ids)
        )

    def _consume(self, token_id: int) -> list[int]:
        """Computes the next mask, and returns the ids that are then forced."""
        if self._errors:
            self._set_mask(bytes(self._mask.nbytes), is_accepting=False)
            return []
        for _ in range(2):  # the lexer may have failed from other replies' states, or older masks'
            with self._parser() as parser:
                parser.consume_token(token_id)
                forced_ids, bitmask = parser.compute_ff_tokens(), parser.compute_bitmask()
                is_accepting = parser.is_accepting()
            if not has_lexer_failed(parser):
                break
            self._grammar.drop_lexer()
        self._token_ids.append(token_id)
        if parser.is_error():
            self._errors.append(describe_error(parser))
        self._set_mask(bitmask, is_accepting)
        return forced_ids

    def _set_mask(self, bitmask: bytes, is_accepting: bool) -> None:
        endings, ending_ids = self._endings, frozenset[int]()
        mask = np.frombuffer(bytearray(bitmask), np.uint32, self.num_mask_words)
        if num_last_bits := endings.vocab_size % 32:
            mask[-1] &= 2**num_last_bits - 1  # without llguidance's own end of text
        if is_accepting and mask.any():
            ending_ids = endings.stop_ids
            mask |= endings.stop_mask
        elif is_accepting:
            ending_ids = endings.stop_or_end_ids
            mask |= endings.end_mask
        self._mask = mask
        self._ending_ids.append(ending_ids)


def _mask_of(token_ids: Collection[int], vocab_size: int) -> Mask:
    bits = np.zeros(-(-vocab_size // 32) * 32, bool)
    bits[list(token_ids)] = True
    return np.packbits(bits, bitorder="little").view(np.uint32)


def _narrow(mask: Mask, unwanted: Mask) -> None:
    if (rest := mask & ~unwanted).any():
        mask[:] = rest
