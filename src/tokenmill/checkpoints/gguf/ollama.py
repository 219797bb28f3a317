"""A model in Ollama's store: a GGUF file, and what its Modelfile adds."""

import functools
import hashlib
import json
from pathlib import Path
from typing import Any, TypeVar

from tokenmill.checkpoints.folder import damaged, read_file
from tokenmill.checkpoints.gguf.checkpoint import GgufCheckpoint
from tokenmill.checkpoints.gguf.header import read_header
from tokenmill.checkpoints.gguf.vocabulary import Vocabulary
from tokenmill.checkpoints.ollama_store import read_layers
from tokenmill.core.errors import LoadError
from tokenmill.core.request import Message

T = TypeVar("T")

_OLLAMA_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
_PARAMETERS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "repetition_penalty",
}


class OllamaCheckpoint(GgufCheckpoint):
    """The Modelfile's TEMPLATE is in Go's syntax, so the GGUF file's own is used instead."""

    def __init__(self, manifest: Path) -> None:
        self._manifest = manifest
        self._layers = layers = read_layers(manifest)
        if "model" not in layers:
            raise LoadError(f"{manifest} lists no GGUF file, so the weights are not stored here.")
        if "adapter" in layers:
            raise LoadError(
                f"{manifest} has an ADAPTER, which is not read from Ollama's store. Merge it into "
                "its base model."
            )
        super().__init__([layers["model"]])
        if path := layers.get("projector"):  # one that does not fit leaves a model for text
            self.try_projector(path, read_header(path))
        self._parameters = self._read_layer("params", dict)
        system = read_file(layers["system"]).decode(errors="replace") if "system" in layers else ""
        try:
            examples = [
                Message(m["role"], m["content"]) for m in self._read_layer("messages", list)
            ]
            self.stop_strings = [str(stop) for stop in self._parameters.get("stop") or () if stop]
        except (KeyError, TypeError) as error:
            raise damaged(manifest, "its messages or stop strings are malformed") from error
        self.opening_messages = [Message("system", system), *examples] if system else examples

    def digest(self) -> str:
        """The ID that `ollama list` shows."""
        return hashlib.sha256(read_file(self._manifest)).hexdigest()

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        """Ollama's own converter names only a few ways of splitting."""
        return Vocabulary(self._section("tokenizer.ggml."), may_guess_splitting=True)

    def _read_layer(self, name: str, kind: type[T]) -> T:
        if (path := self._layers.get(name)) is None:
            return kind()
        try:
            content = json.loads(read_file(path))
        except (ValueError, RecursionError) as error:
            raise damaged(path, error) from error
        if not isinstance(content, kind):
            raise damaged(path, f"it does not hold the model's {name}")
        return content

    def _make_generation_config(self) -> dict[str, Any]:
        given = self._parameters
        config = super()._make_generation_config() | _OLLAMA_DEFAULTS
        config |= {ours: given[theirs] for theirs, ours in _PARAMETERS.items() if theirs in given}
        if isinstance(limit := given.get("num_predict"), int) and limit > 0:
            config["max_new_tokens"] = limit
        return config
