"""Creating, retrieving and deleting responses."""

from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from pydantic_core import from_json, to_json
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from tokenmill.core.budget import charge
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.events import Event, Finished
from tokenmill.core.request import Request
from tokenmill.pipeline.input.message_dicts import Node
from tokenmill.server.api.failures import Failure
from tokenmill.server.api.http import EventStream, WholeResponse, find_model, typed_sse_frame
from tokenmill.server.api.openai.responses.body import ResponseBody
from tokenmill.server.api.openai.responses.builder import ResponseBuilder
from tokenmill.server.api.openai.responses.output import response_id_of
from tokenmill.server.api.openai.responses.store import Record, ResponseStore
from tokenmill.server.api.openai.responses.tools import ResponseTools
from tokenmill.server.api.openai.unsupported import unsupported
from tokenmill.server.api.wire import Json

_PARSED_BYTES_PER_BYTE = 12


async def create_response(body: ResponseBody, http: HttpRequest) -> Response:
    model, store = await find_model(http, body.model), _store_of(http)
    tools = ResponseTools()
    history: list[Json] = []  # the earlier items and the input

    def to_requests() -> list[Request]:
        nonlocal tools, history  # made anew, since a budget can make this run twice
        previous_id = body.previous_response_id
        earlier = [] if previous_id is None else _conversation(store, previous_id)
        items = _resolve_references(store, body.items)
        tools, history = ResponseTools(), [*earlier, *items]
        return [body.to_request(earlier, items, tools)]

    generation = await body.prepare(model, to_requests)
    builder = ResponseBuilder(model.name, body.settings(), body.logprob_writer(http), tools)

    def add(event: Event) -> list[Json]:
        """Stores the response before its client can hear that it has ended."""
        built = builder.add(event)
        if isinstance(event, Finished) and body.store:
            items = [*history, *builder.response["output"]]
            store.add(builder.response["id"], Record(to_json(builder.response), to_json(items)))
        return built

    def whole(events: list[Event]) -> Json:
        for event in events:
            add(event)
        return builder.response

    async def frames(events: AsyncIterator[Event]) -> AsyncGenerator[bytes, None]:
        async for event in events:
            if built := add(event):
                yield b"".join(map(typed_sse_frame, built))

    def error_frames(failure: Failure) -> bytes:
        return b"".join(map(typed_sse_frame, builder.fail(failure)))

    def keep_alive() -> bytes:
        return b"".join(map(typed_sse_frame, builder.report_progress()))

    if body.stream:
        return EventStream(
            generation, frames, error_frames, keep_alive=keep_alive, keeps_tokens=True
        )
    return WholeResponse(generation, whole)


async def retrieve_response(http: HttpRequest) -> Response:
    response_id = http.path_params["id"]
    if http.query_params.get("stream", "false") != "false":
        raise unsupported("stream")
    if not (record := _store_of(http).get(response_id)):
        raise HTTPException(404, _not_stored(response_id))
    return Response(record.response, media_type="application/json")


async def delete_response(http: HttpRequest) -> Json:
    response_id = http.path_params["id"]
    if not _store_of(http).remove(response_id):
        raise HTTPException(404, _not_stored(response_id))
    return {"id": response_id, "object": "response", "deleted": True}


def _store_of(http: HttpRequest) -> ResponseStore:
    """Call it on the event loop, so that an app gets only one."""
    if not hasattr(http.app.state, "responses"):
        http.app.state.responses = ResponseStore()
    store: ResponseStore = http.app.state.responses
    return store


def _conversation(store: ResponseStore, response_id: str) -> list[Json]:
    if not (record := store.get(response_id)):
        raise InvalidRequestError(
            f"{_not_stored(response_id)} Send the whole conversation as input.",
            "previous_response_id",
            "previous_response_not_found",
        )
    return list(_parse_stored(record.items, "previous_response_id"))


def _resolve_references(store: ResponseStore, items: list[Json]) -> list[Json]:
    """Each stored item can be used once, so the result is no larger than the store."""
    outputs: dict[str, dict[str, Json]] = {}  # by the response's id, then the item's

    def resolve(item_id: str) -> Json:
        if (response_id := response_id_of(item_id)) not in outputs:
            record = store.get(response_id)
            output = _parse_stored(record.response, "input")["output"] if record else []
            outputs[response_id] = {item["id"]: item for item in output}
        if item_id not in outputs[response_id]:
            raise InvalidRequestError(
                f"The item {item_id!r:.80} is not stored, or is referred to twice. Send the item "
                "itself, as clients do when store is false.",
                "input",
            )
        return outputs[response_id].pop(item_id)

    return [
        resolve(node["id"].text()) if _is_reference(node.value) else node.value
        for node in Node(items, "input").items()
    ]


def _parse_stored(content: bytes, field: str) -> Any:
    charge(_PARSED_BYTES_PER_BYTE * len(content), "the stored conversation", field)
    return from_json(content)


def _is_reference(item: Json) -> bool:
    kind = item.get("type")
    return kind == "item_reference" or (kind is None and "id" in item and "role" not in item)


def _not_stored(response_id: str) -> str:
    return (
        f"The response {response_id!r:.80} is not stored. Only recent ones are, in memory, and "
        "none that had store set to false."
    )
