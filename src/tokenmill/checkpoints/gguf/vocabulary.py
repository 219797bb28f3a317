"""The tokenizer that a GGUF file describes, and the settings that go with it."""

from typing import Any

import gguf
import tokenizers

from tokenmill.checkpoints.folder import damaged
from tokenmill.checkpoints.gguf.metadata import Metadata
from tokenmill.checkpoints.vocabularies import splitting
from tokenmill.checkpoints.vocabularies.pieces import Merge, Pieces, surround
from tokenmill.checkpoints.vocabularies.wordpiece import build_wordpiece
from tokenmill.core.errors import LoadError
from tokenmill.core.log_once import warn_once

_NAMED_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# A file names one end token, and often not the one that ends a turn.
_END_TOKENS = frozenset(
    {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"}
    | {"<end_of_turn>", "<turn|>", "<|tool_response>", "<eos>", "<|return|>", "<|call|>"}
)
# The values of `tokenizer.ggml.pre`.
_LLAMA3_NAMES = ("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "pixtral", "lfm2")
_QWEN_NAMES = ("qwen2", "deepseek-r1-qwen")
_GLM_NAMES = ("glm4", "chatglm-bpe")
_NAMES_BY_PATTERNS = {
    splitting.BLOOM: ("bloom", "poro-chat", "gpt3-finnish"),
    splitting.DEEPSEEK_CODER: ("deepseek-coder",),
    splitting.DEEPSEEK_LLM: ("deepseek-llm",),
    splitting.DEEPSEEK_V3: ("deepseek-v3", "hunyuan-dense"),
    splitting.FALCON: ("falcon",),
    splitting.GPT2: (
        "gpt-2",
        "phi-2",
        "mpt",
        "olmo",
        "jais",
        "mellum",
        "exaone4",
        "roberta-bpe",
        "modern-bert",
    ),
    splitting.GPT4O: ("gpt-4o", "llama4", "minimax-m2"),
    splitting.LLAMA3: (*_LLAMA3_NAMES, *_GLM_NAMES, "dbrx", "smaug-bpe"),
    splitting.QWEN: (*_QWEN_NAMES, "stablelm2", "hunyuan", "megrez", "grok-2"),
    splitting.QWEN35: ("qwen35",),
    splitting.SEED_CODER: ("seed-coder",),
    splitting.STARCODER: ("starcoder", "refact", "command-r", "smollm", "codeshell", "exaone"),
    splitting.TEKKEN: ("tekken",),
}
PATTERNS = {name: patterns for patterns, names in _NAMES_BY_PATTERNS.items() for name in names}
# As their originals do. The file does not say so.
_NORMALIZING_NAMES = (*_QWEN_NAMES, "qwen35", "mpt", "olmo", "command-r", "modern-bert")
# In Phi-3's original, every other control token swallows the spaces after it.
_PHI3_KEEPS_SPACES = ("<unk>", "<s>", "<|endoftext|>")


class Vocabulary:
    def __init__(self, metadata: Metadata, may_guess_splitting: bool = False) -> None:
        """Of the keys under "tokenizer.ggml."."""
        self._may_guess_splitting = may_guess_splitting
        self._metadata = metadata
        self._spellings = metadata.get_list("tokens", str, [])
        self._kinds = self._per_token("token_type", int, gguf.TokenType.NORMAL)

    def named_tokens(self) -> dict[str, str]:
        ids = {name: self._named_id(key) for name, key in _NAMED_TOKENS.items()}
        return {f"{name}_token": self._spellings[id] for name, id in ids.items() if id is not None}

    def end_ids(self) -> list[int]:
        named = {self._named_id(key) for key in ("eos", "eot", "eom")}
        # In Harmony, <|end|> ends one message of several in a reply.
        ends = _END_TOKENS - {"<|end|>"} if "<|return|>" in self._spellings else _END_TOKENS
        return [
            id
            for id, spelling in enumerate(self._spellings)
            if id in named or (spelling in ends and self._kinds[id] != gguf.TokenType.NORMAL)
        ]

    def build_tokenizer(self, architecture: str) -> tokenizers.Tokenizer | None:
        metadata = self._metadata
        model = metadata.get("model", str, "none")
        if model in ("none", "no_vocab"):
            return None
        if model == "bert":
            return self._build_wordpiece()
        pieces = Pieces.from_kinds(self._spellings, self._kinds, marks_spaces=model != "gpt2")
        for id in {*self.end_ids(), self._named_id("bos")}:
            if id is not None:
                pieces.place(id, self._spellings[id])
        try:
            backend = self._build(model, pieces, architecture)
        except LoadError:
            raise
        except Exception as error:  # the library raises nothing narrower
            raise damaged(metadata.path, error) from error
        named = self.named_tokens()
        if architecture in ("bert", "modern-bert"):
            self._surround_as_encoder(backend, is_doubled=architecture == "bert")
            return backend
        is_llama = model != "gpt2" or metadata.values.get("pre") in (*_LLAMA3_NAMES, "tekken")
        surround(
            backend,
            [named.get("bos_token")] * metadata.get("add_bos_token", bool, is_llama),
            [named.get("eos_token")] * metadata.get("add_eos_token", bool, False),
        )
        return backend

    def _build(self, model: str, pieces: Pieces, architecture: str) -> tokenizers.Tokenizer:
        if model == "llama":
            return self._build_sentencepiece(pieces, is_phi3=architecture == "phi3")
        if model == "gemma4":  # SentencePiece's spellings, with merges in place of scores
            return pieces.build_sentencepiece(self._merges(), adds_space=False)
        if model == "gpt2":
            return self._build_byte_level(pieces)
        if model == "t5":
            return self._build_unigram(pieces)
        raise self._unsupported("model", model)

    def _build_wordpiece(self) -> tokenizers.Tokenizer:
        """The converter marks the pieces that start a word, where BERT marks the others."""
        spellings = [
            text[1:] if text.startswith("▁") else text if _is_bracketed(text) else f"##{text}"
            for text in self._spellings
        ]
        is_cased = any(text != text.lower() for text in spellings if not _is_bracketed(text))
        normalizer = tokenizers.normalizers.BertNormalizer(lowercase=not is_cased)
        try:
            return build_wordpiece(spellings, {}, normalizer)
        except KeyError as error:
            raise damaged(self._metadata.path, f"its vocabulary lacks {error}") from None

    def _build_unigram(self, pieces: Pieces) -> tokenizers.Tokenizer:
        metadata, normalizers = self._metadata, tokenizers.normalizers
        scored = list(zip(self._spellings, self._per_token("scores", float, 0.0), strict=True))
        backend = tokenizers.Tokenizer(tokenizers.models.Unigram(scored, self._named_id("unknown")))
        table = bytes(byte & 0xFF for byte in metadata.get_list("precompiled_charsmap", int, []))
        steps: list[Any] = [normalizers.Precompiled(table)] if table else []
        if metadata.get("remove_extra_whitespaces", bool, False):
            steps.append(normalizers.Replace(tokenizers.Regex(" {2,}"), " "))
        backend.normalizer = normalizers.Sequence(steps)
        scheme = "always" if metadata.get("add_space_prefix", bool, True) else "never"
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme)
        backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme=scheme)
        backend.add_special_tokens(list(pieces.whole.values()))
        return backend

    def _surround_as_encoder(self, backend: tokenizers.Tokenizer, is_doubled: bool) -> None:
        """RoBERTa puts two separators between the texts of a pair."""
        first, last = self._named_id("bos"), self._named_id("eos")
        if first is None or last is None:
            raise damaged(self._metadata.path, "it does not name its first and last tokens")
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single="first $A last",
            pair=f"first $A {'last ' * (1 + is_doubled)}$B last",
            special_tokens=[("first", first), ("last", last)],
        )

    def _build_sentencepiece(self, pieces: Pieces, is_phi3: bool) -> tokenizers.Tokenizer:
        if is_phi3:
            for id, token in list(pieces.whole.items()):
                strips = token.content not in _PHI3_KEEPS_SPACES
                pieces.place(id, token.content, special=token.special, rstrip=strips)
        adds_space = self._metadata.get("add_space_prefix", bool, True)
        merges = pieces.merges_by_score(self._per_token("scores", float, 0.0))
        backend = pieces.build_sentencepiece(merges, adds_space)
        if adds_space and not is_phi3:
            splitting.mark_spaces(backend, at_start=True, after_tokens=True)
        return backend

    def _build_byte_level(self, pieces: Pieces) -> tokenizers.Tokenizer:
        name = self._metadata.get("pre", str, "default")
        if name == "default" and self._may_guess_splitting:
            warn_once(
                f"{self._metadata.path} does not say how its tokenizer splits words, so they are "
                "split as in llama.cpp. For the model's own tokens, name it with --tokenizer."
            )
            return pieces.build_byte_level(self._merges(), splitting.GENERIC, False)
        if name not in PATTERNS:
            raise self._unsupported("pre", name)
        takes_whole_words = name in (*_LLAMA3_NAMES, *_GLM_NAMES, "tekken")
        backend = pieces.build_byte_level(self._merges(), PATTERNS[name], takes_whole_words)
        if name in _NORMALIZING_NAMES:
            backend.normalizer = tokenizers.normalizers.NFC()
        return backend

    def _merges(self) -> list[Merge]:
        return [merge.partition(" ")[::2] for merge in self._metadata.get_list("merges", str)]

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


def _is_bracketed(text: str) -> bool:
    return len(text) > 1 and text.startswith("[") and text.endswith("]")
