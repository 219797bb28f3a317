"""Builds a tokenizer from a bare list of pieces."""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

import tokenizers
from tokenizers import decoders, models, normalizers, processors

from tokenmill.checkpoints.vocabularies.splitting import SPACE_MARK, Patterns, split_bytes

Merge = tuple[str, str]


def _byte_level_letters() -> list[str]:
    """Byte-level BPE spells a printable byte as itself, and the others from U+0100 up."""
    letters = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    substitutes = iter(range(256, 512))
    return [chr(byte if chr(byte) in letters else next(substitutes)) for byte in range(256)]


LETTER_OF_BYTE = _byte_level_letters()


class _Kind(enum.IntEnum):
    """SentencePiece's numbers, which GGUF shares."""

    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5


@dataclass
class Pieces:
    spellings: list[str]  # by id
    whole: dict[int, tokenizers.AddedToken] = field(default_factory=dict)  # found, never merged
    unknown: str | None = None

    @classmethod
    def from_kinds(cls, spellings: Sequence[str], kinds: Sequence[int], marks_spaces: bool) -> Self:
        pieces = cls(list(spellings))
        for id, kind in enumerate(kinds):
            if kind == _Kind.UNKNOWN:
                pieces.unknown = spellings[id]
            if kind in (_Kind.UNKNOWN, _Kind.CONTROL):
                pieces.place(id, spellings[id])
            elif kind == _Kind.USER_DEFINED:
                text = spellings[id].replace(SPACE_MARK, " ") if marks_spaces else spellings[id]
                pieces.place(id, text, special=False)
        while pieces.spellings and kinds[len(pieces.spellings) - 1] == _Kind.UNUSED:
            pieces.spellings.pop()  # a model's padding, which has no text
        return pieces

    def place(self, id: int, text: str, special: bool = True, **stripping: bool) -> None:
        self.spellings += (f"<unused:{gap}>" for gap in range(len(self.spellings), id + 1))
        self.spellings[id] = text
        self.whole[id] = tokenizers.AddedToken(text, special=special, normalized=False, **stripping)

    def derive_merges(self, ids_best_first: Iterable[int]) -> list[Merge]:
        """SentencePiece and tiktoken join whichever neighbours make the best piece, so every way
        to cut a piece in two is a merge of that piece's rank."""
        spellings = self.spellings
        parts = {spelling for id, spelling in enumerate(spellings) if id not in self.whole}
        return [
            (left, right)
            for piece in (spellings[id] for id in ids_best_first if id not in self.whole)
            # Longest left part first: in a run of one letter, that is the leftmost pair.
            for cut in range(len(piece) - 1, 0, -1)
            if (left := piece[:cut]) in parts and (right := piece[cut:]) in parts
        ]

    def merges_by_score(self, scores: Sequence[float]) -> list[Merge]:
        scored_ids = range(min(len(scores), len(self.spellings)))
        return self.derive_merges(sorted(scored_ids, key=scores.__getitem__, reverse=True))

    def build_byte_level(
        self, merges: list[Merge], patterns: Patterns, takes_whole_words: bool
    ) -> tokenizers.Tokenizer:
        backend = self._build(models.BPE(self._ids(), merges, ignore_merges=takes_whole_words))
        split_bytes(backend, patterns)
        backend.decoder = decoders.ByteLevel()
        return backend

    def build_sentencepiece(
        self,
        merges: list[Merge],
        adds_space: bool,
        cleaners: Sequence[normalizers.Normalizer] = (),
    ) -> tokenizers.Tokenizer:
        """Each stretch between whole tokens is a text of its own, and so gets the space."""
        model = models.BPE(
            self._ids(), merges, unk_token=self.unknown, fuse_unk=True, byte_fallback=True
        )
        backend = self._build(model)
        prepend = [normalizers.Prepend(SPACE_MARK)] * adds_space
        backend.normalizer = normalizers.Sequence(
            [*cleaners, *prepend, normalizers.Replace(" ", SPACE_MARK)]
        )
        unmark = [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence(unmark + [decoders.Strip(" ", left=1)] * adds_space)
        return backend

    def _ids(self) -> dict[str, int]:
        return {spelling: id for id, spelling in enumerate(self.spellings)}

    def _build(self, model: models.BPE) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer(model)
        backend.add_tokens(list(self.whole.values()))
        return backend


def surround(
    backend: tokenizers.Tokenizer, before: Iterable[str | None], after: Iterable[str | None] = ()
) -> None:
    """Sets what `add_special_tokens` adds to a text, of those tokens that the vocabulary has."""

    def known(tokens: Iterable[str | None]) -> list[int]:
        return [id for token in tokens if token and (id := backend.token_to_id(token)) is not None]

    first, last = known(before), known(after)
    # Named by id, since the template's syntax gives meaning to some spellings.
    backend.post_processor = processors.TemplateProcessing(
        single=[*(f"id{id}" for id in first), "$A", *(f"id{id}" for id in last)],
        special_tokens=[(f"id{id}", id) for id in {*first, *last}],
    )
