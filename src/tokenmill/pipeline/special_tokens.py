"""Finds where a text spells a special token."""

import functools
import re
from collections.abc import Iterable

from tokenmill.pipeline.tokenizer import Tokenizer


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Of those that start at the same place, it matches the longest."""
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


class SpecialTokens:
    def __init__(self, tokenizer: Tokenizer | None) -> None:
        specials = tokenizer.special_tokens if tokenizer else {}
        self.id_of: dict[str, int] = {token.content: id for id, token in specials.items()}
        self.spelling = any_of(self.id_of)

    def split(self, text: str) -> list[str | int]:
        """The ids of the tokens, and the texts between them, none of which is empty."""
        return [self.id_of.get(part, part) for part in self.spelling.split(text) if part]


specials_of = functools.lru_cache(maxsize=8)(SpecialTokens)


def ids_of(tokenizer: Tokenizer, *spellings: str) -> list[int]:
    """Of those tokens that the vocabulary has."""
    return [id for id in map(tokenizer.backend.token_to_id, spellings) if id is not None]
