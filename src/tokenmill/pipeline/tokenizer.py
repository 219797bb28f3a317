"""Text to token ids, and each token's bytes."""

import re
from collections.abc import Iterable, Mapping, Sequence

import tokenizers

from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.checkpoints.vocabularies.declared import read_named_tokens
from tokenmill.checkpoints.vocabularies.pieces import LETTER_OF_BYTE
from tokenmill.core.errors import InvalidRequestError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_BYTE_OF_LETTER = {letter: byte for byte, letter in enumerate(LETTER_OF_BYTE)}


class Tokenizer:
    """Encodes as transformers does. Ids beyond its vocabulary, a model's padding, have no text."""

    def __init__(self, backend: tokenizers.Tokenizer, named_tokens: Mapping[str, str]) -> None:
        self.backend = backend
        self.named_tokens = named_tokens  # such as "bos_token", for chat templates
        added = backend.get_added_tokens_decoder()
        self.special_tokens = {id: token for id, token in added.items() if token.special}
        self._added_ids = added.keys()
        decoder = backend.decoder.__getstate__().decode() if backend.decoder else ""
        self._is_byte_level = '"ByteLevel"' in decoder
        self._has_byte_tokens = '"ByteFallback"' in decoder
        self._token_bytes: dict[int, bytes] = {}

    @classmethod
    def load(cls, checkpoint: Checkpoint) -> "Tokenizer | None":
        home = checkpoint.tokenizer_home
        backend = home.build_tokenizer()
        return None if backend is None else cls(backend, read_named_tokens(home))

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return encode_with(self.backend, text, add_special_tokens)

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self.backend.decode(list(token_ids), skip_special_tokens=False))

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds to a text that is under way."""
        if token_id not in self._token_bytes:
            self._token_bytes[token_id] = self._find_bytes(token_id)
        return self._token_bytes[token_id]

    def spellings(self, token_ids: Iterable[int]) -> list[str]:
        """As the vocabulary writes them."""
        return [self.backend.id_to_token(token_id) or "" for token_id in token_ids]

    def _find_bytes(self, token_id: int) -> bytes:
        (spelling,) = self.spellings([token_id])
        if token_id in self._added_ids or not spelling:
            return spelling.encode()
        if self._is_byte_level and all(letter in _BYTE_OF_LETTER for letter in spelling):
            return bytes(_BYTE_OF_LETTER[letter] for letter in spelling)
        if self._has_byte_tokens and (byte := _BYTE_TOKEN.fullmatch(spelling)):
            return bytes.fromhex(byte[1])
        # After another token, since decoders drop the space at the start of a text.
        decoder = self.backend.decoder
        text = decoder.decode(["a", spelling])[1:] if decoder else f" {spelling}"
        return text.encode()


def encode_with(backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    return encode_all(backend, [text], add_special_tokens)[0]


def encode_all(
    backend: tokenizers.Tokenizer, texts: list[str], add_special_tokens: bool, field: str = "prompt"
) -> list[list[int]]:
    try:
        "".join(texts).encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(
            "The text holds half of a surrogate pair, so it is not Unicode. Send whole characters.",
            field,
        ) from error
    # Only the batch calls release the GIL.
    encodings = backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
    return [encoding.ids for encoding in encodings]
