"""Finds the chat template that a model is served with."""

import os
from pathlib import Path

from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.errors import LoadError


def find_template_source(checkpoint: Checkpoint, override: str | None) -> str | None:
    """`override` is a file's name, or a template itself."""
    if override is not None and os.path.isfile(override):  # noqa: PTH113 (Path rejects long text)
        return _read_template(Path(override))
    if override is not None:
        if "{{" not in override and "{%" not in override:
            raise LoadError(f"--chat-template {override!r} is neither a file nor a Jinja template.")
        return override
    if (path := checkpoint.folder / "chat_template.jinja").exists():
        return _read_template(path)
    source = checkpoint.read_json("tokenizer_config.json").get("chat_template")
    if isinstance(source, list):
        named = {str(t.get("name")): t.get("template") for t in source if isinstance(t, dict)}
        source = named.get("default")
    return source if isinstance(source, str) else None


def _read_template(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise LoadError(f"Cannot read the chat template {path} as UTF-8 text: {error}.") from error
