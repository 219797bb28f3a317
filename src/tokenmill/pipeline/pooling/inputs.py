"""Turns texts and pairs into token ids that fit the model, as sentence-transformers does."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import tokenizers

from tokenmill.core.budget import scratch
from tokenmill.core.errors import InvalidRequestError
from tokenmill.pipeline.input.prompts import tokenizing_bytes
from tokenmill.pipeline.tokenizer import Tokenizer, encode_all

# Of a long text, only as much is tokenized as should give more tokens than fit.
_CHARACTERS_PER_TOKEN = 6
_UNSETTLED_TOKENS = 16  # beside such a cut, which the rest of the text could change
_MIN_COUNTED_CHARACTERS = 2**16  # so that a refusal can tell the length


class Item(NamedTuple):
    """What one sequence is made from."""

    place: int  # in the request
    prompt: str
    texts: tuple[str, ...]  # one, or a pair
    max_tokens: tuple[int | None, ...]  # of each


class Encoded(NamedTuple):
    token_ids: Sequence[int]
    num_second: int = 0  # its last tokens, which are of type 1


@dataclass(frozen=True)
class Limit:
    max_tokens: int
    truncates: bool
    keeps_end: bool

    def cut(self, token_ids: Sequence[int], count: int | None) -> Sequence[int]:
        if count is None or len(token_ids) <= count:
            return token_ids
        return token_ids[len(token_ids) - count :] if self.keeps_end else token_ids[:count]

    def share(
        self, lengths: Sequence[int], num_added: int, place: int, is_whole: bool
    ) -> list[int]:
        """How many tokens each text keeps. The longer of a pair loses its tokens first."""
        room = self.max_tokens - num_added
        if sum(lengths) <= room:
            return list(lengths)
        if not self.truncates or room < 1:
            raise InvalidRequestError(
                f"The input at index {place} has {'' if is_whole else 'over '}"
                f"{sum(lengths) + num_added} tokens, and the limit is {self.max_tokens}. Shorten "
                "it, or ask for truncation with truncate.",
                "input",
                "context_length_exceeded",
            )
        if len(lengths) == 1:
            return [room]
        shorter = min(*lengths, room // 2)
        return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]


class Window(NamedTuple):
    """The start of a text, or its end, with all the tokens that can fit."""

    text: str
    token_ids: Sequence[int]
    is_whole: bool


def tokenize_windows(
    backend: tokenizers.Tokenizer, texts: Sequence[str], limit: Limit
) -> list[Window]:
    num_wanted = limit.max_tokens + _UNSETTLED_TOKENS
    size = max(
        _CHARACTERS_PER_TOKEN * num_wanted, 0 if limit.truncates else _MIN_COUNTED_CHARACTERS
    )
    windows: dict[int, Window] = {}
    while pending := [index for index in range(len(texts)) if index not in windows]:
        parts = [texts[i][-size:] if limit.keeps_end else texts[i][:size] for i in pending]
        with scratch(tokenizing_bytes("".join(parts)), "tokenizing", "input"):
            encodings = encode_all(backend, parts, add_special_tokens=False, field="input")
        for index, part, token_ids in zip(pending, parts, encodings, strict=True):
            is_whole = len(part) == len(texts[index])
            if is_whole or len(token_ids) >= num_wanted:
                windows[index] = Window(part, token_ids, is_whole)
        size *= 3
    return [windows[index] for index in range(len(texts))]


class PlainEncoder:
    """Puts the prompt before the first text, and the tokenizer's special tokens around each."""

    def __init__(self, tokenizer: Tokenizer, is_lower_case: bool) -> None:
        self._backend = tokenizer.backend
        self._is_lower_case = is_lower_case
        single, pair = self._backend.encode("a"), self._backend.encode("a", "b")
        self._frames = {1: _frame_of(single, 1), 2: _frame_of(pair, 2)}
        self._has_types = any(pair.type_ids)

    def encode(self, items: Sequence[Item], limit: Limit, is_framed: bool) -> list[Encoded]:
        texts = [t for item in items for t in (item.prompt + item.texts[0], *item.texts[1:])]
        distinct = list(dict.fromkeys(texts))  # a query comes with each of its documents
        cased = [text.lower() for text in distinct] if self._is_lower_case else distinct
        by_text = dict(zip(distinct, tokenize_windows(self._backend, cased, limit), strict=True))
        windows = map(by_text.__getitem__, texts)
        return [
            self._join(item, list(itertools.islice(windows, len(item.texts))), limit, is_framed)
            for item in items
        ]

    def frame(self, token_ids: Sequence[int], place: int, limit: Limit, is_framed: bool) -> Encoded:
        item = Item(place, "", (), (None,))
        return self._join(item, [Window("", token_ids, True)], limit, is_framed)

    def count_prompt(self, prompt: str, is_framed: bool) -> int:
        """Its tokens, with the special ones before it."""
        (token_ids,) = encode_all(self._backend, [prompt], add_special_tokens=False)
        return len(token_ids) + is_framed * len(self._frames[1][0])

    def _join(self, item: Item, windows: list[Window], limit: Limit, is_framed: bool) -> Encoded:
        frame = self._frames[len(windows)] if is_framed else [[]] * (len(windows) + 1)
        parts = [limit.cut(w.token_ids, n) for w, n in zip(windows, item.max_tokens, strict=True)]
        is_whole = all(window.is_whole for window in windows)
        counts = limit.share(list(map(len, parts)), sum(map(len, frame)), item.place, is_whole)
        token_ids = list(frame[0])
        for part, count, following in zip(parts, counts, frame[1:], strict=True):
            token_ids += limit.cut(part, count)
            token_ids += following
        has_second = self._has_types and len(parts) == 2
        return Encoded(token_ids, counts[1] + len(frame[2]) if has_second else 0)


def _frame_of(encoding: tokenizers.Encoding, num_texts: int) -> list[list[int]]:
    """The special tokens before the first text, and those after each text."""
    frame: list[list[int]] = [[] for _ in range(num_texts + 1)]
    place = 0
    for token_id, text in zip(encoding.ids, encoding.sequence_ids, strict=True):
        if text is None:
            frame[place].append(token_id)
        else:
            place = text + 1
    return frame
