"""Finds where a text spells a special token."""

import functools
import os
import re
from collections.abc import Iterable
from itertools import groupby

from tokenmill.pipeline.tokenizer import Tokenizer


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Of those that start at the same place, it matches the longest."""
    return re.compile(f"({_as_trie(sorted(set(filter(None, texts)))) or '(?!)'})")


def _as_trie(sorted_texts: list[str]) -> str:
    """Branches only where the texts differ, so that a search takes no longer for having many."""
    if len(sorted_texts) < 2:
        return re.escape("".join(sorted_texts))
    start = os.path.commonprefix(sorted_texts)  # noqa: RUF071 (these are not paths)
    rests = [text[len(start) :] for text in sorted_texts if text != start]
    branches = (_as_trie(list(group)) for _, group in groupby(rests, key=lambda rest: rest[0]))
    return f"{re.escape(start)}(?:{'|'.join(branches)}){'?' * (start in sorted_texts)}"


class SpecialTokens:
    def __init__(self, tokenizer: Tokenizer | None) -> None:
        specials = tokenizer.special_tokens if tokenizer else {}
        self.id_of: dict[str, int] = {token.content: id for id, token in specials.items()}
        added = tokenizer.backend.get_added_tokens_decoder() if tokenizer else {}
        # Special or not: many vocabularies have such markers as </think> as plain added tokens.
        self.added_id_of: dict[str, int] = {token.content: id for id, token in added.items()}
        self.spelling = any_of(self.id_of)

    def split(self, text: str) -> list[str | int]:
        """The ids of the tokens, and the texts between them, none of which is empty."""
        return [self.id_of.get(part, part) for part in self.spelling.split(text) if part]


specials_of = functools.lru_cache(maxsize=8)(SpecialTokens)


def ids_of(tokenizer: Tokenizer, *spellings: str) -> list[int]:
    """Of those tokens that the vocabulary has."""
    return [id for id in map(tokenizer.backend.token_to_id, spellings) if id is not None]
