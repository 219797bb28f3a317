"""LoRA adapters, as everything above the backends refers to them."""

from dataclasses import dataclass
from typing import Protocol

from tokenmill.core.errors import LoadError

MAX_RANK = 512
MAX_NAME_CHARACTERS = 256


@dataclass(frozen=True, kw_only=True)
class Adapter:
    """It holds no weights, so a job can carry it to a replica, which reads them itself."""

    name: str
    origin: str  # the hub id or folder, as it was given
    location: str  # the same, made absolute or pinned to a commit
    digest: bytes  # of what it computes


class AdapterSource(Protocol):
    """A model's adapters. Safe to call from any thread."""

    def open(self, name: str, origin: str) -> Adapter:
        """Fetches and reads it. Raises LoadError, and changes nothing, unless it fits the model."""

    def release(self, adapter: Adapter) -> None:
        """Frees its weights, once the jobs that use them have ended."""


def split_lora_module(text: str) -> tuple[str, str]:
    """The name and the origin in one value of --lora-modules."""
    name, _, origin = str(text).partition("=")
    if not name.strip() or not origin.strip():
        raise LoadError(f"--lora-modules takes NAME=PATH, not {text!r:.80}.")
    return check_adapter_name(name.strip()), origin.strip()


def check_adapter_name(name: str) -> str:
    if not 0 < len(name) <= MAX_NAME_CHARACTERS or not name.isprintable() or "," in name:
        raise LoadError(
            f"An adapter cannot be named {name!r:.80}. Use 1 to {MAX_NAME_CHARACTERS} printable "
            "characters, and no comma."
        )
    return name
