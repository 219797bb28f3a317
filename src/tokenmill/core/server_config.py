"""The settings of a server, and of how it keeps each model."""

import os
import re
from dataclasses import dataclass
from typing import Literal

from tokenmill.core.errors import LoadError
from tokenmill.core.resources import total_memory_bytes
from tokenmill.core.settings import check_choices, check_seconds, flag, setting, size_bytes

HUB_SCHEME = "hf://"


@dataclass(frozen=True, kw_only=True)
class HostingConfig:
    """How a server keeps one of its models."""

    alias: tuple[str, ...] = setting((), "Another name that requests may use. Can be repeated.")
    keep_loaded: bool = setting(False, "Load the model at start, and never unload it.")
    idle_timeout: float | None = setting(
        None,
        "Seconds without a request after which the model is unloaded. "
        "Default: 900, but never for the first model.",
    )

    def __post_init__(self) -> None:
        if self.idle_timeout is not None:
            check_seconds(self, "idle_timeout")


@dataclass(frozen=True, kw_only=True)
class ListenerConfig:
    """The ports and the process of `tokenmill serve`."""

    host: str = setting("127.0.0.1", "Address to listen on.")
    port: int = setting(8000, "Port for HTTP. 0 picks a free one.")
    grpc_port: int | None = setting(None, "Also serve Triton's gRPC, on this port.")
    ssl_certfile: str | None = setting(None, "Serve TLS with this PEM certificate chain.")
    ssl_keyfile: str | None = setting(
        None, "Its private key, unencrypted. Default: in the certificate's file."
    )
    drain_timeout: float = setting(
        20.0, "Seconds that running replies get to finish after SIGTERM or Ctrl-C."
    )
    client_timeout: float = setting(
        60.0, "Seconds after which a client that stalls, sending or reading, is dropped."
    )
    log_format: Literal["text", "json"] = setting("text", "The form of the log's lines.")

    def __post_init__(self) -> None:
        for name in ("port", "grpc_port"):
            if not 0 <= (port := getattr(self, name) or 0) <= 65535:
                raise LoadError(f"{flag(name)} is from 0 to 65535, not {port}.")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise LoadError("--ssl-keyfile needs --ssl-certfile.")
        check_choices(self)
        for name in ("drain_timeout", "client_timeout"):
            check_seconds(self, name)


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    """Each is a flag of `tokenmill serve` and a keyword of `create_app`."""

    api_key: tuple[str, ...] = setting(
        (), "A key that clients must send. Can be repeated.", is_secret=True
    )
    api_key_file: str | None = setting(None, "A file of such keys, one on each line.")
    allowed_origins: tuple[str, ...] = setting(
        (), "An origin whose web pages may call the server, or *. Can be repeated."
    )
    allow_pull: bool = setting(
        False, "Let clients download models from Hugging Face, if the server was given none."
    )
    allowed_lora_paths: tuple[str, ...] = setting(
        (), "A folder or hf://OWNER that clients may load adapters from. Can be repeated."
    )
    max_concurrent_requests: int | None = setting(
        None, "Answer requests beyond this many with 429. Default: they all queue."
    )
    max_request_memory: str | int | None = setting(
        None,
        "Most memory that one request may take outside the model, such as 1GiB. "
        "Default: 1/128 of the machine's, from 256MiB to 2GiB.",
    )
    request_memory_pool: str | int | None = setting(
        None,
        "Memory that requests share outside the model. Further ones wait. "
        "Default: 1/128 of the machine's, at least 128MiB.",
    )
    root_path: str | None = setting(
        None, "A prefix such as /llm that a proxy leaves on paths. Routes answer without it too."
    )
    disable_log_requests: bool = setting(False, "Log no line for each request.")
    disable_log_stats: bool = setting(False, "Log no throughput line.")
    memory_budget: str | int | None = setting(
        None,
        "Most memory for the weights and KV caches of all loaded models, such as 12GiB. "
        "Default: with several models or none, 85% of what is free at start.",
    )
    swap_timeout: float = setting(
        300.0, "Seconds that a model waits for a busy one to give up its memory."
    )
    return_tokens_as_token_ids: bool = setting(
        False, "Write the tokens in logprobs as token_id:123, unless a request says otherwise."
    )
    generate_dialect: Literal["tgi", "ipex"] = setting(
        "tgi", "Whose reply a /generate body gets if it could be TGI's or IPEX-LLM's."
    )
    vllm_stream_separator: Literal["nul", "newline"] = setting(
        "nul", "What ends each piece of a stream from vLLM's old /generate."
    )

    @property
    def memory_budget_bytes(self) -> int | None:
        return size_bytes(self, "memory_budget")

    @property
    def max_request_bytes(self) -> int:
        default = min(max(_default_request_bytes(), 256 * 2**20), 2 * 2**30)
        return size_bytes(self, "max_request_memory") or default

    @property
    def request_pool_bytes(self) -> int:
        return size_bytes(self, "request_memory_pool") or max(_default_request_bytes(), 128 * 2**20)

    def __post_init__(self) -> None:
        check_choices(self)
        check_seconds(self, "swap_timeout")
        if (most := self.max_concurrent_requests) is not None and most < 1:
            raise LoadError(f"--max-concurrent-requests must be at least 1, not {most}.")
        for name in ("max_request_memory", "request_memory_pool"):
            if (num_bytes := size_bytes(self, name)) is not None and num_bytes < 2**20:
                raise LoadError(f"{flag(name)} must be at least 1MiB, not {getattr(self, name)!r}.")
        for path in self.allowed_lora_paths:
            is_on_hub = re.fullmatch(rf"{HUB_SCHEME}[\w.-]+(/[\w.-]+)?", path)
            if not (is_on_hub or os.path.isdir(os.path.expanduser(path))):  # noqa: PTH111, PTH112
                raise LoadError(
                    f"--allowed-lora-paths takes a folder that exists, {HUB_SCHEME}OWNER or "
                    f"{HUB_SCHEME}OWNER/NAME, not {path!r}."
                )
        if self.root_path and not self.root_path.startswith("/"):
            raise LoadError(f"--root-path starts with a slash, unlike {self.root_path!r}.")
        _ = self.memory_budget_bytes


def _default_request_bytes() -> int:
    return total_memory_bytes() // 128
