"""Turns what the user typed into a checkpoint."""

from collections.abc import Callable
from pathlib import Path

from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.config import ModelConfig
from tokenmill.errors import LoadError


def locate(config: ModelConfig, vet: Callable[[Checkpoint], object]) -> Checkpoint:
    """`vet` sees a hub model before its weights are downloaded, and may refuse it by raising."""
    path = Path(config.model).expanduser()
    if config.model and path.is_dir():
        if config.revision is not None:
            raise LoadError(f"--revision is for hub models, and {path} is a folder. Leave it out.")
        return Checkpoint(path)
    if path.is_file():
        raise LoadError(
            f"{path} is a file. Name the folder that holds config.json and the weights."
        )
    if config.model.startswith(("/", ".", "~")) or config.model.count("/") > 1:
        raise LoadError(
            f"There is no folder {path}. Name a folder, or a hub id such as owner/name."
        )

    from tokenmill.checkpoints.hub import HubModel  # slow to import, and a folder needs none of it

    return HubModel(config).fetch(vet)
