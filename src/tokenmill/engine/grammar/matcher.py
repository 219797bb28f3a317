"""One reply's place in its grammar: which tokens may come next, and whether it has ended."""

import copy
import itertools
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from llguidance import LLMatcher

Mask = NDArray[np.uint32]  # bit i % 32 of word i // 32 allows token i

# Each draft needs a mask, which other replies wait for.
_MAX_FORCED_DRAFTS = 16


class Endings:
    """The ids that can end a job's replies."""

    def __init__(self, end_ids: frozenset[int], stop_ids: frozenset[int], vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.end_ids = end_ids  # where the grammar must end
        self.stop_ids = stop_ids  # where it may; elsewhere they are tokens like any other
        self.end_mask = _mask_of(end_ids, vocab_size)
        self.stop_mask = _mask_of(stop_ids, vocab_size)


class Matcher:
    """A step calls `fill_mask`, then `try_draft` and `fill_mask` per draft, and last `advance`.

    After a failure, `error` says why and no token is allowed.
    """

    def __init__(self, parser: "LLMatcher", endings: Endings, can_roll_back: bool) -> None:
        self.num_mask_words = len(endings.end_mask)
        self.has_ended = False
        self.forced_ids: Sequence[int] = ()  # what must come next, as far as it can be drafted
        self._parser = parser
        self._endings = endings
        self._can_roll_back = can_roll_back
        self._num_drafts = 0  # that the parser has consumed
        self._look_ahead()

    @property
    def error(self) -> str | None:
        return describe_error(self._parser) if self._parser.is_error() else None

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin._parser = self._parser.deep_copy()
        return twin

    def usable_drafts(self, draft_ids: Sequence[int]) -> Sequence[int]:
        """Their longest start that the grammar takes, and that cannot end the reply."""
        if not draft_ids or not self._can_roll_back:
            return ()
        stop_ids, end_ids = self._endings.stop_ids, self._endings.end_ids
        usable = list(
            itertools.takewhile(lambda id: id not in stop_ids and id not in end_ids, draft_ids)
        )
        return usable[: self._parser.validate_tokens(usable)]

    def fill_mask(self, mask: Mask, may_stop: bool, banned_ids: Collection[int]) -> None:
        """Stop ids and banned ids are left out only if that leaves something."""
        mask[:] = self._mask
        if not may_stop and self._parser.is_accepting():
            _narrow(mask, self._endings.stop_mask)
        if banned_ids:
            _narrow(mask, _mask_of(banned_ids, self._endings.vocab_size))

    def try_draft(self, draft_id: int) -> None:
        self._parser.consume_token(draft_id)
        self._num_drafts += 1
        self._compute_mask()

    def advance(self, token_ids: Sequence[int]) -> None:
        """Takes the tokens that were picked: confirmed drafts or earlier output, and one more."""
        *earlier_ids, last_id = token_ids
        parser, endings = self._parser, self._endings
        if (num_refuted := self._num_drafts - len(earlier_ids)) > 0:
            parser.rollback(num_refuted)
        elif num_refuted < 0:
            parser.consume_tokens(earlier_ids[self._num_drafts :])
        self._num_drafts = 0

        self.has_ended = parser.is_accepting() and (
            last_id in endings.stop_ids
            or (last_id in endings.end_ids and not parser.validate_tokens([last_id]))
        )
        if not self.has_ended:
            parser.consume_token(last_id)
            self._look_ahead()

    def _look_ahead(self) -> None:
        self.forced_ids = self.usable_drafts(self._parser.compute_ff_tokens()[:_MAX_FORCED_DRAFTS])
        self._compute_mask()

    def _compute_mask(self) -> None:
        parser, endings = self._parser, self._endings
        mask = np.frombuffer(bytearray(parser.compute_bitmask()), np.uint32, self.num_mask_words)
        if num_last_bits := endings.vocab_size % 32:
            mask[-1] &= 2**num_last_bits - 1  # without llguidance's own end of text
        if parser.is_accepting():
            mask |= endings.stop_mask if mask.any() else endings.end_mask
        self._mask = mask


def describe_error(parser: "LLMatcher") -> str:
    """Without the lines that quote the grammar, which the caller may never have seen."""
    message = parser.get_error().partition("\n")[0]
    return "no text can satisfy it." if message == "NoExtensionBias" else message


def _mask_of(token_ids: Collection[int], vocab_size: int) -> Mask:
    bits = np.zeros(-(-vocab_size // 32) * 32, bool)
    bits[list(token_ids)] = True
    return np.packbits(bits, bitorder="little").view(np.uint32)


def _narrow(mask: Mask, unwanted: Mask) -> None:
    if (rest := mask & ~unwanted).any():
        mask[:] = rest
