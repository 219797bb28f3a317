"""The settings of a model and of a server. Each is a flag of the CLI and a keyword in Python."""

import difflib
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self, get_args, get_origin

from tokenmill.core.errors import InvalidRequestError, LoadError
from tokenmill.core.request import SamplingParams

DtypeName = Literal["float32", "float16", "bfloat16"]
Quantization = Literal["none", "int8", "int4"]

# vLLM's other spellings.
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_MAX_THREADS = 1024
SAMPLING_DEFAULTS = (
    "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_new_tokens",
)  # fmt: skip


def _setting(default: Any, description: str, *, is_secret: bool = False) -> Any:
    return field(default=default, repr=not is_secret, metadata={"help": description})


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    model: str
    revision: str | None = _setting(None, "Hub branch, tag or commit to download and load.")
    require_revision: bool = _setting(
        False, "Refuse a hub model unless --revision is a whole commit hash."
    )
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
    override_generation_config: Mapping[str, Any] | None = _setting(
        None,
        "Sampling defaults, as JSON: temperature, top_p, top_k, min_p, repetition_penalty and "
        "max_new_tokens. Default: the checkpoint's.",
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
    min_gpus: int = _setting(0, "GPUs that the machine must have. Checked at start.")
    min_gpu_memory: str | int | None = _setting(
        None, "Memory that each of those GPUs must have, such as 24GB."
    )
    min_memory: str | int | None = _setting(
        None, "Memory that the machine must have, such as 16GiB. Checked at start."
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
            raise LoadError(f"There is no setting {name!r}. {suggest(name, names)}")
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
        if not (type(self.min_gpus) is int and self.min_gpus >= 0):
            raise LoadError(f"--min-gpus must be a whole number from 0, not {self.min_gpus!r}.")
        if self.replica_range[0] > self.replica_range[1]:
            raise LoadError("--max-replicas cannot be below --replicas, which is the fewest.")
        for name in ("step_timeout", "upstream_timeout", "scale_down_delay", "cluster_timeout"):
            _check_seconds(self, name)
        _check_sampling_defaults(self.override_generation_config or {})
        _ = self.kv_cache_bytes, self.min_memory_bytes, self.min_gpu_memory_bytes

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
        return _size_bytes(self, "kv_cache_memory")

    @property
    def min_memory_bytes(self) -> int | None:
        return _size_bytes(self, "min_memory")

    @property
    def min_gpu_memory_bytes(self) -> int | None:
        return _size_bytes(self, "min_gpu_memory")


@dataclass(frozen=True, kw_only=True)
class HostingConfig:
    """How a server keeps one of its models."""

    alias: tuple[str, ...] = _setting((), "Another name that requests may use. Can be repeated.")
    keep_loaded: bool = _setting(False, "Load the model at start, and never unload it.")
    idle_timeout: float | None = _setting(
        None,
        "Seconds without a request after which the model is unloaded. "
        "Default: 900, but never for the first model.",
    )

    def __post_init__(self) -> None:
        if self.idle_timeout is not None:
            _check_seconds(self, "idle_timeout")


@dataclass(frozen=True, kw_only=True)
class ListenerConfig:
    """The ports and the process of `tokenmill serve`."""

    host: str = _setting("127.0.0.1", "Address to listen on.")
    port: int = _setting(8000, "Port for HTTP. 0 picks a free one.")
    grpc_port: int | None = _setting(None, "Also serve Triton's gRPC, on this port.")
    ssl_certfile: str | None = _setting(None, "Serve TLS with this PEM certificate chain.")
    ssl_keyfile: str | None = _setting(
        None, "Its private key, unencrypted. Default: in the certificate's file."
    )
    drain_timeout: float = _setting(
        20.0, "Seconds that running replies get to finish after SIGTERM or Ctrl-C."
    )
    client_timeout: float = _setting(
        60.0, "Seconds after which a client that stalls, sending or reading, is dropped."
    )
    log_format: Literal["text", "json"] = _setting("text", "The form of the log's lines.")

    def __post_init__(self) -> None:
        for name in ("port", "grpc_port"):
            if not 0 <= (port := getattr(self, name) or 0) <= 65535:
                raise LoadError(f"{flag(name)} is from 0 to 65535, not {port}.")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise LoadError("--ssl-keyfile needs --ssl-certfile.")
        _check_choices(self)
        for name in ("drain_timeout", "client_timeout"):
            _check_seconds(self, name)


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    """Each is a flag of `tokenmill serve` and a keyword of `create_app`."""

    api_key: tuple[str, ...] = _setting(
        (), "A key that clients must send. Can be repeated.", is_secret=True
    )
    api_key_file: str | None = _setting(None, "A file of such keys, one on each line.")
    allowed_origins: tuple[str, ...] = _setting(
        (), "An origin whose web pages may call the server, or *. Can be repeated."
    )
    max_concurrent_requests: int | None = _setting(
        None, "Answer requests beyond this many with 429. Default: they all queue."
    )
    disable_log_requests: bool = _setting(False, "Log no line for each request.")
    disable_log_stats: bool = _setting(False, "Log no throughput line.")
    memory_budget: str | int | None = _setting(
        None,
        "Most memory for the weights and KV caches of all loaded models, such as 12GiB. "
        "Default: with several models, 85% of what is free at start.",
    )
    swap_timeout: float = _setting(
        300.0, "Seconds that a model waits for a busy one to give up its memory."
    )
    return_tokens_as_token_ids: bool = _setting(
        False, "Write the tokens in logprobs as token_id:123, unless a request says otherwise."
    )
    generate_dialect: Literal["tgi", "ipex"] = _setting(
        "tgi", "Whose reply a /generate body gets if it could be TGI's or IPEX-LLM's."
    )
    vllm_stream_separator: Literal["nul", "newline"] = _setting(
        "nul", "What ends each piece of a stream from vLLM's old /generate."
    )

    @property
    def memory_budget_bytes(self) -> int | None:
        return _size_bytes(self, "memory_budget")

    def __post_init__(self) -> None:
        _check_choices(self)
        _check_seconds(self, "swap_timeout")
        if (most := self.max_concurrent_requests) is not None and most < 1:
            raise LoadError(f"--max-concurrent-requests must be at least 1, not {most}.")
        _ = self.memory_budget_bytes


def _check_choices(config: ModelConfig | ListenerConfig | ServerConfig) -> None:
    for setting in fields(config):
        value = getattr(config, setting.name)
        if get_origin(setting.type) is Literal and value not in get_args(setting.type):
            choices = ", ".join(get_args(setting.type))
            raise LoadError(f"{flag(setting.name)} must be one of {choices}, not {value!r}.")


def _check_seconds(config: object, name: str) -> None:
    value = getattr(config, name)
    if not (isinstance(value, int | float) and 0 < value < 1e9):
        raise LoadError(f"{flag(name)} takes seconds, above 0, not {value!r}.")


def _check_sampling_defaults(values: Mapping[str, Any]) -> None:
    origin = flag("override_generation_config")
    for name in values.keys() - SAMPLING_DEFAULTS:
        raise LoadError(f"{origin} has no key {name!r}. {suggest(name, SAMPLING_DEFAULTS)}")
    try:
        SamplingParams(**{name.replace("_new", ""): value for name, value in values.items()})
    except InvalidRequestError as error:
        raise LoadError(f"In {origin}, {error}") from None


def _size_bytes(config: object, name: str) -> int | None:
    if (value := getattr(config, name)) is None:
        return None
    size = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", str(value).lower())
    if not size:
        raise LoadError(f"{flag(name)} takes a size like 24MiB or 4GB, not {value!r}.")
    number, prefix, is_binary = size.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(float(number) * (1024 if is_binary else 1000) ** power)


def suggest(wrong: str, names: Iterable[str]) -> str:
    """The cure for a name that is not one of `names`."""
    known = list(names)
    nearest = difflib.get_close_matches(wrong, known, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Known: {', '.join(known)}."


def flag(setting_name: str) -> str:
    return "--" + setting_name.replace("_", "-")
