"""transformers' tokenizer classes, as far as they say something that a vocabulary's file does not.

transformers 5 replaces a tokenizer.json's way of splitting text by its class's. We do not: the
model was trained on the file's, and the class's loses SmolLM2's digits and Llama's leading space.
"""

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
    "roberta": "RobertaTokenizer",
}


def find_class(files: Folder) -> str:
    config = files.read_json("config.json")
    model_type = str(config.get("model_type"))
    named = files.read_json("tokenizer_config.json").get("tokenizer_class")
    name = _IMPOSED.get(model_type) or named or config.get("tokenizer_class")
    return str(name or _USUAL.get(model_type, _AS_SAVED)).removesuffix("Fast")


def apply_prefix_space(backend: tokenizers.Tokenizer, files: Folder) -> None:
    """`add_prefix_space` overrules the file, as it already did in transformers 4."""
    name = find_class(files)
    adds_space = files.read_json("tokenizer_config.json").get("add_prefix_space")
    splitter = backend.pre_tokenizer
    if name == "GPT2Tokenizer" and isinstance(splitter, tokenizers.pre_tokenizers.ByteLevel):
        splitter.add_prefix_space = bool(adds_space)
    is_marking = splitter is None or isinstance(splitter, tokenizers.pre_tokenizers.Metaspace)
    if name in ("LlamaTokenizer", "CodeLlamaTokenizer") and is_marking and adds_space is False:
        splitting.mark_spaces(backend, at_start=False, after_tokens=False)
