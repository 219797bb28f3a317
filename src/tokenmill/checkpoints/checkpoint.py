"""A model's files on disk."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenmill.errors import LoadError

WEIGHTS_FILE = "model.safetensors"
WEIGHTS_INDEX_FILE = "model.safetensors.index.json"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    commit: str | None = None  # None for a local folder

    def read_json(self, name: str) -> dict[str, Any]:
        """A file's top-level object, or an empty one if there is no such file."""
        path = self.folder / name
        if not path.exists():
            return {}
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise damaged(path, error) from error
        if not isinstance(content, dict):
            raise damaged(path, "it does not hold a JSON object")
        return content

    def read_config(self) -> dict[str, Any]:
        if not (self.folder / "config.json").exists():
            raise LoadError(
                f"{self.folder} has no config.json. Name a model in Hugging Face's format."
            )
        return self.read_json("config.json")

    def weight_files(self) -> list[str]:
        if (self.folder / WEIGHTS_FILE).exists() or not (self.folder / WEIGHTS_INDEX_FILE).exists():
            return [WEIGHTS_FILE]
        shards = self.read_json(WEIGHTS_INDEX_FILE).get("weight_map")
        if not isinstance(shards, dict) or not all(
            isinstance(name, str) and name == Path(name).name for name in shards.values()
        ):
            raise damaged(self.folder / WEIGHTS_INDEX_FILE, "weight_map must name files beside it")
        return sorted(set(shards.values()))


def damaged(path: Path, cause: object) -> LoadError:
    return LoadError(f"Cannot read {path}: {cause}. Delete the file and download it again.")
