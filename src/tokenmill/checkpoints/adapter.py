"""The files of a LoRA adapter, as PEFT saves them."""

import functools
import math
import re
from collections.abc import Container
from pathlib import Path
from typing import Any, NoReturn

from tokenmill.checkpoints import safetensors_file, torch_file
from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.checkpoints.tensors import Entry
from tokenmill.core.adapters import MAX_RANK
from tokenmill.core.errors import LoadError

CONFIG_NAME = "adapter_config.json"
_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")

# With any of these set, an adapter is more than a low-rank term beside each matrix.
_REFUSED_OPTIONS = (
    "use_dora", "modules_to_save", "lora_bias", "trainable_token_indices", "layer_replication",
    "alora_invocation_tokens", "use_qalora", "use_bdlora", "arrow_config", "kasa_config",
)  # fmt: skip
# The other ways to start training rewrite the base model's weights.
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_MERGE = "Merge it into its base model with PEFT's merge_and_unload, and serve the result."

_ByPattern = list[tuple[re.Pattern[str], Any]]


class AdapterCheckpoint(Checkpoint):
    """Beside its own files, it may have a tokenizer and a chat template."""

    def __init__(self, origin: str, folder: Path, commit: str | None, names: Container[str]):
        super().__init__(folder, commit, next((n for n in _WEIGHT_FILES if n in names), None))
        self.origin = origin

    def read_config(self) -> NoReturn:
        raise NotAModelError(self)

    @property
    def options(self) -> dict[str, Any]:
        return self.read_json(CONFIG_NAME)

    @property
    def max_rank(self) -> int:
        return max(int(rank) for _, rank in self._ranks)

    def check_options(self) -> None:
        options = self.options
        refused = [name for name in _REFUSED_OPTIONS if options.get(name)]
        refused += ["peft_type"] * (options.get("peft_type") != "LORA")
        refused += ["bias"] * (options.get("bias") not in (None, "none"))
        refused += ["init_lora_weights"] * (options.get("init_lora_weights") not in _PLAIN_STARTS)
        for name in refused:
            raise LoadError(
                f"The adapter {self.origin} has {name} = {options.get(name)!r:.80}, which "
                f"Tokenmill does not support. {_MERGE}"
            )
        for _, rank in self._ranks:
            if type(rank) is not int or not 0 < rank <= MAX_RANK:
                raise self._invalid("r and rank_pattern", f"whole numbers from 1 to {MAX_RANK}")
        for _, alpha in self._alphas:
            if type(alpha) not in (int, float) or not abs(alpha) < 2.0**64:
                raise self._invalid("lora_alpha and alpha_pattern", "numbers")

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        """`module` is named as in transformers."""
        rank, alpha = (
            next(value for pattern, value in patterns if pattern.fullmatch(module))
            for patterns in (self._ranks, self._alphas)
        )
        return rank, alpha / (math.sqrt(rank) if self.options.get("use_rslora") else rank)

    def list_tensors(self) -> dict[str, Entry]:
        """Named as in transformers."""
        (name,) = self.list_shards()
        reader = safetensors_file if name.endswith(".safetensors") else torch_file
        entries = reader.list_tensors(self.folder / name)
        return {name.removeprefix("base_model.model."): own for name, own in entries.items()}

    @functools.cached_property
    def _ranks(self) -> _ByPattern:
        return self._read_patterns("rank_pattern", "r")

    @functools.cached_property
    def _alphas(self) -> _ByPattern:
        return self._read_patterns("alpha_pattern", "lora_alpha")

    def _read_patterns(self, key: str, default_key: str) -> _ByPattern:
        """A pattern matches whole dotted parts at a name's end. The last one matches any name."""
        default = 8 if self.options.get(default_key) is None else self.options[default_key]
        try:
            patterns = [*(self.options.get(key) or {}).items(), ("(?s:.*)", default)]
            return [(re.compile(rf"(.*\.)?({own})"), value) for own, value in patterns]
        except (AttributeError, re.error, RecursionError, OverflowError):
            raise self._invalid(key, "an object whose keys are regular expressions") from None

    def _invalid(self, keys: str, expected: str) -> LoadError:
        return LoadError(f"In {self.folder / CONFIG_NAME}, {keys} must be {expected}.")


class NotAModelError(LoadError):
    """An adapter was named in the place of a model."""

    def __init__(self, adapter: AdapterCheckpoint) -> None:
        base = adapter.options.get("base_model_name_or_path")
        super().__init__(
            f"{adapter.origin} is a LoRA adapter, and not a whole model. Name its base model"
            f"{f', {base!s:.200},' if base else ''} and give the adapter to --lora-modules."
        )
        self.adapter = adapter
