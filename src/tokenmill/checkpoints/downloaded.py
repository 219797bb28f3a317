"""Lists the models on this machine: those in Hugging Face's cache, and those in Ollama's store."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tokenmill.checkpoints.checkpoint import choose_weights
from tokenmill.checkpoints.gguf_names import DEFAULT_TAG, list_tags
from tokenmill.checkpoints.ollama_store import list_manifests
from tokenmill.checkpoints.selection import Files
from tokenmill.checkpoints.vocabularies import choose_vocabulary_files


@dataclass(frozen=True)
class DownloadedModel:
    """Two are equal as long as the files stay the same."""

    name: str  # as a command takes it
    path: Path  # of a folder, a GGUF file or a manifest; loading it needs no network
    store: Literal["hub", "ollama"]
    modified_at: float  # Unix time
    commit: str | None = None
    aliases: tuple[str, ...] = ()


def list_downloaded(download_dir: str | None = None) -> list[DownloadedModel]:
    """The newest first. It reads only folders, so a model may yet turn out to be unusable."""
    from huggingface_hub import constants

    found: dict[str, DownloadedModel] = {}
    with contextlib.suppress(OSError):
        for repo in Path(download_dir or constants.HF_HUB_CACHE).expanduser().glob("models--*"):
            with contextlib.suppress(OSError):  # it is being deleted, or is another user's
                for model in _models_in(repo):
                    found.setdefault(model.name, model)
    for name, path in list_manifests().items():
        with contextlib.suppress(OSError):
            found.setdefault(name, DownloadedModel(name, path, "ollama", path.stat().st_mtime))
    return sorted(found.values(), key=lambda model: (-model.modified_at, model.name))


def _models_in(repo: Path) -> Iterator[DownloadedModel]:
    """The main branch first, and then the newest snapshots."""
    repo_id = repo.name.removeprefix("models--").replace("--", "/")
    main = ref.read_bytes().decode(errors="replace") if (ref := repo / "refs/main").exists() else ""
    snapshots = [s for s in (repo / "snapshots").iterdir() if re.fullmatch("[0-9a-f]{40}", s.name)]
    for folder in sorted(snapshots, key=lambda s: (s.name != main, -s.stat().st_mtime)):
        names, commit = Files.list_folder(folder), folder.name
        if "config.json" in names and choose_weights(names) and choose_vocabulary_files(names):
            # A download that is resumed adds files to the folder, and so changes its time.
            yield DownloadedModel(repo_id, folder, "hub", folder.stat().st_mtime, commit)
        tags = list_tags(names)
        for tag, name in tags.items():
            aliases = (repo_id,) if len(tags) == 1 or tag.upper() == DEFAULT_TAG else ()
            path, modified_at = folder / name, (folder / name).lstat().st_mtime
            yield DownloadedModel(f"{repo_id}:{tag}", path, "hub", modified_at, commit, aliases)
