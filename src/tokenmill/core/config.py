"""The settings of a model. Each is a flag of the CLI and a keyword in Python."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, Self

from tokenmill.core.adapters import MAX_RANK, split_lora_module
from tokenmill.core.errors import InvalidRequestError, LoadError
from tokenmill.core.sampling_params import SamplingParams
from tokenmill.core.settings import check_choices, check_seconds, flag, setting, size_bytes, suggest
from tokenmill.core.speculative_config import SpeculativeConfig

DtypeName = Literal["float32", "float16", "bfloat16"]
Quantization = Literal["none", "int8", "int4"]

# vLLM's other spellings.
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_MAX_THREADS = 1024
DEFAULT_MAX_SEQUENCES = 256
DEFAULT_GPU_LORA_RANK = 16
SAMPLING_DEFAULTS = (
    "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_new_tokens",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    model: str
    revision: str | None = setting(None, "Hub branch, tag or commit to download and load.")
    require_revision: bool = setting(
        False, "Refuse a hub model unless --revision is a whole commit hash."
    )
    hf_token: str | None = setting(None, "Token for the hub. Default: $HF_TOKEN.", is_secret=True)
    download_dir: str | None = setting(None, "Hub cache folder. Default: Hugging Face's own.")
    load_format: Literal["auto", "safetensors", "dummy"] = setting(
        "auto", "'dummy' makes random weights from config.json alone, for benchmarks."
    )
    hf_overrides: Mapping[str, Any] | None = setting(
        None, "Keys that replace those of config.json, as JSON."
    )
    convert: Literal["auto", "none", "embed", "classify"] = setting(
        "auto", "Use a language model as an embedder or a reranker. Default: as its files say."
    )
    pooler_config: Mapping[str, Any] | None = setting(
        None, "An embedder's pooling_type (CLS, MEAN or LAST) and normalize, as JSON."
    )
    served_model_name: str | None = setting(None, "Name in the API. Default: MODEL as typed.")
    chat_template: str | None = setting(
        None, "Jinja chat template, as a file or as text. Default: the checkpoint's."
    )
    default_chat_template_kwargs: Mapping[str, Any] | None = setting(
        None, "Variables for the chat template, as JSON. A request's own take precedence."
    )
    chat_template_content_format: Literal["auto", "string", "openai"] = setting(
        "auto", "Whether the template gets a message as one string or as a list of parts."
    )
    allow_control_tokens: bool = setting(
        False, "Let a control token that is spelled inside a message act as that token."
    )
    generation_config: str = setting(
        "auto", "Sampling defaults: the checkpoint's, 'vllm' for neutral ones, or a folder's."
    )
    override_generation_config: Mapping[str, Any] | None = setting(
        None,
        "Sampling defaults, as JSON: temperature, top_p, top_k, min_p, repetition_penalty and "
        "max_new_tokens. Default: the checkpoint's.",
    )
    seed: int | None = setting(
        None, "Seeds the requests that bring no seed, in order of arrival. Default: random."
    )
    truncate: bool = setting(
        False,
        "Drop a chat's oldest turns, a prompt's start or the end of a text to embed, "
        "instead of refusing it.",
    )
    tool_call_parser: str | None = setting(
        None, "Format of tool calls. Default: recognised from the chat template."
    )
    enable_auto_tool_choice: bool = setting(False, "Accepted as in vLLM; tools are always on.")
    tokenizer: str | None = setting(
        None, "Hub id or folder of the tokenizer and chat template. Default: the model's."
    )
    tokenizer_revision: str | None = setting(None, "Hub branch, tag or commit of the tokenizer.")
    trust_remote_code: bool = setting(
        False, "Let transformers run a checkpoint's own code, for a family that we lack."
    )
    language_model_only: bool = setting(
        False, "Leave out a model's vision tower. It then reads only text."
    )
    mmproj: str | None = setting(
        None,
        "The GGUF file of a vision tower. Default: the one in the model's folder or repository.",
    )
    mm_processor_kwargs: Mapping[str, Any] | None = setting(
        None, "Keys that replace those of preprocessor_config.json, as JSON."
    )
    max_images: int = setting(100, "Most images in one prompt.")
    max_image_size: str | int | None = setting(
        None, "Largest file of an image, such as 5MB. Default: 20MiB."
    )
    max_image_pixels: int = setting(64_000_000, "Most pixels in an image, before it is resized.")
    allowed_media_domains: tuple[str, ...] = setting(
        (), "A host that images may be fetched from. Can be repeated. Default: none."
    )
    allowed_local_media_path: str | None = setting(
        None, "A folder whose images a request may name by a file:// URL. Default: none."
    )
    media_timeout: float = setting(10.0, "Seconds in which a prompt's images must be fetched.")
    device: Literal["auto", "cpu", "cuda"] = setting("auto", "Where the model runs.")
    tensor_parallel_size: int = setting(1, "GPUs that the model is split over. Implies cuda.")
    gpu_memory_utilization: float = setting(
        0.9, "Most of a GPU's memory that the weights and the KV cache take, from 0 to 1."
    )
    min_gpus: int = setting(0, "GPUs that the machine must have. Checked at start.")
    min_gpu_memory: str | int | None = setting(
        None, "Memory that each of those GPUs must have, such as 24GB."
    )
    min_memory: str | int | None = setting(
        None, "Memory that the machine must have, such as 16GiB. Checked at start."
    )
    dtype: Literal["auto", "float32", "float16", "bfloat16", "half", "float"] = setting(
        "auto", "Precision of the weights. 'auto' keeps the checkpoint's."
    )
    quantization: Quantization = setting("none", "Quantize the weights while loading them.")
    kernels: str | None = setting(None, "CPU kernel set. Default: the fastest that can run here.")
    threads: int | None = setting(None, "Compute threads. Default: the usable physical cores.")
    max_model_len: int | None = setting(
        None, "Most tokens in a prompt and its reply. Default: the model's context."
    )
    max_num_seqs: int | None = setting(
        None, "Most sequences that run at once. Default: 256, or 8 through transformers."
    )
    max_num_batched_tokens: int | None = setting(
        None, "Most tokens computed in one step. Default: 256, or 2048 on a GPU."
    )
    kv_cache_memory: str | int | None = setting(
        None, "Size of the KV cache, such as 24MiB or 4GB. Default: from the free memory."
    )
    kv_cache_dtype: Literal["auto", "int8"] = setting(
        "auto", "'int8' fits nearly twice the tokens in the KV cache. 'auto' follows --dtype."
    )
    enable_prefix_caching: bool = setting(
        True, "Reuse the KV cache of earlier requests. The output is the same."
    )
    prefix_cache_dir: str | None = setting(
        None, "Folder that keeps the KV cache of long prompts across restarts. Default: none."
    )
    prefix_cache_size: str | int = setting("10GiB", "Most that the cache in that folder takes.")
    speculation: Literal["off", "lookup"] = setting(
        "lookup", "'lookup' drafts tokens from the text so far. The output is the same."
    )
    speculative_config: Mapping[str, Any] | None = setting(
        None, 'Drafts from a model, as JSON: {"model": "A/SMALLER-ONE"}, or {"method": "mtp"}.'
    )
    enable_lora: bool = setting(False, "Let requests use LoRA adapters.")
    lora_modules: tuple[str, ...] = setting(
        (), "An adapter to serve, as NAME=PATH, with a folder or a hub id. Can be repeated."
    )
    max_loras: int | None = setting(
        None, "Most adapters in one step. Default: any number, or 4 on a GPU."
    )
    max_lora_rank: int | None = setting(
        None, "Highest rank of an adapter. Default: 512, or on a GPU, 16 or that of --lora-modules."
    )
    max_cpu_loras: int = setting(
        32, "Most adapters kept in memory, if above --max-loras. Others are read again when used."
    )
    step_timeout: float = setting(
        60.0, "Seconds after which a step counts as stuck; more, if the last one was slow."
    )
    replicas: int | None = setting(None, "Run this many engines, on Ray Serve.")
    max_replicas: int | None = setting(None, "Add replicas under load, up to this many.")
    requests_per_replica: int = setting(16, "The load that adding and removing replicas aims at.")
    scale_down_delay: float = setting(300.0, "Seconds of low load before a replica is drained.")
    ray_address: str | None = setting(
        None, "Ray cluster to join: its head's HOST:PORT, or auto. Default: start a private one."
    )
    cluster_timeout: float = setting(
        30.0, "Seconds for that cluster to answer, and again to have room for the replicas."
    )
    upstream_model: str | None = setting(
        None, "Model to ask a fronted OpenAI-compatible server for. Default: its only one."
    )
    upstream_api_key: str | None = setting(
        None,
        "Bearer token for a fronted server. Default: $TOKENMILL_UPSTREAM_API_KEY.",
        is_secret=True,
    )
    upstream_timeout: float = setting(300.0, "Seconds that a fronted server may stay silent.")
    upstream_tensors: str | None = setting(
        None, "A fronted Triton model's own tensor names: text_input=PROMPT,text_output=TEXT."
    )
    upstream_layout: Callable[..., Any] | None = None  # Python only: a `Layout` class

    @classmethod
    def from_keywords(cls, model: str | os.PathLike[str], settings: dict[str, Any]) -> Self:
        """Takes None as "not given", paths as strings, and names the nearest key to a typo."""
        names = [each.name for each in fields(cls)]
        for name in settings.keys() - names:
            raise LoadError(f"There is no setting {name!r}. {suggest(name, names)}")
        given = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value
            for name, value in {"model": model, **settings}.items()
            if value is not None
        }
        return cls(**given)

    def __post_init__(self) -> None:
        check_choices(self)
        for name in (
            "threads",
            "tensor_parallel_size",
            "max_model_len",
            "max_num_seqs",
            "max_num_batched_tokens",
            "max_loras",
            "max_lora_rank",
            "max_cpu_loras",
            "max_images",
            "max_image_pixels",
            "replicas",
            "max_replicas",
            "requests_per_replica",
        ):
            value = getattr(self, name)
            if value is not None and not (type(value) is int and value > 0):
                raise LoadError(f"{flag(name)} must be a positive whole number, not {value!r}.")
        if self.seed is not None and type(self.seed) is not int:
            raise LoadError(f"--seed must be a whole number, not {self.seed!r}.")
        for name in (
            "hf_overrides",
            "pooler_config",
            "default_chat_template_kwargs",
            "override_generation_config",
            "speculative_config",
        ):
            if not isinstance(getattr(self, name), Mapping | None):
                raise LoadError(f"{flag(name)} takes a JSON object, or a dict in Python.")
        self._check_images()
        if (self.threads or 0) > _MAX_THREADS:
            raise LoadError(f"--threads can be at most {_MAX_THREADS}; one per core is best.")
        if (self.max_lora_rank or 0) > MAX_RANK:
            raise LoadError(f"--max-lora-rank can be at most {MAX_RANK}.")
        if len(self.lora_origins) < len(self.lora_modules):
            raise LoadError("Two of --lora-modules have one name. Give each its own.")
        share = self.gpu_memory_utilization
        if not (isinstance(share, int | float) and 0 < share <= 1):
            raise LoadError(f"--gpu-memory-utilization is above 0 and at most 1, not {share!r}.")
        if self.tensor_parallel_size > 1:
            if self.device == "cpu":
                raise LoadError("--tensor-parallel-size needs GPUs. On a CPU, use --threads.")
            object.__setattr__(self, "device", "cuda")
        if not (type(self.min_gpus) is int and self.min_gpus >= 0):
            raise LoadError(f"--min-gpus must be a whole number from 0, not {self.min_gpus!r}.")
        if self.replica_range[0] > self.replica_range[1]:
            raise LoadError("--max-replicas cannot be below --replicas, which is the fewest.")
        for name in ("step_timeout", "upstream_timeout", "scale_down_delay", "cluster_timeout"):
            check_seconds(self, name)
        if self.prefix_cache_dir and not self.enable_prefix_caching:
            raise LoadError("--prefix-cache-dir needs --enable-prefix-caching. Drop one of them.")
        _check_sampling_defaults(self.override_generation_config or {})
        _ = self.prefix_cache_bytes, self.model_drafts
        _ = self.kv_cache_bytes, self.min_memory_bytes, self.min_gpu_memory_bytes

    def _check_images(self) -> None:
        check_seconds(self, "media_timeout")
        _ = self.max_image_bytes
        if not isinstance(self.mm_processor_kwargs, Mapping | None):
            raise LoadError("--mm-processor-kwargs takes a JSON object, or a dict in Python.")
        domains = self.allowed_media_domains
        if not isinstance(domains, list | tuple) or any(set("/*") & set(str(d)) for d in domains):
            raise LoadError(
                "--allowed-media-domains takes a list of hosts, such as example.com or "
                f"localhost:8080, not {domains!r}."
            )
        object.__setattr__(self, "allowed_media_domains", tuple(map(str, domains)))
        if (folder := self.allowed_local_media_path) is not None and not folder:
            raise LoadError("--allowed-local-media-path is empty. Name a folder.")

    @property
    def max_image_bytes(self) -> int:
        return size_bytes(self, "max_image_size") or 20 * 2**20

    @property
    def is_replicated(self) -> bool:
        return bool(self.replicas or self.max_replicas or self.ray_address)

    @property
    def replica_range(self) -> tuple[int, int]:
        """The fewest and the most."""
        return self.replicas or 1, self.max_replicas or self.replicas or 1

    @property
    def max_sequences(self) -> int:
        return self.max_num_seqs or DEFAULT_MAX_SEQUENCES

    @property
    def max_step_tokens(self) -> int:
        return self.max_num_batched_tokens or (2048 if self.device == "cuda" else 256)

    @property
    def model_drafts(self) -> SpeculativeConfig | None:
        wanted = SpeculativeConfig.read(self.speculative_config or {})
        return None if self.speculation == "off" else wanted

    @property
    def uses_lora(self) -> bool:
        return self.enable_lora or bool(self.lora_modules)

    @property
    def lora_origins(self) -> dict[str, str]:
        """By name."""
        return dict(map(split_lora_module, self.lora_modules))

    @property
    def max_running_adapters(self) -> int:
        return self.max_loras or (4 if self.device == "cuda" else self.max_sequences)

    @property
    def max_held_adapters(self) -> int:
        return max(self.max_cpu_loras, self.max_loras or 0)

    @property
    def forced_dtype(self) -> str | None:
        return None if self.dtype == "auto" else _DTYPE_ALIASES.get(self.dtype, self.dtype)

    @property
    def kv_cache_bytes(self) -> int | None:
        return size_bytes(self, "kv_cache_memory")

    @property
    def prefix_cache_bytes(self) -> int:
        return size_bytes(self, "prefix_cache_size") or 0

    @property
    def min_memory_bytes(self) -> int | None:
        return size_bytes(self, "min_memory")

    @property
    def min_gpu_memory_bytes(self) -> int | None:
        return size_bytes(self, "min_gpu_memory")


def _check_sampling_defaults(values: Mapping[str, Any]) -> None:
    origin = flag("override_generation_config")
    for name in values.keys() - SAMPLING_DEFAULTS:
        raise LoadError(f"{origin} has no key {name!r}. {suggest(name, SAMPLING_DEFAULTS)}")
    try:
        SamplingParams(**{name.replace("_new", ""): value for name, value in values.items()})
    except InvalidRequestError as error:
        raise LoadError(f"In {origin}, {error}") from None
