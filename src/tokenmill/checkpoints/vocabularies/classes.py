"""What transformers' tokenizer classes do, whatever tokenizer.json says."""

import tokenizers

from tokenmill.checkpoints.folder import Folder
from tokenmill.checkpoints.vocabularies import splitting

_AS_SAVED = "TokenizersBackend"
# By `model_type`: the class that transformers takes even if the checkpoint names another,
_IMPOSED = {
    **dict.fromkeys(("glm", "glm4", "glm4_moe", "granite", "mistral", "mixtral"), _AS_SAVED),
    "phi3": _AS_SAVED,
    "qwen2": "Qwen2Tokenizer",
}
# and the one that it takes if the checkpoint names none.
_USUAL = {
    **dict.fromkeys(("gpt2", "opt"), "GPT2Tokenizer"),
    **dict.fromkeys(("qwen3", "qwen3_moe"), "Qwen2Tokenizer"),
    **dict.fromkeys(("gemma2", "gemma3", "gemma3_text"), "GemmaTokenizer"),
}


def find_class(files: Folder) -> str:
    config = files.read_json("config.json")
    model_type = str(config.get("model_type"))
    named = files.read_json("tokenizer_config.json").get("tokenizer_class")
    name = _IMPOSED.get(model_type) or named or config.get("tokenizer_class")
    return str(name or _USUAL.get(model_type, _AS_SAVED)).removesuffix("Fast")


def apply_class(backend: tokenizers.Tokenizer, files: Folder) -> None:
    name, settings = find_class(files), files.read_json("tokenizer_config.json")
    adds_space = settings.get("add_prefix_space")
    splitter = backend.pre_tokenizer.__getstate__() if backend.pre_tokenizer else b""
    if name == "GPT2Tokenizer":
        splitting.split_bytes(backend, splitting.GPT2, bool(adds_space))
    elif name == "Qwen2Tokenizer":
        splitting.split_bytes(backend, splitting.QWEN, bool(adds_space))
        backend.normalizer = tokenizers.normalizers.NFC()
    elif name == "GemmaTokenizer":
        splitting.mark_spaces(backend, "never")
    elif name in ("LlamaTokenizer", "CodeLlamaTokenizer") and b"ByteLevel" not in splitter:
        scheme = "always" if name == "LlamaTokenizer" and settings.get("legacy") else "first"
        splitting.mark_spaces(backend, "never" if adds_space is False else scheme)
