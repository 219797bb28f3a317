"""Prompts that ask a model for the middle of a text."""

# ruff: noqa: RUF001 (DeepSeek's bars are full-width)

from dataclasses import dataclass
from itertools import pairwise

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.request import Infill
from tokenmill.pipeline.special_tokens import any_of, ids_of, specials_of
from tokenmill.pipeline.tokenizer import Tokenizer


@dataclass(frozen=True)
class _Format:
    markers: tuple[str, str, str]  # before the prefix, before the suffix, and before the middle
    stops: tuple[str, ...]  # those that the vocabulary has
    has_bos: bool = False
    knows_suffix_first: bool = False


_FORMATS = {
    "Code Llama": _Format(
        ("▁<PRE>", "▁<SUF>", "▁<MID>"), ("▁<EOT>",), has_bos=True, knows_suffix_first=True
    ),
    "Qwen-Coder": _Format(
        ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
        (
            *("<|endoftext|>", "<|im_end|>", "<|fim_pad|>", "<|repo_name|>"),
            *("<|file_sep|>", "<|file_separator|>"),
        ),
    ),
    "StarCoder": _Format(
        ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
        ("<|endoftext|>", "<file_sep>"),
        knows_suffix_first=True,
    ),
    "DeepSeek-Coder": _Format(
        ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
        ("<｜end▁of▁sentence｜>",),
        has_bos=True,
    ),
}


class InfillEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._name, self._format = self._recognise()
        self.stop_ids = frozenset(
            ids_of(self._tokenizer, *self._format.markers, *self._format.stops)
        )
        own = (*self._format.markers, *self._format.stops)
        self._control_token = any_of([*own, *specials_of(tokenizer).id_of])

    def encode(self, infill: Infill) -> list[int]:
        format = self._format
        if infill.suffix_first and not format.knows_suffix_first:
            raise InvalidRequestError(
                f"{self._name} models take the prefix first. Leave out suffix_first.",
                "suffix_first",
            )
        bos = (
            ids_of(self._tokenizer, self._tokenizer.named_tokens.get("bos_token", ""))
            * format.has_bos
        )
        before_prefix, before_suffix, before_middle = ids_of(self._tokenizer, *format.markers)
        prefix = self._encode(infill.prefix, starts_text=True)
        suffix = [before_suffix, *self._encode(infill.suffix, starts_text=False), before_middle]
        return [*bos, before_prefix, *(suffix + prefix if infill.suffix_first else prefix + suffix)]

    def _recognise(self) -> tuple[str, _Format]:
        for name, format in _FORMATS.items():
            if len(ids_of(self._tokenizer, *format.markers)) == len(format.markers):
                return name, format
        raise InvalidRequestError(
            "This model cannot fill in the middle: its vocabulary has the markers of none of "
            f"{', '.join(_FORMATS)}. Leave out the suffix.",
            "suffix",
        )

    def _encode(self, text: str, starts_text: bool) -> list[int]:
        """A control token that the text spells is encoded in two parts, and so stays text."""
        cuts = [0, *(match.end() - 1 for match in self._control_token.finditer(text)), len(text)]
        return [
            token_id
            for start, end in pairwise(cuts)
            for token_id in self._encode_part(text[start:end], starts_text and start == 0)
        ]

    def _encode_part(self, text: str, starts_text: bool) -> list[int]:
        """SentencePiece puts a space before a text, which belongs only before the prefix."""
        tokenizer = self._tokenizer
        line_break = tokenizer.encode("\n", False)
        if starts_text or b"".join(map(tokenizer.token_bytes, line_break)) == b"\n":
            return tokenizer.encode(text, False)
        return tokenizer.encode(f"\n{text}", False)[len(line_break) :]
