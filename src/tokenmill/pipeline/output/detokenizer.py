"""Token ids to text, one token at a time."""

import codecs
from collections.abc import Callable, Container

from tokenmill.pipeline.tokenizer import Tokenizer


class Detokenizer:
    """Never splits a character: its bytes wait until the last of them has come."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        *,
        skips_special: bool,
        spaces_special: bool,
        kept_ids: Container[int] = (),
    ) -> None:
        self.bytes_of: Callable[[int], bytes] = tokenizer.token_bytes if tokenizer else _no_bytes
        self._special_ids: Container[int] = tokenizer.special_tokens if tokenizer else ()
        self._skips_special = skips_special
        self._spaces_special = spaces_special
        self._kept_ids = kept_ids  # special, but spelled out like any text
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._was_special = False
        self.num_characters = 0

    def is_special(self, token_id: int) -> bool:
        return token_id in self._special_ids

    def add(self, token_id: int) -> str:
        is_special = token_id in self._special_ids and token_id not in self._kept_ids
        if is_special and self._skips_special:
            return ""
        gap = b" " if is_special and self._was_special and self._spaces_special else b""
        self._was_special = is_special
        text = self._decoder.decode(gap + self.bytes_of(token_id))
        self.num_characters += len(text)
        return text

    def add_text(self, text: str) -> str:
        """What a source has decoded by itself."""
        self._was_special = False
        self.num_characters += len(text)
        return text

    def flush(self) -> str:
        """A replacement character, if the text ends inside a character."""
        return self._decoder.decode(b"", final=True)


def _no_bytes(token_id: int) -> bytes:
    return b""
