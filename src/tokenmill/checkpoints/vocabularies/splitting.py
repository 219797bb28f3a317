"""How each kind of vocabulary cuts a text into words before it merges their pieces."""

import tokenizers
from tokenizers import pre_tokenizers

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _by_letters(digits: str) -> str:
    return rf"{_SUFFIX}|{_LEAD}\p{{L}}+|{digits}|{_SIGNS}[\r\n]*|{_SPACES}"


def _by_case(suffix: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}|{_SIGNS}[\r\n/]*|{_SPACES}"


GPT2 = None  # the pattern that the library has built in
QWEN = _by_letters(r"\p{N}")
LLAMA3 = _by_letters(r"\p{N}{1,3}")  # GLM-4's too
TEKKEN = _by_case("", r"\p{N}")
GPT4O = _by_case(f"{_SUFFIX}?", r"\p{N}{1,3}")


def split_bytes(backend: tokenizers.Tokenizer, pattern: str | None, adds_space: bool) -> None:
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=adds_space, use_regex=pattern is None)
    words = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")] if pattern else []
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Sequence([*words, to_bytes])


def mark_spaces(backend: tokenizers.Tokenizer, scheme: str) -> None:
    """As transformers does for SentencePiece. `scheme` says which texts get a space in front."""
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
