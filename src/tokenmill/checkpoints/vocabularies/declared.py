"""The tokens that a checkpoint's settings declare beside its vocabulary."""

from typing import Any

import tokenizers

from tokenmill.checkpoints.folder import Folder

_NAMES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


def read_named_tokens(files: Folder) -> dict[str, str]:
    """Such as "bos_token"."""
    implied = {"bos_token": "<s>", "eos_token": "</s>"} if files.find("tekken.json") else {}
    settings = implied | _read_settings(files)
    texts = {f"{name}_token": _text_of(settings.get(f"{name}_token")) for name in _NAMES}
    return {name: text for name, text in texts.items() if text}


def read_added_tokens(files: Folder) -> dict[int, tokenizers.AddedToken]:
    listed = {id: {"content": text} for text, id in files.read_json("added_tokens.json").items()}
    described = files.read_json("tokenizer_config.json").get("added_tokens_decoder") or {}
    return {
        id: tokenizers.AddedToken(
            token["content"],
            normalized=False,
            **{key: bool(token.get(key)) for key in ("special", "lstrip", "rstrip")},
        )
        for id, token in sorted((listed | {int(id): t for id, t in described.items()}).items())
    }


def mark_special_tokens(backend: tokenizers.Tokenizer, files: Folder) -> None:
    """Those that the settings name or list as special, where the vocabulary has them."""
    settings, texts = _read_settings(files), set(read_named_tokens(files).values())
    for listed in map(settings.get, ("additional_special_tokens", "extra_special_tokens")):
        texts.update(map(_text_of, listed) if isinstance(listed, list) else ())
    texts -= {t.content for t in backend.get_added_tokens_decoder().values() if t.special}
    backend.add_special_tokens([t for t in sorted(texts) if backend.token_to_id(t) is not None])


def _read_settings(files: Folder) -> dict[str, Any]:
    return files.read_json("special_tokens_map.json") | files.read_json("tokenizer_config.json")


def _text_of(token: object) -> str:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""
