"""Finds out how a Triton server is reached, and how its model is laid out."""

import contextlib
import re
from collections.abc import AsyncGenerator, Mapping
from typing import Protocol
from urllib.parse import quote, unquote

from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import LoadError, UpstreamError
from tokenmill.upstreams.address import Address
from tokenmill.upstreams.http import HttpTransport, NoAnswerError
from tokenmill.upstreams.layout import Call, Message
from tokenmill.upstreams.transport import Connection, Transport
from tokenmill.upstreams.triton_layouts import TritonModel, recognise

_FALSE = ("false", "f", "no", "n", "0")  # as TensorRT-LLM's preprocessing reads its parameters


class _TritonTransport(Transport, Protocol):
    async def read_config(self, model: str, version: str) -> Message: ...


class _TritonHttp(HttpTransport):
    def __init__(self, address: Address, model: str, version: str) -> None:
        self._root = address.http_root
        super().__init__(f"{self._url(model, version)}/generate_stream", address.headers)

    async def read_config(self, model: str, version: str) -> Message:
        return await self.get(f"{self._url(model, version)}/config")

    def _url(self, model: str, version: str) -> str:
        suffix = f"/versions/{version}" if version else ""
        return f"{self._root}/v2/models/{quote(model, safe='')}{suffix}"


class _Renaming:
    """Puts the model's own names on requests, and a layout's on replies, whose values are lists."""

    def __init__(self, transport: Transport, their_names: Mapping[str, str]) -> None:
        self.name = transport.name
        self._transport = transport
        self._theirs = their_names
        self._ours = {theirs: ours for ours, theirs in their_names.items()}

    def our_name(self, name: str) -> str:
        return self._ours.get(name, name)

    async def stream(self, request: Message) -> AsyncGenerator[Message, None]:
        renamed = {self._theirs.get(name, name): value for name, value in request.items()}
        async with contextlib.aclosing(self._transport.stream(renamed)) as replies:
            async for reply in replies:
                yield {
                    self.our_name(name): value if isinstance(value, list) else [value]
                    for name, value in reply.items()
                }

    async def close(self) -> None:
        await self._transport.close()


async def connect_triton(
    address: Address, config: ModelConfig, cleanup: contextlib.AsyncExitStack
) -> Connection:
    their_names = _parse_names(config.upstream_tensors or "")
    name, _, version = unquote(address.path[1:]).partition("/versions/")
    transport, settings = await _reach(address, name, version, cleanup)
    renaming = _Renaming(transport, their_names)
    inputs, outputs = (
        [entry["name"] for entry in settings.get(side, ())] for side in ("input", "output")
    )
    listing = f"Its inputs are {inputs}, and its outputs {outputs}."
    if inputs and (missing := set(their_names.values()).difference(inputs, outputs)):
        raise LoadError(f"--upstream-tensors names {min(missing)}, which {name} lacks. {listing}")
    model = TritonModel(
        frozenset(map(renaming.our_name, inputs)),
        frozenset(map(renaming.our_name, outputs)),
        is_decoupled=settings.get("model_transaction_policy", {}).get("decoupled", False),
        adds_bos=await _adds_bos(transport, settings),
    )
    kind = config.upstream_layout or recognise(model)
    if kind is None:
        raise LoadError(
            f"The layout of {name} is not known. {listing} Use --upstream-tensors to say which "
            "are text_input, text_output, and max_tokens or sampling_parameters."
        )
    layout = kind(model)
    sent = layout.encode(Call([0] if layout.takes_ids else "a", {"max_tokens": 1}, {}))
    for entry in settings.get("input", ()):
        if not entry.get("optional") and renaming.our_name(entry["name"]) not in sent:
            raise LoadError(
                f"{name} needs the input {entry['name']}, which the {layout.name} layout does not "
                "always send. Make it optional, or replace the layout from Python."
            )
    return Connection(renaming, layout, name)


async def _reach(
    address: Address, model: str, version: str, cleanup: contextlib.AsyncExitStack
) -> tuple[_TritonTransport, Message]:
    """A port speaks one protocol or the other. Returns the model's config too."""
    async with contextlib.AsyncExitStack() as attempt:
        transport: _TritonTransport = _TritonHttp(address, model, version)
        attempt.push_async_callback(transport.close)
        try:
            settings = await transport.read_config(model, version)
            cleanup.push_async_exit(attempt.pop_all())
            return transport, settings
        except NoAnswerError as error:
            no_http = f"over HTTP, {error}; over gRPC,"
    try:
        from tokenmill.upstreams.triton_grpc import GrpcTransport

        transport = GrpcTransport(address, model, version)
        cleanup.push_async_callback(transport.close)
        return transport, await transport.read_config(model, version)
    except (LoadError, UpstreamError) as error:
        raise UpstreamError(f"{no_http} {error}") from None


async def _adds_bos(transport: _TritonTransport, settings: Message) -> bool:
    """An ensemble's first step tokenizes, and can be told to add nothing."""
    if steps := settings.get("ensemble_scheduling", {}).get("step"):
        settings = await transport.read_config(steps[0]["model_name"], "")
    parameter = settings.get("parameters", {}).get("add_special_tokens", {})
    return parameter.get("string_value", "").lower() not in _FALSE


def _parse_names(setting: str) -> dict[str, str]:
    pairs = [re.split(r"\s*=\s*", pair.strip()) for pair in setting.split(",") if pair.strip()]
    if not all(len(pair) == 2 and all(pair) for pair in pairs):
        raise LoadError(
            f"--upstream-tensors takes pairs such as text_input=PROMPT,text_output=TEXT, "
            f"not {setting!r}."
        )
    return dict(pairs)
