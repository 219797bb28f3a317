"""Typed access to a GGUF file's metadata."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from tokenmill.checkpoints.folder import damaged
from tokenmill.core.errors import LoadError

T = TypeVar("T")


class Metadata:
    """The keys under one prefix, such as "llama." or "tokenizer.ggml."."""

    def __init__(self, path: Path, values: Mapping[str, Any], prefix: str) -> None:
        self.path = path
        self._prefix = prefix
        self.values = {k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix)}

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Without a default, the key must be there."""
        value = self.values.get(key, default)
        if not isinstance(value, kind):
            raise damaged(self.path, f"{self._prefix}{key} is missing or of the wrong type")
        return value

    def unsupported(self, what: str) -> LoadError:
        return LoadError(f"{self.path} has {what}. Use the checkpoint that it was converted from.")

    def get_list(self, key: str, kind: type[T], default: list[T] | None = None) -> list[T]:
        items = self.get(key, list, default)
        if items and not isinstance(items[0], kind):  # the format gives them all one type
            raise damaged(self.path, f"{self._prefix}{key} is of the wrong type")
        return items
