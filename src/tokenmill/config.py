"""The settings of a model and of a server. Each is a flag of the CLI and a keyword in Python."""

import difflib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self, get_args, get_origin

from tokenmill.errors import LoadError

DtypeName = Literal["float32", "float16", "bfloat16"]
Quantization = Literal["none", "int8", "int4"]

# vLLM's other spellings.
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_MAX_THREADS = 1024


def _setting(default: Any, description: str, *, is_secret: bool = False) -> Any:
    return field(default=default, repr=not is_secret, metadata={"help": description})


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    model: str
    revision: str | None = _setting(None, "Hub branch, tag or commit to download and load.")
    download_dir: str | None = _setting(None, "Hub cache folder. Default: Hugging Face's own.")
    load_format: Literal["auto", "safetensors", "dummy"] = _setting(
        "auto", "'dummy' makes random weights from config.json alone, for benchmarks."
    )
    served_model_name: str | None = _setting(None, "Name in the API. Default: MODEL as typed.")
    chat_template: str | None = _setting(
        None, "Jinja chat template, as a file or as text. Default: the checkpoint's."
    )
    allow_control_tokens: bool = _setting(
        False, "Let a control token that is spelled inside a message act as that token."
    )
    truncate: bool = _setting(
        False, "Drop a chat's oldest turns, or a prompt's start, instead of refusing it."
    )
    tool_call_parser: str | None = _setting(
        None, "Format of tool calls. Default: recognised from the chat template."
    )
    enable_auto_tool_choice: bool = _setting(False, "Accepted as in vLLM; tools are always on.")
    tokenizer: str | None = _setting(
        None, "Hub id or folder of the tokenizer and chat template. Default: the model's."
    )
    trust_remote_code: bool = _setting(
        False, "Let transformers run a checkpoint's own code, for a family that we lack."
    )
    device: Literal["auto", "cpu", "cuda"] = _setting("auto", "Where the model runs.")
    tensor_parallel_size: int = _setting(1, "GPUs that the model is split over.")
    gpu_memory_utilization: float = _setting(
        0.9, "Most of a GPU's memory that the weights and the KV cache take, from 0 to 1."
    )
    dtype: Literal["auto", "float32", "float16", "bfloat16", "half", "float"] = _setting(
        "auto", "Precision of the weights. 'auto' keeps the checkpoint's."
    )
    quantization: Quantization = _setting("none", "Quantize the weights while loading them.")
    kernels: str | None = _setting(None, "CPU kernel set. Default: the fastest that can run here.")
    threads: int | None = _setting(None, "Compute threads. Default: the usable physical cores.")
    max_model_len: int | None = _setting(
        None, "Most tokens in a prompt and its reply. Default: the model's context."
    )
    max_num_seqs: int = _setting(256, "Most sequences that run at once; the rest wait.")
    max_num_batched_tokens: int | None = _setting(
        None, "Most tokens computed in one step. Default: 256, or 2048 on a GPU."
    )
    kv_cache_memory: str | int | None = _setting(
        None, "Size of the KV cache, such as 24MiB or 4GB. Default: from the free memory."
    )
    speculation: Literal["off", "lookup"] = _setting(
        "lookup", "'lookup' drafts tokens from the text so far. The output is the same."
    )
    step_timeout: float = _setting(
        60.0, "Seconds after which a step counts as stuck; more, if the last one was slow."
    )
    replicas: int | None = _setting(None, "Run this many engines, on Ray Serve.")
    max_replicas: int | None = _setting(None, "Add replicas under load, up to this many.")
    requests_per_replica: int = _setting(16, "The load that adding and removing replicas aims at.")
    scale_down_delay: float = _setting(300.0, "Seconds of low load before a replica is drained.")
    ray_address: str | None = _setting(
        None, "Ray cluster to join: its head's HOST:PORT, or auto. Default: start a private one."
    )
    cluster_timeout: float = _setting(
        30.0, "Seconds for that cluster to answer, and again to have room for the replicas."
    )
    upstream_model: str | None = _setting(
        None, "Model to ask a fronted OpenAI-compatible server for. Default: its only one."
    )
    upstream_api_key: str | None = _setting(
        None,
        "Bearer token for a fronted server. Default: $TOKENMILL_UPSTREAM_API_KEY.",
        is_secret=True,
    )
    upstream_timeout: float = _setting(300.0, "Seconds that a fronted server may stay silent.")
    upstream_tensors: str | None = _setting(
        None, "A fronted Triton model's own tensor names: text_input=PROMPT,text_output=TEXT."
    )
    upstream_layout: Callable[..., Any] | None = None  # Python only: a `Layout` class

    @classmethod
    def from_keywords(cls, model: str | os.PathLike[str], settings: dict[str, Any]) -> Self:
        """Takes None as "not given", paths as strings, and names the nearest key to a typo."""
        names = [setting.name for setting in fields(cls)]
        for name in settings.keys() - names:
            nearest = difflib.get_close_matches(name, names, n=1)
            cure = f"Did you mean {nearest[0]!r}?" if nearest else f"Known: {', '.join(names)}."
            raise LoadError(f"There is no setting {name!r}. {cure}")
        given = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value
            for name, value in {"model": model, **settings}.items()
            if value is not None
        }
        return cls(**given)

    def __post_init__(self) -> None:
        _check_choices(self)
        for name in (
            "threads",
            "tensor_parallel_size",
            "max_model_len",
            "max_num_seqs",
            "max_num_batched_tokens",
            "replicas",
            "max_replicas",
            "requests_per_replica",
        ):
            value = getattr(self, name)
            if value is not None and not (type(value) is int and value > 0):
                raise LoadError(f"{flag(name)} must be a positive whole number, not {value!r}.")
        if (self.threads or 0) > _MAX_THREADS:
            raise LoadError(f"--threads can be at most {_MAX_THREADS}; one per core is best.")
        share = self.gpu_memory_utilization
        if not (isinstance(share, int | float) and 0 < share <= 1):
            raise LoadError(f"--gpu-memory-utilization is above 0 and at most 1, not {share!r}.")
        if self.tensor_parallel_size > 1 and self.device != "cuda":
            raise LoadError("--tensor-parallel-size needs --device cuda. On a CPU, use --threads.")
        for name in ("step_timeout", "upstream_timeout", "scale_down_delay", "cluster_timeout"):
            timeout_s = getattr(self, name)
            if not (isinstance(timeout_s, int | float) and 0 < timeout_s < 1e9):
                raise LoadError(f"{flag(name)} takes seconds, above 0, not {timeout_s!r}.")
        if self.max_replicas and self.max_replicas < (self.replicas or 1):
            raise LoadError("--max-replicas cannot be below --replicas, which is the minimum.")
        if self.is_replicated and "://" in self.model:
            raise LoadError("A fronted server cannot have replicas here. Leave out their flags.")
        _ = self.kv_cache_bytes

    @property
    def is_replicated(self) -> bool:
        return bool(self.replicas or self.max_replicas or self.ray_address)

    @property
    def replica_range(self) -> tuple[int, int]:
        """The fewest and the most."""
        return self.replicas or 1, self.max_replicas or self.replicas or 1

    @property
    def max_step_tokens(self) -> int:
        return self.max_num_batched_tokens or (2048 if self.device == "cuda" else 256)

    @property
    def forced_dtype(self) -> str | None:
        return None if self.dtype == "auto" else _DTYPE_ALIASES.get(self.dtype, self.dtype)

    @property
    def kv_cache_bytes(self) -> int | None:
        if self.kv_cache_memory is None:
            return None
        size = re.fullmatch(
            r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", str(self.kv_cache_memory).lower()
        )
        if not size:
            raise LoadError(
                f"--kv-cache-memory takes a size like 24MiB or 4GB, not {self.kv_cache_memory!r}."
            )
        number, prefix, is_binary = size.groups()
        power = "kmgt".index(prefix) + 1 if prefix else 0
        return int(float(number) * (1024 if is_binary else 1000) ** power)


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    """Each is a flag of `tokenmill serve` and a keyword of `create_app`."""

    return_tokens_as_token_ids: bool = _setting(
        False, "Write the tokens in logprobs as token_id:123, unless a request says otherwise."
    )
    generate_dialect: Literal["tgi", "ipex"] = _setting(
        "tgi", "Whose reply a /generate body gets if it could be TGI's or IPEX-LLM's."
    )
    vllm_stream_separator: Literal["nul", "newline"] = _setting(
        "nul", "What ends each piece of a stream from vLLM's old /generate."
    )

    @classmethod
    def take_from(cls, settings: dict[str, Any]) -> Self:
        """Leaves the model's settings behind."""
        return cls(**{s.name: settings.pop(s.name) for s in fields(cls) if s.name in settings})

    def __post_init__(self) -> None:
        _check_choices(self)


def _check_choices(config: ModelConfig | ServerConfig) -> None:
    for setting in fields(config):
        value = getattr(config, setting.name)
        if get_origin(setting.type) is Literal and value not in get_args(setting.type):
            choices = ", ".join(get_args(setting.type))
            raise LoadError(f"{flag(setting.name)} must be one of {choices}, not {value!r}.")


def flag(setting_name: str) -> str:
    return "--" + setting_name.replace("_", "-")
