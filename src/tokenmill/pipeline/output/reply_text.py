"""One choice's way from tokens, or from a source's own text, to its reasoning, text and calls."""

from collections.abc import Container

from tokenmill.core.events import CallPiece
from tokenmill.core.sampling_params import SamplingParams
from tokenmill.pipeline.output.detokenizer import Detokenizer
from tokenmill.pipeline.output.reply_parser import Prose, ReplyParser
from tokenmill.pipeline.output.stop_strings import StopScanner
from tokenmill.pipeline.reply_structure import ReplyStructure
from tokenmill.pipeline.special_tokens import specials_of
from tokenmill.pipeline.tokenizer import Tokenizer


class ReplyText:
    """Stop strings end only the free text of an answer."""

    def __init__(
        self, params: SamplingParams, structure: ReplyStructure | None, tokenizer: Tokenizer | None
    ) -> None:
        self._params = params
        self._specials = specials = specials_of(tokenizer)
        markers = {*specials.spelling.findall(" ".join(structure.markers))} if structure else set()
        self.detokenizer = Detokenizer(
            tokenizer,
            skips_special=params.skip_special_tokens,
            spaces_special=params.spaces_between_special_tokens,
            kept_ids={specials.id_of[marker] for marker in markers},
        )
        is_free = params.structured_outputs is None
        self._strays = markers if is_free and params.skip_special_tokens else set()
        self._scanner = StopScanner(
            params.stop_strings if is_free else (), params.include_stop_str_in_output
        )
        self._parser = ReplyParser(structure, self._receive) if structure else None
        self._reasoning = self._text = ""
        self._calls: list[CallPiece] = []
        self.num_tokens = 0
        self.num_reasoning_tokens = 0

    @property
    def stop_string(self) -> str | None:
        return self._scanner.match

    @property
    def has_stopped(self) -> bool:
        """At a stop string, or where a source that follows no grammar went on after its calls."""
        return self._scanner.match is not None or (
            self._parser is not None and self._parser.is_over
        )

    @property
    def has_calls(self) -> bool:
        return bool(self._parser and self._parser.calls.num_whole)

    @property
    def has_broken_call(self) -> bool:
        return bool(self._parser and self._parser.calls.num_begun > self._parser.calls.num_whole)

    def add_token(self, token_id: int, is_shown: bool) -> None:
        self._add(self.detokenizer.add(token_id) if is_shown else "", num_tokens=1)

    def add_text(self, text: str, num_tokens: int, stop_ids: Container[int]) -> None:
        detokenizer = self.detokenizer
        pieces = (
            detokenizer.add_text(part) if isinstance(part, str) else detokenizer.add(part)
            for part in self._specials.split(text)
            if part not in stop_ids
        )
        self._add("".join(pieces), num_tokens)

    def close(self) -> None:
        if self._parser:  # half a character is dropped, as it can be the start of a marker
            self._parser.close()
        self._text += self._scanner.flush() + ("" if self._parser else self.detokenizer.flush())

    def take(self) -> tuple[str, str, tuple[CallPiece, ...]]:
        """The reasoning, the text and the calls that have become final since the last time."""
        taken = self._reasoning, self._text, tuple(self._calls)
        self._reasoning, self._text, self._calls = "", "", []
        return taken

    def _add(self, text: str, num_tokens: int) -> None:
        self.num_tokens += num_tokens
        if self._parser is None:
            if self._scanner.match is None:
                self._text += self._scanner.add(text, self.num_tokens >= self._params.min_tokens)
            return
        was_thinking = self._parser.is_thinking
        self._parser.add(text)
        if was_thinking or self._parser.is_thinking:  # which comes before all else
            self.num_reasoning_tokens = self.num_tokens

    def _receive(self, piece: Prose | CallPiece) -> None:
        if self.stop_string is not None:
            return
        if isinstance(piece, CallPiece):
            self._text += self._scanner.flush()
            if self._calls and (last := self._calls[-1]).index == piece.index and not last.name:
                piece = CallPiece(piece.index, self._calls.pop().arguments + piece.arguments)
            self._calls.append(piece)
            return
        text = piece.text
        for marker in self._strays:  # special tokens that were kept for the parser, in vain
            text = text.replace(marker, "")
        if piece.is_reasoning:
            self._reasoning += text
        else:
            self._text += self._scanner.add(text, self.num_tokens >= self._params.min_tokens)
