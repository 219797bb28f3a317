"""Chooses a replica: the one that has most of a prompt cached, unless it is much busier."""

import bisect
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from typing import Protocol, TypeVar

from tokenmill.core.jobs import ExtraKey

BLOCK_TOKENS = 16
_MAX_BLOCKS = 2**15  # remembered for one replica, in about 4 MB
# Much busier is over twice the least load, and this many requests more.
_SPARE_REQUESTS = 4
# A template starts every chat alike. So far, a cached block is worth only one running request.
_OPENING_BLOCKS = 2


def hash_blocks(token_ids: Sequence[int], salt: str, keys: Sequence[ExtraKey] = ()) -> list[int]:
    """Names each whole block by all the tokens up to its end. A collision only costs a miss."""
    ids, block_hash = array("i", token_ids), hash(salt)
    hashes = []
    for start in range(0, len(ids) - BLOCK_TOKENS + 1, BLOCK_TOKENS):
        own_keys = (key for key in keys if start <= key.position < start + BLOCK_TOKENS)
        block_hash = hash((block_hash, ids[start : start + BLOCK_TOKENS].tobytes(), *own_keys))
        hashes.append(block_hash)
    return hashes


class Prefixes:
    """A guess at a replica's prefix cache: the blocks that were last sent there."""

    def __init__(self, cache_tokens: int) -> None:
        self._max_blocks = min(cache_tokens // BLOCK_TOKENS, _MAX_BLOCKS)
        self._blocks: OrderedDict[int, None] = OrderedDict()  # least recently used first

    def count_known(self, blocks: Sequence[int]) -> int:
        return bisect.bisect_left(blocks, True, key=lambda block: block not in self._blocks)

    def add(self, blocks: Sequence[int]) -> None:
        # Last block first, so that none is forgotten before those that follow it.
        for block in reversed(blocks):
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > self._max_blocks:
            self._blocks.popitem(last=False)


class Candidate(Protocol):
    @property
    def num_running(self) -> int: ...

    @property
    def last_job_id(self) -> int: ...

    @property
    def prefixes(self) -> Prefixes: ...


_Candidate = TypeVar("_Candidate", bound=Candidate)


def choose(candidates: Sequence[_Candidate], blocks: Sequence[int]) -> _Candidate:
    """The longest match wins, if it is more than an opening. Equals take turns."""

    def rank(candidate: Candidate) -> tuple[int, ...]:
        num_known, num_running = candidate.prefixes.count_known(blocks), candidate.num_running
        beyond_opening = max(num_known - _OPENING_BLOCKS, 0)
        return -beyond_opening, num_running - num_known, num_running, candidate.last_job_id

    max_running = 2 * min(c.num_running for c in candidates) + _SPARE_REQUESTS
    return min((c for c in candidates if c.num_running <= max_running), key=rank)
