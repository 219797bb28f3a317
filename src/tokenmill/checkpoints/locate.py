"""Turns what the user typed into a checkpoint."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from tokenmill.checkpoints.adapter import AdapterCheckpoint
from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.checkpoints.gguf_names import DEFAULT_TAG
from tokenmill.checkpoints.ollama_store import find_manifest, is_manifest
from tokenmill.checkpoints.selection import Files, Needs, select, select_gguf
from tokenmill.core.adapters import MAX_RANK
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import LoadError

HUB_ADAPTER = re.compile(r"(?P<id>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>\w[\w.-]*))?", re.ASCII)

HUB_PREFIXES = ("hf.co/", "huggingface.co/")  # as Ollama names the hub's models


def locate(
    config: ModelConfig, vet: Callable[[Checkpoint], object], is_offline: bool = False
) -> Checkpoint:
    """`vet` sees a hub model before its weights are downloaded, and may refuse it by raising."""

    def with_overrides(checkpoint: Checkpoint) -> Checkpoint:
        checkpoint.config_overrides = config.hf_overrides or {}
        return checkpoint

    is_tokenizer_apart = bool(config.tokenizer or config.tokenizer_revision)
    needs = Needs(
        weights=config.load_format != "dummy",
        is_offline=is_offline,
        only_safetensors=config.load_format == "safetensors",
        tokenizer=not is_tokenizer_apart,
        code=config.trust_remote_code,
        projector=not (config.language_model_only or config.mmproj),
        vet=lambda checkpoint: vet(with_overrides(checkpoint)),
    )
    # First, since a mistake in it should not cost a download of the weights.
    home = None
    if is_tokenizer_apart:
        home = locate_tokenizer(replace(config, revision=None), is_offline)
    checkpoint = with_overrides(_find(config.model, config, needs))
    checkpoint.tokenizer_home = home or checkpoint
    if config.mmproj:
        checkpoint.add_projector(Path(config.mmproj).expanduser())
    return checkpoint


def locate_tokenizer(config: ModelConfig, is_offline: bool = False) -> Checkpoint:
    """The files of `config.tokenizer`, which need include neither weights nor a config.json."""
    config = replace(config, revision=config.tokenizer_revision or config.revision)
    needs = Needs(model=False, weights=False, is_offline=is_offline)
    return _find(config.tokenizer or config.model, config, needs)


def split_hub_name(name: str) -> tuple[str, str | None]:
    """The repository, and the tag of a GGUF file. Ollama's clients add `latest` to any name."""
    for prefix in HUB_PREFIXES:
        name = name.removeprefix(prefix)
    repo_id, _, tag = name.partition(":")
    return repo_id, None if tag in ("", "latest") else tag


def locate_adapter(origin: str, config: ModelConfig) -> AdapterCheckpoint:
    """`origin` is a folder, or a hub id that may be followed by `@` and a revision."""

    def check_rank(found: Checkpoint) -> None:
        assert isinstance(found, AdapterCheckpoint)
        if found.max_rank > (most := config.max_lora_rank or MAX_RANK):
            raise LoadError(
                f"The adapter {origin} has rank {found.max_rank}, and --max-lora-rank is {most}. "
                "Raise that."
            )

    only_safetensors = config.load_format == "safetensors"
    needs = Needs(adapter=True, tokenizer=False, only_safetensors=only_safetensors, vet=check_rank)
    path, on_hub = os.path.expanduser(origin), HUB_ADAPTER.fullmatch(origin)  # noqa: PTH111
    if os.path.isdir(path) and not (on_hub and on_hub["revision"]):  # noqa: PTH112
        found = _find_locally(Path(path), needs)
    elif not on_hub:
        raise LoadError(f"There is no folder {path:.200}. Name an adapter's folder or hub id.")
    elif config.require_revision and not re.fullmatch("[0-9a-f]{40}", on_hub["revision"] or ""):
        raise LoadError(f"--require-revision demands a whole commit hash: {on_hub['id']}@COMMIT.")
    else:
        from tokenmill.checkpoints.hub import HubModel

        found = HubModel(on_hub["id"], replace(config, revision=on_hub["revision"])).fetch(needs)
    check_rank(found)  # a cached copy has not been vetted
    assert isinstance(found, AdapterCheckpoint)
    return found


def _find(name: str, config: ModelConfig, needs: Needs) -> Checkpoint:
    # Unlike pathlib's, these functions take any text without raising.
    path = os.path.expanduser(name)  # noqa: PTH111
    if not os.path.exists(path):  # noqa: PTH110
        if config.revision is None and (manifest := find_manifest(name)):
            return _find_locally(manifest, needs)
        if name.startswith(HUB_PREFIXES) or name.endswith(":latest"):
            name, tag = split_hub_name(name)
            path, needs = name, replace(needs, tag=tag, default_tag=DEFAULT_TAG)
    if ":" in name and not os.path.exists(path):  # noqa: PTH110
        name, _, tag = name.rpartition(":")
        path, needs = path.rpartition(":")[0], replace(needs, tag=tag or None)
    if os.path.exists(path):  # noqa: PTH110
        if config.revision is not None:
            flag = "--tokenizer-revision" if config.tokenizer_revision and not needs.model else ""
            raise LoadError(
                f"{flag or '--revision'} is for hub models, and {path} is local. Leave it out."
            )
        return _find_locally(Path(path), needs)
    names_a_file = name.lower().endswith(".gguf") and not needs.tag
    if name.startswith(("/", ".", "~")) or name.count("/") > 1 or names_a_file:
        raise LoadError(
            f"There is no folder or file {path}. Name a folder, a GGUF file, or a hub id such as "
            "owner/name or owner/name:Q4_K_M."
        )

    from tokenmill.checkpoints.hub import HubModel  # slow to import, and a folder needs none of it

    return HubModel(name, config).fetch(needs)


def _find_locally(path: Path, needs: Needs) -> Checkpoint:
    if path.is_dir():
        try:
            names = Files.list_folder(path)
        except OSError as error:
            raise LoadError(f"Cannot list {path}: {error}.") from error
        return select(Files(str(path), path, names), needs)
    if is_manifest(path):
        from tokenmill.checkpoints.gguf.ollama import OllamaCheckpoint  # its library is slow

        return OllamaCheckpoint(path)
    if needs.tag or path.suffix.lower() in (".json", ".safetensors", ".bin", ".model"):
        raise LoadError(f"{path} is a file. Name the folder that holds it, or a GGUF file alone.")
    # Any other name may be a GGUF file's: some programs store them under their hashes.
    return select_gguf(Files(str(path), path.parent, frozenset()), path.name, needs)
