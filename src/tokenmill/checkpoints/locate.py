"""Turns what the user typed into a checkpoint."""

import os
from collections.abc import Callable
from pathlib import Path

from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.config import ModelConfig
from tokenmill.errors import LoadError


def locate(config: ModelConfig, vet: Callable[[Checkpoint], object]) -> Checkpoint:
    """`vet` sees a hub model before its weights are downloaded, and may refuse it by raising."""
    # Unlike pathlib's, these functions take any text without raising.
    path = os.path.expanduser(config.model)  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112
        if config.revision is not None:
            raise LoadError(f"--revision is for hub models, and {path} is a folder. Leave it out.")
        return Checkpoint(Path(path))
    if os.path.isfile(path):  # noqa: PTH113
        raise LoadError(
            f"{path} is a file. Name the folder that holds config.json and the weights."
        )
    if config.model.startswith(("/", ".", "~")) or config.model.count("/") > 1:
        raise LoadError(
            f"There is no folder {path}. Name a folder, or a hub id such as owner/name."
        )

    from tokenmill.checkpoints.hub import HubModel  # slow to import, and a folder needs none of it

    return HubModel(config).fetch(vet)
