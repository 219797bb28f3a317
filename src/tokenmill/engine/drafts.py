"""Guesses at a sequence's next tokens, which the same step verifies.

A draft is kept only if it equals the token sampled there, so no drafter can change the output.
"""

from array import array
from collections.abc import Callable, Sequence
from typing import Protocol

from tokenmill.engine.grammar.matcher import Matcher


class Drafter(Protocol):
    """One sequence's source of drafts."""

    @property
    def num_certain(self) -> int:
        """How many of the next tokens it knows for sure."""

    def propose(self, token_ids: "array[int]", limit: int) -> Sequence[int]: ...

    def record(self, num_proposed: int, num_accepted: int) -> None: ...

    def under(self, matcher: Matcher) -> "Drafter":
        """The drafter to use instead, for a sequence with a grammar."""


class NoDrafts:
    num_certain = 0

    def propose(self, token_ids: "array[int]", limit: int) -> Sequence[int]:
        return ()

    def record(self, num_proposed: int, num_accepted: int) -> None:
        """Nothing was proposed."""

    def under(self, matcher: Matcher) -> Drafter:
        return self


class LookupDrafter:
    """Finds the last few tokens earlier in the sequence, and proposes what followed them there."""

    _MATCH_LENGTHS = (12, 6, 3)  # a longer match is likelier to go on
    _FIRST_DRAFT_LENGTH = 2
    _MAX_PAUSE_STEPS = 16

    num_certain = 0

    def __init__(self) -> None:
        self._draft_length = self._FIRST_DRAFT_LENGTH
        self._next_pause_steps = 0
        self._pause_steps = 0

    def propose(self, token_ids: "array[int]", limit: int) -> Sequence[int]:
        if self._pause_steps:
            self._pause_steps -= 1
            return ()
        text = token_ids.tobytes()
        for match_length in self._MATCH_LENGTHS:
            if end := _find_earlier(text, match_length, token_ids.itemsize):
                # A match that runs into the present is a cycle, which is continued.
                period = len(token_ids) - end
                count = min(limit, self._draft_length, match_length)
                return [token_ids[end + i % period] for i in range(count)]
        return ()

    def record(self, num_proposed: int, num_accepted: int) -> None:
        if num_accepted == num_proposed:
            self._draft_length = 2 * num_proposed + 1
        else:
            self._draft_length = max(self._FIRST_DRAFT_LENGTH, num_accepted + 1)
        if num_accepted:
            self._next_pause_steps = 0
        else:
            self._pause_steps = self._next_pause_steps
            self._next_pause_steps = min(2 * self._next_pause_steps + 1, self._MAX_PAUSE_STEPS)

    def under(self, matcher: Matcher) -> Drafter:
        return GrammarDrafter(self, matcher)


class GrammarDrafter:
    """Proposes the tokens that a grammar forces, or else those guesses that it allows."""

    def __init__(self, guesser: Drafter, matcher: Matcher) -> None:
        self._guesser = guesser
        self._matcher = matcher
        self._has_guessed = False

    @property
    def num_certain(self) -> int:
        return len(self._matcher.forced_ids)

    def propose(self, token_ids: "array[int]", limit: int) -> Sequence[int]:
        self._has_guessed = not self.num_certain
        if self._has_guessed:
            return self._matcher.usable_drafts(self._guesser.propose(token_ids, limit))
        return self._matcher.forced_ids[:limit]

    def record(self, num_proposed: int, num_accepted: int) -> None:
        if self._has_guessed:
            self._guesser.record(num_proposed, num_accepted)

    def under(self, matcher: Matcher) -> Drafter:
        return self._guesser.under(matcher)


def _find_earlier(text: bytes, num_tokens: int, token_bytes: int) -> int:
    """The number of tokens up to the end of the ending's latest earlier occurrence, or 0."""
    ending = text[-num_tokens * token_bytes :]
    limit = len(text) - token_bytes
    while (start := text.rfind(ending, 0, limit)) >= 0:
        if start % token_bytes == 0:
            return start // token_bytes + num_tokens
        limit = start + len(ending) - 1
    return 0


# By `--speculation`.
DRAFTERS: dict[str, Callable[[], Drafter]] = {"off": NoDrafts, "lookup": LookupDrafter}
