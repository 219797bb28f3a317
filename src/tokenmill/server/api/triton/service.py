"""The gRPC service. Importing this takes the `triton` extra."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager
from typing import Any

from starlette.exceptions import HTTPException

from tokenmill.core.budget import RequestBudget, charge
from tokenmill.core.errors import InvalidRequestError, TokenmillError, UnknownModelError
from tokenmill.server.api.catalog import Catalog, ModelInfo
from tokenmill.server.api.failures import Failure, describe, drop_tracebacks
from tokenmill.server.api.http import run_parser
from tokenmill.server.api.triton import schema
from tokenmill.server.api.triton.queries import Query, charge_tensor, read_query, values_of
from tokenmill.server.api.triton.replies import stream_outputs
from tokenmill.upstreams.kserve import protobuf
from tokenmill.upstreams.kserve.protobuf import grpc, messages, stubs
from tokenmill.upstreams.kserve.tensors import MAX_TENSORS

logger = logging.getLogger(__name__)

_MAX_OPEN_REQUESTS = 1024  # on one stream; it is not read further until one has ended
_MAX_WAITING_BYTES = 2**17  # about what an HTTP connection buffers
_ENTRY_BYTES = 200  # of a list or a map in a message, once it is read into Python
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    404: grpc.StatusCode.NOT_FOUND,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    502: grpc.StatusCode.UNAVAILABLE,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}

Admit = Callable[[str, Any], AbstractContextManager[RequestBudget]]
_Method = Callable[..., Awaitable[Any]]


def _unary(method: _Method) -> _Method:
    """The method takes only the request, and its errors become statuses."""

    @functools.wraps(method)
    async def answer(service: "InferenceService", request: Any, context: Any) -> Any:
        try:
            return await method(service, request)
        except Exception as error:
            return await _abort(context, error)

    return answer


async def _abort(context: Any, error: Exception) -> None:
    failure = _describe(error)
    await context.abort(_CODES.get(failure.status, grpc.StatusCode.INTERNAL), failure.message)


class InferenceService(stubs.GRPCInferenceServiceServicer):  # type: ignore[misc]
    """`admit` surrounds each request to a model, and takes the method's name and its context."""

    def __init__(self, models: Catalog, admit: Admit) -> None:
        self._models = models
        self._admit = admit

    @_unary
    async def ServerLive(self, request: Any) -> Any:
        return messages.ServerLiveResponse(live=self._models.is_alive)

    @_unary
    async def ServerReady(self, request: Any) -> Any:
        return messages.ServerReadyResponse(ready=self._models.is_ready)

    @_unary
    async def ModelReady(self, request: Any) -> Any:
        try:
            is_ready = (await self._describe_model(request)).is_ready
        except UnknownModelError:
            is_ready = False
        return messages.ModelReadyResponse(ready=is_ready)

    @_unary
    async def ServerMetadata(self, request: Any) -> Any:
        return messages.ServerMetadataResponse(**schema.server_metadata())

    @_unary
    async def RepositoryIndex(self, request: Any) -> Any:
        models = await self._models.list_models()
        return messages.RepositoryIndexResponse(models=map(schema.index_entry, models))

    @_unary
    async def ModelMetadata(self, request: Any) -> Any:
        model = await self._describe_model(request)
        return messages.ModelMetadataResponse(**schema.model_metadata(model))

    @_unary
    async def ModelConfig(self, request: Any) -> Any:
        model = await self._describe_model(request)
        return messages.ModelConfigResponse(config=schema.model_config(model))

    async def ModelInfer(self, request: Any, context: Any) -> Any:
        try:
            (reply,) = [r async for r in self._replies(request, context)]
        except Exception as error:
            return await _abort(context, error)
        return reply

    async def ModelStreamInfer(self, requests: AsyncIterator[Any], context: Any) -> None:
        """Its requests run side by side. Cancelling the stream cancels them all."""
        stream = _Stream(context)
        async with asyncio.TaskGroup() as group:
            async for request in requests:
                if _is_stop_signal(request):
                    await stream.stop(request)
                else:
                    await stream.start(group, request, self._replies(request, context, stream))

    async def _describe_model(self, request: Any) -> ModelInfo:
        schema.check_version(request.version)
        return await self._models.describe(request.name)

    async def _replies(
        self, request: Any, context: Any, stream: "_Stream | None" = None
    ) -> AsyncGenerator[Any, None]:
        can_stream, num_bytes = stream is not None, request.ByteSize()
        with self._admit("ModelStreamInfer" if can_stream else "ModelInfer", context) as budget:
            # gRPC has read the message already. A stream has only one that waits uncharged.
            await budget.hold_body(num_bytes, can_stream or num_bytes <= _MAX_WAITING_BYTES)
            if stream:
                stream.is_charged.set()
            query, asks_for_empty = await run_parser(lambda: _read(request), num_bytes)
            if not can_stream:
                query.refuse_stream("ModelStreamInfer")
            ends_empty = can_stream and asks_for_empty
            last = _reply_to(request, is_final=True)
            async with (
                self._models.lease(request.model_name) as model,
                contextlib.aclosing(
                    (await query.prepare(model)).async_events(not query.is_streamed)
                ) as events,
            ):
                async for outputs in stream_outputs(query, events):
                    is_final = outputs.is_last and not ends_empty
                    reply = last if is_final else _reply_to(request, is_final=False)
                    protobuf.write_tensors(
                        reply.outputs, reply.raw_output_contents, outputs.tensors
                    )
                    if not is_final:
                        yield reply
        yield last  # only now, so that the client's next request is not over the concurrency limit


