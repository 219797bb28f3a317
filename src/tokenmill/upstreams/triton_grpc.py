"""Triton's gRPC streams."""

import contextlib
import math
from collections.abc import AsyncGenerator, Iterator
from typing import Any

from tokenmill.core.errors import UpstreamError
from tokenmill.upstreams.address import Address
from tokenmill.upstreams.kserve import protobuf
from tokenmill.upstreams.kserve.protobuf import grpc, json_format, messages, stubs
from tokenmill.upstreams.kserve.tensors import Tensor, wire_type
from tokenmill.upstreams.layout import Message
from tokenmill.upstreams.transport import MAX_MESSAGE_BYTES

_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_reconnect_backoff_ms", 1000),  # or a server that is back waits for minutes
    ("grpc.enable_http_proxy", 0),
]


class GrpcTransport:
    """Each request has a stream of its own, since cancelling one ends the whole stream."""

    name = "gRPC"

    def __init__(self, address: Address, model: str, version: str) -> None:
        if address.uses_tls:
            credentials = grpc.ssl_channel_credentials()
            self._channel = grpc.aio.secure_channel(address.host, credentials, _OPTIONS)
        else:
            self._channel = grpc.aio.insecure_channel(address.host, _OPTIONS)
        self._stub = stubs.GRPCInferenceServiceStub(self._channel)
        self._metadata = tuple(address.headers.items())
        self._model = model
        self._version = version
        self._inputs: dict[str, Message] = {}
        self._batch_shape: list[int] = []

    async def read_config(self, model: str, version: str) -> Message:
        request = messages.ModelConfigRequest(name=model, version=version)
        with _translating_errors():
            reply = await self._stub.ModelConfig(request, metadata=self._metadata)
        config: Message = json_format.MessageToDict(reply.config, preserving_proto_field_name=True)
        if model == self._model:  # whose requests must have the shapes and types that it gives
            self._inputs = {entry["name"]: entry for entry in config.get("input", ())}
            self._batch_shape = [1] if config.get("max_batch_size") else []
        return config

    async def stream(self, request: Message) -> AsyncGenerator[Message, None]:
        call = self._stub.ModelStreamInfer(iter([self._encode(request)]), metadata=self._metadata)
        is_final = False
        try:
            with _translating_errors():
                while (message := await call.read()) is not grpc.aio.EOF:
                    if message.error_message:
                        raise UpstreamError(message.error_message)
                    reply = message.infer_response
                    values = protobuf.read_parameters(reply)
                    is_final |= values.pop(protobuf.FINAL_FLAG, False)
                    raws = reply.raw_output_contents
                    tensors = protobuf.read_tensors(reply.outputs, raws, errors="replace")
                    yield values | {tensor.name: tensor.values for tensor in tensors}
        finally:
            call.cancel()
        if not is_final:
            raise UpstreamError("it ended the stream before the reply")

    async def close(self) -> None:
        await self._channel.close()

    def _encode(self, values: Message) -> Any:
        request = messages.ModelInferRequest(model_name=self._model, model_version=self._version)
        parameters = {name: value for name, value in values.items() if name not in self._inputs}
        protobuf.write_parameters(request, parameters | {protobuf.EMPTY_FINAL_FLAG: True})
        tensors = [self._tensor(name, values[name]) for name in values if name in self._inputs]
        protobuf.write_tensors(request.inputs, request.raw_input_contents, tensors)
        return request

    def _tensor(self, name: str, value: Any) -> Tensor:
        values = value if isinstance(value, list) else [value]
        shape = [abs(int(size)) for size in self._inputs[name]["dims"]]
        shape[-1] = len(values) // math.prod(shape[:-1])
        datatype = wire_type(self._inputs[name]["data_type"])
        return Tensor(name, datatype, self._batch_shape + shape, values)


@contextlib.contextmanager
def _translating_errors() -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        raise UpstreamError(f"{error.code().name}: {error.details()}") from None
