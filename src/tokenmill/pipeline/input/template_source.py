"""Finds the chat format that a model is served with."""

import io
import os
import re
from pathlib import Path

from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.checkpoints.folder import open_file
from tokenmill.core.errors import LoadError
from tokenmill.pipeline.input.chat_formats import CHAT_FORMATS, ChatFormat
from tokenmill.pipeline.tokenizer import Tokenizer

_BAICHUAN2_VOCAB_SIZE = 125_696
_BY_MODEL_NAME = {
    "vicuna": "vicuna",
    "alpaca": "alpaca",
    r"llama-?2.*chat|codellama.*instruct": "llama2",
}


def find_chat_format(
    checkpoint: Checkpoint, tokenizer: Tokenizer | None, override: str | None
) -> ChatFormat | None:
    """`override` is a file's name, a built-in format's, or a template itself."""
    if override is not None:
        return _read_override(override)
    if tokenizer is None:
        return None
    own = _read_own(checkpoint.tokenizer_home)
    config = checkpoint.read_json("config.json")
    name = f"{config.get('_name_or_path')} {_last_names(checkpoint)}".lower()
    if config.get("model_type") == "chatglm":
        # Its own template leans on its own tokenizer's code, and knows no tool results.
        return _choose_glm(name, own, tokenizer)
    if own:
        return own
    if config.get("model_type") == "baichuan":
        is_second = config.get("vocab_size") == _BAICHUAN2_VOCAB_SIZE or "baichuan2" in name
        return CHAT_FORMATS["baichuan2" if is_second else "baichuan"]
    if config.get("model_type") in ("qwen", "xverse"):
        return CHAT_FORMATS[config["model_type"]]
    for pattern, format_name in _BY_MODEL_NAME.items():
        if re.search(pattern, name):
            return CHAT_FORMATS[format_name]
    ends_as_chatml = tokenizer.named_tokens.get("eos_token") == "<|im_end|>"
    return CHAT_FORMATS["chatml"] if ends_as_chatml else None


def _last_names(checkpoint: Checkpoint) -> str:
    """Of its folder, which in the hub's cache lies two levels up."""
    folder = checkpoint.folder.absolute()
    return (folder.parents[1] if folder.parent.name == "snapshots" else folder).name


def _choose_glm(name: str, own: ChatFormat | None, tokenizer: Tokenizer) -> ChatFormat | None:
    if tokenizer.backend.token_to_id("<|endoftext|>") is not None:
        return CHAT_FORMATS["glm4"]
    if "chatglm3" in name or (own and "<|assistant|>" in own.source):
        return CHAT_FORMATS["chatglm3"]
    return None if "codegeex2" in name else CHAT_FORMATS["chatglm2"]  # CodeGeeX2 only completes


def _read_override(override: str) -> ChatFormat:
    if os.path.isfile(override):  # noqa: PTH113 (Path rejects long text)
        return ChatFormat(_read_template(Path(override)))
    if "{{" in override or "{%" in override:
        return ChatFormat(override)
    if built_in := CHAT_FORMATS.get(re.sub(r"[-_\s]", "", override.lower())):
        return built_in
    raise LoadError(
        f"--chat-template {override!r} is neither a file nor a Jinja template, nor one of: "
        f"{', '.join(sorted(CHAT_FORMATS))}."
    )


def _read_own(home: Checkpoint) -> ChatFormat | None:
    listed = home.read_json("tokenizer_config.json").get("chat_template", "")
    listed = home.read_json("chat_template.json").get("chat_template", listed)  # which has images
    is_list = isinstance(listed, list)
    named = {t["name"]: t["template"] for t in listed} if is_list else {"default": listed}

    def read(name: str, file: str) -> str | None:
        return _read_template(path) if (path := home.find(file)) else named.get(name)

    source = read("default", "chat_template.jinja")
    tool_source = read("tool_use", "additional_chat_templates/tool_use.jinja")
    return ChatFormat(source, tool_source=tool_source) if source else None


def _read_template(path: Path) -> str:
    try:
        with io.TextIOWrapper(open_file(path), "utf-8-sig") as file:
            return file.read()
    except UnicodeDecodeError as error:
        raise LoadError(f"Cannot read the chat template {path} as UTF-8 text: {error}.") from error
