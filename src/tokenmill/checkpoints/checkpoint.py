"""A model's files in Hugging Face's layout, as which every other format is presented too."""

import functools
import hashlib
import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import tokenizers

from tokenmill.checkpoints import safetensors_file, torch_file
from tokenmill.checkpoints.folder import Folder, damaged, parse_json
from tokenmill.checkpoints.overrides import override_config
from tokenmill.checkpoints.quantized.entries import join_modules
from tokenmill.checkpoints.quantized.schemes import Scheme, read_scheme
from tokenmill.checkpoints.tensors import Entry, StoredTensors, Tensor
from tokenmill.checkpoints.vision_tensors import flatten_vision_tensors
from tokenmill.checkpoints.vocabularies import build_tokenizer
from tokenmill.core.errors import LoadError
from tokenmill.core.request import Message

# In order of preference. An index names the shards that stand in for the one file.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# As transformers keeps them in memory, and so as trainers that save a state dict write them.
_STACKS_OF_EXPERTS = (".experts.gate_up_proj", ".experts.up_proj", ".experts.down_proj")
_BIAS = "_bias"  # ends the name of a stack's biases
# Granite publishes such stacks under other names.
_RENAMED_STACKS = {
    "_moe.input_linear.weight": "_moe.experts.gate_up_proj",
    "_moe.output_linear.weight": "_moe.experts.down_proj",
}
_MODULE_FOLDER = re.compile(r"[-\w]*")


class Checkpoint(Folder):
    # Only a Modelfile of Ollama's sets these.
    opening_messages: Sequence[Message] = ()
    stop_strings: Sequence[str] = ()

    def __init__(
        self, folder: Path, commit: str | None = None, weights_name: str | None = None
    ) -> None:
        super().__init__(folder)
        self.commit = commit  # None for local files
        self.weights_name = weights_name  # of their file or index, which may not be fetched
        self.tokenizer_home = self  # which has the tokenizer and the chat template
        self.config_overrides: Mapping[str, Any] = {}

    def read_config(self) -> dict[str, Any]:
        config = self.read_json("config.json")
        if not config and not self.find("config.json"):
            raise no_config(self.folder)
        return override_config(config, self.config_overrides)

    def read_quantization(self) -> Scheme | None:
        return read_scheme(self.read_config(), self.read_json)

    def read_modules(self) -> list[tuple[str, str]]:
        """The class and the folder of each module of sentence-transformers, in order."""
        listed = parse_json(path) if (path := self.find("modules.json")) else []
        if not isinstance(listed, list) or not all(map(_is_module, listed)):
            raise damaged(
                self.folder / "modules.json", "each module needs a type, and a folder here"
            )
        return [(module["type"].rpartition(".")[2], module["path"]) for module in listed]

    def list_module_weights(self, names: Container[str]) -> list[str]:
        """Those among `names`."""
        folders = [path for kind, path in self.read_modules() if kind in ("Dense", "LayerNorm")]
        choices = ([f"{path}/{name}" for name in _WEIGHT_FILES[::2]] for path in folders)
        return [next((name for name in own if name in names), own[0]) for own in choices]

    def read_vision_config(self) -> dict[str, Any]:
        """The config.json that describes its vision tower, if it has one."""
        return self.read_config()

    def add_projector(self, path: Path) -> None:
        raise LoadError("--mmproj is for a GGUF model. Any other has its own tower: leave it out.")

    def read_processor_config(self) -> dict[str, Any]:
        """The settings of its image processor, if it has one."""
        nested = self.read_json("processor_config.json").get("image_processor")
        return nested if isinstance(nested, dict) else self.read_json("preprocessor_config.json")

    def build_tokenizer(self) -> tokenizers.Tokenizer | None:
        return build_tokenizer(self)

    def open_tensors(self, optional_prefix: str) -> StoredTensors:
        entries: dict[str, Entry] = {}
        for name in (*self.list_shards(), *self.list_module_weights(self)):
            reader = safetensors_file if name.endswith(".safetensors") else torch_file
            module = name.removesuffix(Path(name).name)  # such as "2_Dense/"
            listed = reader.list_tensors(self.folder / name)
            entries |= {module + _modern_name(key): entry for key, entry in listed.items()}
        if scheme := self.read_quantization():
            entries = join_modules(entries, scheme)
        entries = flatten_vision_tensors(entries)
        return StoredTensors(self.folder, _unstack_experts(entries), optional_prefix)

    def can_list_tensors(self) -> bool:
        """False for a model on the hub whose weights have not been fetched."""
        is_started = self.weights_name is not None and self.find(self.weights_name) is not None
        return is_started and (self.commit is None or all(map(self.find, self.list_shards())))

    def list_weight_files(self) -> list[Path]:
        return [self.folder / name for name in self.list_shards()]

    def list_shards(self) -> list[str]:
        weights_name = self.weights_name or _WEIGHT_FILES[0]
        if not weights_name.endswith(".json"):
            return [weights_name]
        shards = self.read_json(weights_name).get("weight_map")
        if not isinstance(shards, dict) or not all(
            isinstance(name, str) and name == Path(name).name for name in shards.values()
        ):
            raise damaged(self.folder / weights_name, "weight_map must name files beside it")
        return sorted(set(shards.values()))

    def storage(self) -> tuple[str, str]:
        """The format of the files, and their quantization if they name one."""
        format = "safetensors" if "safetensors" in (self.weights_name or "") else "pytorch"
        method = (self.read_config().get("quantization_config") or {}).get("quant_method", "")
        return format, str(method).upper()

    def digest(self) -> str:
        """Of where the weights are and when they were written, since hashing them takes long."""
        paths = [(self.folder / name).resolve() for name in self.list_shards()]
        return hashlib.sha256(
            ascii([(p, p.stat().st_mtime_ns) for p in paths]).encode()
        ).hexdigest()


def _is_module(module: Any) -> bool:
    if not isinstance(module, dict) or not isinstance(module.get("type"), str):
        return False
    return isinstance(path := module.get("path"), str) and bool(_MODULE_FOLDER.fullmatch(path))


def _modern_name(name: str) -> str:
    """The first BERT checkpoints have TensorFlow's."""
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace(
        "LayerNorm.beta", "LayerNorm.bias"
    )


def _unstack_experts(entries: dict[str, Entry]) -> dict[str, Entry]:
    def read_one(read_all: Callable[[], Tensor], expert: int) -> Tensor:
        return read_all()[expert, ...]

    unstacked = {}
    for name, entry in entries.items():
        for old, new in _RENAMED_STACKS.items():
            name = name.replace(old, new)
        stack = name.removesuffix(_BIAS)
        part, rank = ("weight", 3) if stack == name else ("bias", 2)
        if not stack.endswith(_STACKS_OF_EXPERTS) or len(entry.shape) != rank or 0 in entry.shape:
            unstacked[name] = entry
            continue
        experts, _, module = stack.rpartition(".")
        for expert in range(entry.shape[0]):
            read = functools.partial(read_one, entry.read, expert) if entry.read else None
            own = replace(entry, shape=entry.shape[1:], read=read)
            unstacked[f"{experts}.{expert}.{module}.{part}"] = own
    return unstacked


def choose_weights(names: Container[str]) -> str | None:
    return next((name for name in _WEIGHT_FILES if name in names), None)


def no_config(origin: object) -> LoadError:
    return LoadError(
        f"{origin} has no config.json and no GGUF file. Name a model in one of those formats."
    )
