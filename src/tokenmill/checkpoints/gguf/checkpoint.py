"""A GGUF file, or the parts of a split one, as a checkpoint."""

import functools
from collections.abc import Callable, Container, Sequence
from pathlib import Path
from typing import Any

import gguf
import tokenizers

from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.checkpoints.folder import damaged
from tokenmill.checkpoints.gguf.architectures import ARCHITECTURES
from tokenmill.checkpoints.gguf.config import ROPE_TENSORS, build_config
from tokenmill.checkpoints.gguf.header import Header, read_header
from tokenmill.checkpoints.gguf.metadata import Metadata
from tokenmill.checkpoints.gguf.pooling import list_modules
from tokenmill.checkpoints.gguf.projector import Projector
from tokenmill.checkpoints.gguf.vocabulary import Vocabulary
from tokenmill.checkpoints.gguf.weights import list_tensors
from tokenmill.checkpoints.tensors import StoredTensors, to_float32
from tokenmill.core.errors import LoadError

_SAMPLING_DEFAULTS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


class GgufCheckpoint(Checkpoint):
    """Its JSON files are made from the header. Files that lie beside it are no part of it."""

    def __init__(
        self,
        parts: Sequence[Path],
        commit: str | None = None,
        header_of: Callable[[Path], Header] = read_header,
    ) -> None:
        super().__init__(parts[0].parent, commit, parts[0].name)
        self._parts = parts
        self._header_of = header_of
        self.projector: Projector | None = None

    def find(self, name: str) -> None:
        return None

    def read_json(self, name: str) -> dict[str, Any]:
        makers = {
            "config.json": self._make_config,
            "generation_config.json": self._make_generation_config,
            "tokenizer_config.json": self._make_tokenizer_config,
        }
        if name in makers and name not in self._parsed:
            self._parsed[name] = makers[name]()
        folder, _, file = name.partition("/")
        return self._modules.get(folder, {}) if file else self._parsed.get(name, {})

    def read_modules(self) -> list[tuple[str, str]]:
        return [(folder.partition("_")[2], folder) for folder in self._modules]

    def list_module_weights(self, names: Container[str]) -> list[str]:
        return []

    def add_projector(self, path: Path) -> None:
        if misfit := self.try_projector(path, read_header(path)):
            raise LoadError(f"{path} cannot serve as this model's --mmproj: {misfit}.")

    def try_projector(self, path: Path, header: Header) -> str | None:
        """Takes it, or says why not."""
        projector, own = Projector(path, header), self._section(f"{self._architecture}.")
        if not (misfit := projector.find_misfit(own.get("embedding_length", int, 0))):
            self.projector = projector
        return misfit

    def read_vision_config(self) -> dict[str, Any]:
        if self.projector is None:
            return {}
        own = self._section(f"{self._architecture}.")
        return self.projector.read_config(self.read_config(), own)

    def read_processor_config(self) -> dict[str, Any]:
        config = self.projector.read_processor_config() if self.projector else {}
        # Gemma 3's placeholder lies past the end of some files' vocabularies.
        tokens = self._section("tokenizer.ggml.").get_list("tokens", str, [])
        if config and tokens and "<image_soft_token>" not in tokens:
            config["image_token"] = "<pad>"
        return config

    def build_tokenizer(self) -> tokenizers.Tokenizer | None:
        return self._vocabulary.build_tokenizer(self._architecture)

    def open_tensors(self, optional_prefix: str) -> StoredTensors:
        config = self.read_config()  # which refuses an unknown architecture
        entries = list_tensors(ARCHITECTURES[self._architecture], self._header.tensors, config)
        if self.projector:
            entries |= self.projector.list_tensors()
        return StoredTensors(self._parts[0], entries, optional_prefix)

    def list_weight_files(self) -> list[Path]:
        return [*self._parts, self.projector.path] if self.projector else list(self._parts)

    def can_list_tensors(self) -> bool:
        return True

    def list_shards(self) -> list[str]:
        return [part.name for part in self._parts]

    def storage(self) -> tuple[str, str]:
        names = {kind.value: kind.name.partition("_")[2] for kind in gguf.LlamaFileType}
        return "gguf", names.get(self._section("general.").get("file_type", int, -1), "")

    @functools.cached_property
    def _header(self) -> Header:
        first, *others = map(self._header_of, self._parts)
        if (num_parts := first.metadata.get("split.count") or 1) != len(self._parts):
            raise LoadError(
                f"{self._parts[0]} is one of {num_parts} parts. Keep them together, with names "
                "that end as in -00001-of-00003.gguf."
            )
        tensors = {name: t for header in (first, *others) for name, t in header.tensors.items()}
        if first.metadata.get("split.tensors.count", len(tensors)) != len(tensors):
            raise damaged(self._parts[0], "its parts do not belong together")
        return Header(first.metadata, tensors)

    @property
    def _architecture(self) -> str:
        return self._section("general.").get("architecture", str)

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._section("tokenizer.ggml."))

    @functools.cached_property
    def _modules(self) -> dict[str, dict[str, Any]]:
        known = ARCHITECTURES.get(name := self._architecture)
        is_causal = known is None or known.is_causal
        return list_modules(self._section(f"{name}."), self._header.tensors, is_causal)

    def _section(self, prefix: str) -> Metadata:
        return Metadata(self._parts[0], self._header.metadata, prefix)

    def _make_config(self) -> dict[str, Any]:
        tensors, architecture = self._header.tensors, self._architecture
        # Before the download, ones stand in: the values decide nothing that is asked until then.
        rope_divisors = {
            name: to_float32(t.map()).tolist() if t.path.exists() else [1.0] * t.shape[0]
            for name, t in tensors.items()
            if name in ROPE_TENSORS
        }
        config = build_config(
            architecture, self._section(f"{architecture}."), tensors, rope_divisors
        )
        return config | {"_name_or_path": self._parts[0].name, "dtype": "float16"}

    def _make_generation_config(self) -> dict[str, Any]:
        given = self._section("general.sampling.").values
        defaults = {name: given.get(key) for key, name in _SAMPLING_DEFAULTS.items()}
        return defaults | {"eos_token_id": self._vocabulary.end_ids()}

    def _make_tokenizer_config(self) -> dict[str, Any]:
        section = self._section("tokenizer.chat_template.")
        templates = {
            "default": self._section("tokenizer.").get("chat_template", str, ""),
            **{name: section.get(name, str) for name in section.values},
        }
        listed = [{"name": name, "template": source} for name, source in templates.items()]
        return {"chat_template": listed, **self._vocabulary.named_tokens()}
