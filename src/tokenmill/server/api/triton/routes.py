"""The routes under /v2."""

from collections.abc import AsyncGenerator, AsyncIterator, Sequence

from pydantic import Field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.events import Event
from tokenmill.server.api.catalog import ModelInfo
from tokenmill.server.api.dialect import Dialect, Endpoint
from tokenmill.server.api.failures import Failure
from tokenmill.server.api.http import (
    EventStream,
    WholeResponse,
    catalog_of,
    find_model,
    health,
    json_response,
    liveness,
    run_parser,
    sse_frame,
)
from tokenmill.server.api.triton import schema
from tokenmill.server.api.triton.infer import JSON_LENGTH_HEADER, InferBody, read_infer, write_infer
from tokenmill.server.api.triton.queries import Query, read_query, values_of
from tokenmill.server.api.triton.replies import stream_outputs, whole_outputs
from tokenmill.server.api.wire import Json, WireList, WireModel, read_body, stated_length
from tokenmill.upstreams.kserve.tensors import Tensor

_MODEL = "/v2/models/{name:path}"  # with any /versions/N


class GenerateBody(WireModel):
    """At either level, a key is an input if the model has one of its name, or else a parameter."""

    reads_extra_fields = True
    id: str = Field("", max_length=schema.MAX_ID_CHARACTERS)
    text_input: str | WireList[str]
    parameters: Json = Field(default_factory=dict)

    def to_query(self) -> Query:
        # Among the parameters, `max_tokens` is vLLM's. At the top, it is TensorRT-LLM's tensor.
        extras = self.model_extra or {}
        names = schema.INPUTS if "max_tokens" in extras else schema.VLLM_INPUTS
        given = self.parameters | extras | {"text_input": self.text_input}
        values = {name: value for name, value in given.items() if name in names}
        return read_query(values, {k: value for k, value in given.items() if k not in names})


async def model_ready(http: HttpRequest) -> Response:
    return Response(status_code=200 if (await _info_of(http)).is_ready else 503)


async def describe_server(http: HttpRequest) -> Json:
    return schema.server_metadata()


async def list_models(http: HttpRequest) -> list[Json]:
    return list(map(schema.index_entry, await catalog_of(http).list_models()))


async def describe_model(http: HttpRequest) -> Json:
    return schema.model_metadata(await _info_of(http))


async def show_config(http: HttpRequest) -> Json:
    return schema.model_config(await _info_of(http))


async def infer(http: HttpRequest) -> Response:
    model = await find_model(http, _name_of(http))
    if http.headers.get("content-encoding", "identity") != "identity":
        raise InvalidRequestError("Content-Encoding is not supported. Send the body as it is.")
    json_length = http.headers.get(JSON_LENGTH_HEADER)
    content = await read_body(http)

    def parse() -> tuple[InferBody, Query]:
        body, inputs = read_infer(content, json_length)
        outputs = [entry.name for entry in body.outputs]
        return body, read_query(values_of(inputs), body.parameters, outputs)

    body, query = await run_parser(parse, len(content))
    query.refuse_stream("generate_stream")
    envelope = schema.envelope(model, body.id)
    return WholeResponse(
        await query.prepare(model),
        lambda events: write_infer(body, envelope, whole_outputs(query, events)),
    )


async def generate(body: GenerateBody, http: HttpRequest) -> Response:
    model = await find_model(http, _name_of(http))
    query = await run_parser(body.to_query, stated_length(http))
    query.refuse_stream("generate_stream")
    return WholeResponse(
        await query.prepare(model),
        lambda events: schema.envelope(model, body.id) | _unwrap(whole_outputs(query, events)),
    )


async def generate_stream(body: GenerateBody, http: HttpRequest) -> Response:
    model = await find_model(http, _name_of(http))
    query = await run_parser(body.to_query, stated_length(http))

    async def frames(events: AsyncIterator[Event]) -> AsyncGenerator[bytes, None]:
        async for outputs in stream_outputs(query, events):
            yield sse_frame(schema.envelope(model, body.id) | _unwrap(outputs.tensors))

    return EventStream(
        await query.prepare(model), frames, lambda failure: sse_frame({"error": failure.message})
    )


def _name_of(http: HttpRequest) -> str:
    name, _, version = str(http.path_params["name"]).partition("/versions/")
    schema.check_version(version)
    return name


async def _info_of(http: HttpRequest) -> ModelInfo:
    return await catalog_of(http).describe(_name_of(http))


def _unwrap(tensors: Sequence[Tensor]) -> Json:
    return {t.name: t.values[0] if len(t.values) == 1 else t.values for t in tensors}


def _error_response(failure: Failure) -> Response:
    return json_response({"error": failure.message}, failure.status)


DIALECT = Dialect(
    name="Triton",
    endpoints=[
        Endpoint("GET", "/v2", describe_server),
        Endpoint("GET", "/v2/health/live", liveness),
        Endpoint("GET", "/v2/health/ready", health),
        Endpoint("POST", "/v2/repository/index", list_models),
        Endpoint("GET", f"{_MODEL}/ready", model_ready),
        Endpoint("GET", f"{_MODEL}/config", show_config),
        Endpoint("POST", f"{_MODEL}/infer", infer),
        Endpoint("POST", f"{_MODEL}/generate", generate, GenerateBody),
        Endpoint("POST", f"{_MODEL}/generate_stream", generate_stream, GenerateBody),
        Endpoint("GET", _MODEL, describe_model),
    ],
    error_response=_error_response,
    prefixes=("/v2",),
)