def _read(request: Any) -> tuple[Query, bool]:
    """Also whether it asks for a last reply that is empty."""
    schema.check_version(request.model_version)
    if len(request.id) > schema.MAX_ID_CHARACTERS:
        raise InvalidRequestError(f"id takes up to {schema.MAX_ID_CHARACTERS} characters.")
    if max(len(request.inputs), len(request.outputs)) > MAX_TENSORS:
        raise InvalidRequestError(f"A request can name at most {MAX_TENSORS} tensors.")
    charge(_ENTRY_BYTES * len(request.parameters), "its parameters")
    parameters = protobuf.read_parameters(request)
    for index, entry in enumerate(request.inputs):
        raws = request.raw_input_contents[index : index + 1]
        num_bytes = sum(map(len, raws)) or entry.contents.ByteSize()
        charge_tensor(entry.datatype, entry.shape, num_bytes)
        charge(
            _ENTRY_BYTES * (len(entry.shape) + len(entry.contents.bytes_contents)), "its tensors"
        )
    inputs = protobuf.read_tensors(request.inputs, request.raw_input_contents, errors="strict")
    query = read_query(values_of(inputs), parameters, [entry.name for entry in request.outputs])
    return query, bool(parameters.get(protobuf.EMPTY_FINAL_FLAG))


class _Stream:
    """The replies of one call of ModelStreamInfer."""

    def __init__(self, context: Any) -> None:
        self.is_charged = asyncio.Event()  # of the request that was read last
        self._context = context
        self._write_lock = asyncio.Lock()
        self._open_requests = asyncio.Semaphore(_MAX_OPEN_REQUESTS)
        self._request_ids: dict[asyncio.Task[None], str] = {}

    async def start(
        self, group: asyncio.TaskGroup, request: Any, replies: AsyncGenerator[Any, None]
    ) -> None:
        """Returns once the request's memory is charged, so that no more are read before that."""
        await self._open_requests.acquire()
        self.is_charged = is_charged = asyncio.Event()
        task = group.create_task(self._relay(request, replies))
        self._request_ids[task] = request.id
        task.add_done_callback(self._request_ids.pop)
        task.add_done_callback(lambda _: self._open_requests.release())
        task.add_done_callback(lambda _: is_charged.set())
        await is_charged.wait()

    async def stop(self, signal: Any) -> None:
        """Cancels the request that has the signal's id, between two writes."""
        async with self._write_lock:
            for task, request_id in self._request_ids.items():
                if request_id == signal.id:
                    task.cancel()
        await self._write(infer_response=_reply_to(signal, is_final=True))

    async def _relay(self, request: Any, replies: AsyncGenerator[Any, None]) -> None:
        async with contextlib.aclosing(replies):
            while True:
                try:
                    reply = await anext(replies)
                except StopAsyncIteration:
                    return
                except Exception as error:
                    last = _reply_to(request, is_final=True)
                    await self._write(infer_response=last, error_message=_describe(error).message)
                    return
                await self._write(infer_response=reply)

    async def _write(self, **fields: Any) -> None:
        async with self._write_lock:
            try:
                await self._context.write(messages.ModelStreamInferResponse(**fields))
            except grpc.aio.InternalError:  # the client has gone, and gRPC has yet to say so
                raise asyncio.CancelledError from None


def _reply_to(request: Any, is_final: bool) -> Any:
    reply = messages.ModelInferResponse(
        model_name=request.model_name, model_version=schema.MODEL_VERSION, id=request.id
    )
    protobuf.write_parameters(reply, {protobuf.FINAL_FLAG: is_final})
    return reply


def _is_stop_signal(request: Any) -> bool:
    """TensorRT-LLM's clients send it to the engine inside the ensemble, whatever its name."""
    for index, entry in enumerate(request.inputs[:MAX_TENSORS]):
        if (entry.name, entry.datatype) == ("stop", "BOOL"):
            raws = request.raw_input_contents
            return any(raws[index] if index < len(raws) else entry.contents.bool_contents)
    return False


def _describe(error: Exception) -> Failure:
    if isinstance(error, TokenmillError | HTTPException):
        drop_tracebacks(error)
    else:
        logger.error("A gRPC request failed.", exc_info=error)
    return describe(error)
