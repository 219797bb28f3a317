"""Text to token ids, and each token's bytes."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tokenizers

from tokenmill.checkpoints.checkpoint import Checkpoint, damaged
from tokenmill.errors import InvalidRequestError

_NAMED_TOKENS = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a printable byte as itself, and the others from U+0100 up."""
    letters = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    others = [byte for byte in range(256) if chr(byte) not in letters]
    printable = {letter: ord(letter) for letter in letters if ord(letter) < 256}
    return printable | {chr(256 + index): byte for index, byte in enumerate(others)}


_BYTE_OF_LETTER = _byte_level_alphabet()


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
        path = checkpoint.folder / "tokenizer.json"
        if not path.exists():
            return None
        try:
            backend = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:  # the library raises nothing narrower
            raise damaged(path, error) from error
        backend.no_truncation()
        backend.no_padding()
        config = checkpoint.read_json("tokenizer_config.json")
        _apply_tokenizer_class(backend, config)
        named_tokens = _read_named_tokens(checkpoint, config)
        specials = backend.get_added_tokens_decoder().values()
        missing = set(named_tokens.values()) - {t.content for t in specials if t.special}
        backend.add_special_tokens(
            [t for t in sorted(missing) if backend.token_to_id(t) is not None]
        )
        return cls(backend, named_tokens)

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
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(
            "The text holds half of a surrogate pair, so it is not Unicode. Send whole characters.",
            "prompt",
        ) from error
    # Only the batch calls release the GIL.
    (encoding,) = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    return list(encoding.ids)


def _read_named_tokens(checkpoint: Checkpoint, config: Mapping[str, Any]) -> dict[str, str]:
    settings = {**checkpoint.read_json("special_tokens_map.json"), **config}
    tokens = {f"{name}_token": settings.get(f"{name}_token") for name in _NAMED_TOKENS}
    texts = {name: t.get("content") if isinstance(t, dict) else t for name, t in tokens.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _apply_tokenizer_class(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> None:
    """For these classes transformers takes only the vocabulary from tokenizer.json."""
    name = str(config.get("tokenizer_class")).removesuffix("Fast")
    add_prefix_space = config.get("add_prefix_space")
    splitter = json.loads(backend.pre_tokenizer.__getstate__()) if backend.pre_tokenizer else {}
    if name == "GPT2Tokenizer":
        backend.normalizer = None
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(bool(add_prefix_space))
    elif name == "LlamaTokenizer" and "ByteLevel" not in str(splitter):
        scheme = "always" if config.get("legacy") else "first"
        backend.normalizer = None
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(
            prepend_scheme="never" if add_prefix_space is False else scheme, split=False
        )
