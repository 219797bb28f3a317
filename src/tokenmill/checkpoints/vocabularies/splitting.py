"""How each kind of vocabulary cuts a text into words before it merges their pieces."""

import tokenizers
from tokenizers import normalizers, pre_tokenizers

SPACE_MARK = "▁"
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DEEPSEEK_SCRIPTS = r"[\u0800-\u9fa5\uac00-\ud7ff]+"


def _by_letters(digits: str) -> str:
    return rf"{_SUFFIX}|{_LEAD}\p{{L}}+|{digits}|{_SIGNS}[\r\n]*|{_SPACES}"


def _by_case(suffix: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}|{_SIGNS}[\r\n/]*|{_SPACES}"


# Each is a series of patterns. One cuts the words that those before it left.
Patterns = tuple[str, ...]

GPT2 = (r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",)
STARCODER = (r"\p{N}", *GPT2)  # SmolLM2's too
FALCON = (r"[\p{P}$+<=>^~|`]+", *GPT2, "[0-9]{3}")
GENERIC = (r"[\p{P}$+<=>^~|]+", *GPT2, r"\p{N}+", "[0-9]{3}")  # llama.cpp's, for an unknown model
QWEN = (_by_letters(r"\p{N}"),)
QWEN35 = (
    rf"{_SUFFIX}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",
)
SEED_CODER = (rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}|{_SIGNS}|{_SPACES}",)
LLAMA3 = (_by_letters(r"\p{N}{1,3}"),)  # GLM-4's too
TEKKEN = (_by_case("", r"\p{N}"),)
GPT4O = (_by_case(f"{_SUFFIX}?", r"\p{N}{1,3}"),)
BLOOM = (r" ?[^(\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+",)
DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, r"\p{N}")
DEEPSEEK_LLM = (
    r"[\r\n]",
    # The letters that have a case, less Georgian's and the mathematical ones.
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\u10c7-\u10ff\x{1d400}-\x{1d7ff}]]+",
    r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _DEEPSEEK_SCRIPTS,
    r"\p{N}+",
)
DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    r"[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)


def split_bytes(
    backend: tokenizers.Tokenizer, patterns: Patterns, adds_space: bool = False
) -> None:
    is_built_in = patterns == GPT2
    words = [pre_tokenizers.Split(tokenizers.Regex(p), "isolated") for p in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=adds_space, use_regex=is_built_in)
    backend.pre_tokenizer = to_bytes if is_built_in else pre_tokenizers.Sequence([*words, to_bytes])


def mark_spaces(backend: tokenizers.Tokenizer, *, at_start: bool, after_tokens: bool) -> None:
    """Says where SentencePiece's extra space goes: before the text, and after each whole token.

    At the start it comes on top of the text's own space. After a token it does not.
    """
    # Metaspace adds nothing before its own mark, so the first one gets another.
    first = pre_tokenizers.Metaspace(" ", "first", split=False)
    others = pre_tokenizers.Metaspace(
        SPACE_MARK, "always" if after_tokens else "never", split=False
    )
    backend.normalizer = normalizers.Replace(" ", SPACE_MARK)
    backend.pre_tokenizer = pre_tokenizers.Sequence([first, others] if at_start else [others])
