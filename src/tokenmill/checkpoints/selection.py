"""Takes from a model's files, wherever they are, just those that are needed."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tokenmill.checkpoints.adapter import CONFIG_NAME, AdapterCheckpoint
from tokenmill.checkpoints.checkpoint import Checkpoint, choose_weights, no_config
from tokenmill.checkpoints.gguf_names import choose_file, list_parts, list_projectors
from tokenmill.checkpoints.quantized.schemes import GPTQ_FILE, MODELOPT_FILE
from tokenmill.checkpoints.vocabularies import choose_vocabulary_files
from tokenmill.core.errors import LoadError

if TYPE_CHECKING:
    from tokenmill.checkpoints.gguf.checkpoint import GgufCheckpoint
    from tokenmill.checkpoints.gguf.header import Header

logger = logging.getLogger(__name__)

_TOKENIZER_SETTINGS = (
    "additional_chat_templates/tool_use.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
)
SENTENCE_SETTINGS = (
    "config_sentence_transformers.json",
    "modules.json",
    "sentence_bert_config.json",
)


class Progress(NamedTuple):
    """Of the download of one large file."""

    file: str
    digest: str  # its SHA-256
    num_bytes: int
    total_bytes: int


ReportProgress = Callable[[Progress], object]  # it may raise, to end the download


@dataclass(frozen=True, kw_only=True)
class Needs:
    tag: str | None = None  # of a GGUF file
    default_tag: str | None = None
    is_offline: bool = False  # only what is cached will do
    model: bool = True  # its configuration, at least
    adapter: bool = False  # one must be found; it also may be, in the place of a model
    weights: bool = True
    only_safetensors: bool = False
    tokenizer: bool = True
    code: bool = False
    projector: bool = False  # a GGUF model's vision tower, if one is among its files
    vet: Callable[[Checkpoint], object] = lambda checkpoint: None  # refuses by raising


class Files:
    """Those of a local folder. A subclass has to fetch them."""

    def __init__(
        self, origin: str, folder: Path, names: frozenset[str], commit: str | None = None
    ) -> None:
        self.origin = origin
        self.folder = folder
        self.names = names
        self.commit = commit

    @staticmethod
    def list_folder(folder: Path) -> frozenset[str]:
        """With the folders inside it, where a split GGUF file is often kept."""
        paths = (path for pattern in ("*", "[!.]*/*") for path in folder.glob(pattern))
        return frozenset(p.relative_to(folder).as_posix() for p in paths if p.is_file())

    def fetch(self, name: str, is_large: bool = False) -> None:
        if name not in self.names:
            raise LoadError(f"{self.folder / name} is missing. Download or save it there.")

    def read_header(self, path: Path) -> "Header":
        from tokenmill.checkpoints.gguf.header import read_header

        return read_header(path)


def select(files: Files, needs: Needs) -> Checkpoint:
    has_config = "config.json" in files.names
    is_whole = has_config and choose_weights(files.names)
    if needs.adapter or (needs.model and CONFIG_NAME in files.names and not is_whole):
        return _select_adapter(files, needs)
    vocabulary = choose_vocabulary_files(files.names)
    may_be_gguf = not choose_weights(files.names) if needs.model else not vocabulary
    if (needs.tag or may_be_gguf) and (
        name := choose_file(files.origin, files.names, needs.tag, needs.default_tag)
    ):
        return select_gguf(files, name, needs)
    if needs.model and not has_config:
        raise no_config(files.origin)
    if not needs.model and not vocabulary:
        raise LoadError(f"{files.origin} has no tokenizer. Name another with --tokenizer.")

    def fetch_if_listed(*names: str) -> None:
        for name in sorted(files.names.intersection(names)):
            files.fetch(name)

    checkpoint = Checkpoint(files.folder, files.commit, choose_weights(files.names))
    fetch_if_listed("config.json", MODELOPT_FILE, GPTQ_FILE)
    if needs.model:
        fetch_if_listed(*SENTENCE_SETTINGS)
        fetch_if_listed(*(f"{path}/config.json" for _, path in checkpoint.read_modules()))
        checkpoint.read_quantization()  # which may refuse it
    needs.vet(checkpoint)
    fetch_if_listed("generation_config.json", "preprocessor_config.json", "processor_config.json")
    if needs.tokenizer:
        fetch_if_listed(*_TOKENIZER_SETTINGS, *vocabulary)
    if needs.code:
        fetch_if_listed(*(name for name in files.names if name.endswith(".py") and "/" not in name))
    if needs.weights:
        if checkpoint.weights_name is None:
            raise LoadError(
                f"{files.origin} has no weights: model.safetensors is missing, as is "
                "pytorch_model.bin. Name a model, or a --revision, that has them."
            )
        _check_format(files, checkpoint.weights_name, needs)
        if checkpoint.weights_name.endswith(".json"):
            files.fetch(checkpoint.weights_name)
        for name in (*checkpoint.list_shards(), *checkpoint.list_module_weights(files.names)):
            files.fetch(name, is_large=True)
    return checkpoint


def _select_adapter(files: Files, needs: Needs) -> AdapterCheckpoint:
    if CONFIG_NAME not in files.names:
        raise LoadError(f"{files.origin} has no {CONFIG_NAME}. Name an adapter that PEFT saved.")
    files.fetch(CONFIG_NAME)
    adapter = AdapterCheckpoint(files.origin, files.folder, files.commit, files.names)
    adapter.check_options()
    if adapter.weights_name is None:
        raise LoadError(f"{files.origin} has no adapter_model.safetensors. Save it there.")
    _check_format(files, adapter.weights_name.removeprefix("adapter_"), needs)
    needs.vet(adapter)
    if needs.tokenizer:
        for name in files.names & {*_TOKENIZER_SETTINGS, *choose_vocabulary_files(files.names)}:
            files.fetch(name)
    files.fetch(adapter.weights_name, is_large=True)
    return adapter


def select_gguf(files: Files, name: str, needs: Needs) -> Checkpoint:
    from tokenmill.checkpoints.gguf.checkpoint import GgufCheckpoint  # its library is slow to load

    _check_format(files, name, needs)
    names = list_parts(name)
    paths = [files.folder / part for part in names]
    if not all(path.exists() for path in paths):
        headers = {path: files.read_header(path) for path in paths}
        unfetched = GgufCheckpoint(paths, files.commit, headers.__getitem__)
        needs.vet(unfetched)
        if not needs.weights:
            return _with_projector(unfetched, files, needs)
        for part in names:
            files.fetch(part, is_large=True)
    return _with_projector(GgufCheckpoint(paths, files.commit), files, needs)


def _with_projector(checkpoint: "GgufCheckpoint", files: Files, needs: Needs) -> Checkpoint:
    for name in list_projectors(files.names) if needs.projector else ():
        path = files.folder / name
        try:
            misfit = checkpoint.try_projector(path, files.read_header(path))
        except LoadError as error:  # nobody asked for this file, and text needs none
            misfit = str(error).removesuffix(".")
        if misfit:
            logger.warning("%s is not used: %s.", name, misfit)
            continue
        if needs.weights:
            files.fetch(name, is_large=True)
        break
    return checkpoint


def _check_format(files: Files, weights_name: str, needs: Needs) -> None:
    if needs.only_safetensors and not weights_name.startswith("model.safetensors"):
        raise LoadError(
            f"{files.origin} has weights in {weights_name}. Leave out --load-format safetensors."
        )
