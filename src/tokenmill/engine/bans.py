"""Which tokens would complete a banned sequence."""

from collections.abc import Iterable, Sequence


class Bans:
    def __init__(self, banned_sequences: Iterable[Sequence[int]]) -> None:
        self._last_ids: dict[tuple[int, ...], list[int]] = {}  # by the ids before them
        for *start, last_id in banned_sequences:
            self._last_ids.setdefault(tuple(start), []).append(last_id)
        self._start_lengths = {len(start) for start in self._last_ids}

    def after(self, token_ids: Sequence[int], draft_ids: Sequence[int] = ()) -> list[int]:
        banned_ids = []
        for length in self._start_lengths:
            ending = (*token_ids[-length:], *draft_ids)[-length:] if length else ()
            if len(ending) == length:
                banned_ids += self._last_ids.get(ending, [])
        return banned_ids
