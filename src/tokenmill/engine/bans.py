"""Which tokens would complete a banned sequence."""

import itertools
from collections.abc import Iterable, Sequence


class Bans:
    """A trie of the sequences' starts, read backwards, so a lookup walks only what matches."""

    def __init__(self, banned_sequences: Iterable[Sequence[int]]) -> None:
        self._children: dict[tuple[int, int], int] = {}  # by node and token id; the root is 0
        self._last_ids: dict[int, set[int]] = {}  # by node
        for *start, last_id in banned_sequences:
            node = 0
            for token_id in reversed(start):
                node = self._children.setdefault((node, token_id), len(self._children) + 1)
            self._last_ids.setdefault(node, set()).add(last_id)
        self.always = list(self._last_ids.get(0, ()))
        self.depends_on_context = bool(self._children)

    def after(self, token_ids: Sequence[int], draft_ids: Sequence[int] = ()) -> list[int]:
        """Beyond those that are always banned."""
        banned_ids: list[int] = []
        node = 0
        for token_id in itertools.chain(reversed(draft_ids), reversed(token_ids)):
            if not (node := self._children.get((node, token_id), 0)):
                break
            banned_ids += self._last_ids.get(node, ())
        return banned_ids
