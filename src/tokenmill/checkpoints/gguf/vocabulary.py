"""The tokenizer that a GGUF file describes, and the settings that go with it."""

from typing import Any

import gguf
import tokenizers

from tokenmill.checkpoints.folder import damaged
from tokenmill.checkpoints.gguf.metadata import Metadata
from tokenmill.checkpoints.vocabularies import splitting
from tokenmill.checkpoints.vocabularies.pieces import Pieces, surround
from tokenmill.core.errors import LoadError

_NAMED_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# A file names one end token, and often not the one that ends a turn.
_END_TOKENS = frozenset(
    {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"}
    | {"<end_of_turn>", "<eos>"}
)
_LLAMA3_NAMES = ("llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral")
_QWEN_NAMES = ("qwen2", "deepseek-r1-qwen")
# By `tokenizer.ggml.pre`. SmolLM2 is split as transformers splits its original, as GPT-2.
_PATTERNS = {
    **dict.fromkeys(("gpt-2", "smollm"), splitting.GPT2),
    **dict.fromkeys((*_LLAMA3_NAMES, "dbrx", "smaug-bpe"), splitting.LLAMA3),
    **dict.fromkeys(_QWEN_NAMES, splitting.QWEN),
    "tekken": splitting.TEKKEN,
    "gpt-4o": splitting.GPT4O,
}
# In Phi-3's original, every other control token swallows the spaces after it.
_PHI3_KEEPS_SPACES = ("<unk>", "<s>", "<|endoftext|>")


class Vocabulary:
    def __init__(self, metadata: Metadata) -> None:
        """Of the keys under "tokenizer.ggml."."""
        self._metadata = metadata
        self._spellings = metadata.get_list("tokens", str, [])
        self._kinds = self._per_token("token_type", int, gguf.TokenType.NORMAL)

    def named_tokens(self) -> dict[str, str]:
        ids = {name: self._named_id(key) for name, key in _NAMED_TOKENS.items()}
        return {f"{name}_token": self._spellings[id] for name, id in ids.items() if id is not None}

    def end_ids(self) -> list[int]:
        named = {self._named_id(key) for key in ("eos", "eot", "eom")}
        return [
            id
            for id, spelling in enumerate(self._spellings)
            if id in named or (spelling in _END_TOKENS and self._kinds[id] != gguf.TokenType.NORMAL)
        ]

    def build_tokenizer(self, architecture: str) -> tokenizers.Tokenizer | None:
        metadata = self._metadata
        model = metadata.get("model", str, "none")
        if model in ("none", "no_vocab"):
            return None
        pieces = Pieces.from_kinds(self._spellings, self._kinds, marks_spaces=model == "llama")
        for id in {*self.end_ids(), self._named_id("bos")}:
            if id is not None:
                pieces.place(id, self._spellings[id])
        if model == "llama":
            backend = self._build_sentencepiece(pieces, is_phi3=architecture == "phi3")
        elif model == "gpt2":
            backend = self._build_byte_level(pieces)
        else:
            raise self._unsupported("model", model)
        named = self.named_tokens()
        is_llama = model == "llama" or metadata.values.get("pre") in (*_LLAMA3_NAMES, "tekken")
        surround(
            backend,
            [named.get("bos_token")] * metadata.get("add_bos_token", bool, is_llama),
            [named.get("eos_token")] * metadata.get("add_eos_token", bool, False),
        )
        return backend

    def _build_sentencepiece(self, pieces: Pieces, is_phi3: bool) -> tokenizers.Tokenizer:
        if is_phi3:
            for id, token in list(pieces.whole.items()):
                strips = token.content not in _PHI3_KEEPS_SPACES
                pieces.place(id, token.content, special=token.special, rstrip=strips)
        adds_space = self._metadata.get("add_space_prefix", bool, True)
        backend = pieces.build_sentencepiece(self._per_token("scores", float, 0.0), adds_space)
        if adds_space and not is_phi3:
            splitting.mark_spaces(backend, "first")
        return backend

    def _build_byte_level(self, pieces: Pieces) -> tokenizers.Tokenizer:
        name = self._metadata.get("pre", str, "default")
        if name not in _PATTERNS:
            raise self._unsupported("pre", name)
        merges = [merge.partition(" ")[::2] for merge in self._metadata.get_list("merges", str)]
        takes_whole_words = name in (*_LLAMA3_NAMES, "tekken")
        try:
            backend = pieces.build_byte_level(merges, _PATTERNS[name], takes_whole_words)
        except Exception as error:  # the library raises nothing narrower
            raise damaged(self._metadata.path, error) from error
        if name in _QWEN_NAMES:
            backend.normalizer = tokenizers.normalizers.NFC()
        return backend

    def _named_id(self, name: str) -> int | None:
        id = self._metadata.get(f"{name}_token_id", int, -1)
        return id if 0 <= id < len(self._spellings) else None

    def _per_token(self, key: str, kind: type, default: Any) -> list[Any]:
        values = self._metadata.get_list(key, kind, [default] * len(self._spellings))
        if len(values) != len(self._spellings):
            raise damaged(self._metadata.path, f"its {key} do not match its tokens")
        return values

    def _unsupported(self, key: str, value: str) -> LoadError:
        return LoadError(
            f"{self._metadata.path} has tokenizer.ggml.{key} = {value!r}, which Tokenmill does not "
            "know. Name the original model with --tokenizer."
        )
