"""vLLM's own routes: its old /generate, those of pooling models, and its status."""

from collections.abc import AsyncGenerator, AsyncIterator
from importlib.metadata import version
from typing import ClassVar

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from tokenmill.core.events import Delta, Event, Finished, fold
from tokenmill.core.request import Request, Text
from tokenmill.server.api import vllm_adapters
from tokenmill.server.api.dialect import Dialect, Endpoint
from tokenmill.server.api.failures import renaming
from tokenmill.server.api.http import (
    EventStream,
    WholeResponse,
    find_model,
    health,
    liveness,
    prepare,
    server_config,
)
from tokenmill.server.api.openai.errors import error_object, error_response
from tokenmill.server.api.openai.sampling import SamplingFields
from tokenmill.server.api.pooling.cohere import CohereEmbedBody, embed_v1, embed_v2
from tokenmill.server.api.pooling.openai import InputBody, PoolingBody, classify, pooling
from tokenmill.server.api.pooling.rerank import RerankBody, ScoreBody, rerank, score
from tokenmill.server.api.wire import Json, charge_repeats, to_json

# By setting: what ends each piece of a stream, and the stream's media type.
_FRAMINGS = {"nul": (b"\0", "application/octet-stream"), "newline": (b"\n", "application/x-ndjson")}


# Of vLLM's SamplingParams: they only shape its own output objects.
OUTPUT_OPTIONS = frozenset(
    {"detokenize", "flat_logprobs", "output_kind", "output_text_buffer_length", "skip_clone"}
)


class VllmBody(SamplingFields):
    ignored_fields: ClassVar = OUTPUT_OPTIONS | {"logprobs"}  # the reply has only texts

    prompt: str
    stream: bool = False

    def to_requests(self) -> list[Request]:
        if self.stream:
            self.refuse_streamed_search()
        params = self.sampling_params()
        charge_repeats(self.prompt, params.n, "prompt")
        return [Request(Text(self.prompt), params, priority=self.priority)]


async def generate(body: VllmBody, http: HttpRequest) -> Response:
    """Each text starts with the prompt, and a stream repeats all the texts as they grow."""
    with renaming(body.sent_as):
        generation = await prepare(await find_model(http, None), body.to_requests)
    if not body.stream:
        return WholeResponse(
            generation, lambda e: {"text": [body.prompt + c.text for c in fold(e)[0].choices]}
        )
    separator, media_type = _FRAMINGS[server_config(http).vllm_stream_separator]

    def frame(content: Json) -> bytes:
        return to_json(content) + separator

    texts = [body.prompt] * body.num_choices

    async def frames(events: AsyncIterator[Event]) -> AsyncGenerator[bytes, None]:
        num_running, num_unsent = len(texts), 0
        async for event in events:
            if isinstance(event, Finished):
                num_running -= 1
            elif isinstance(event, Delta):
                texts[event.choice] += event.text
                num_unsent += 1
            # One frame for each round of the choices, since a frame holds them all.
            if num_unsent and num_unsent >= num_running:
                yield frame({"text": texts})
                num_unsent = 0

    return EventStream(
        generation,
        frames,
        lambda failure: frame({"error": error_object(failure)}),
        media_type,
        keep_alive=lambda: frame({"text": texts}),  # this format has no comments
    )


async def show_version(http: HttpRequest) -> Json:
    return {"version": version("tokenmill")}


def _has_prompt(http: HttpRequest, fields: Json) -> bool:
    return "prompt" in fields


DIALECT = Dialect(
    name="vLLM",
    endpoints=[
        Endpoint("POST", "/", generate, VllmBody, when=_has_prompt),
        Endpoint("POST", "/generate", generate, VllmBody, when=_has_prompt),
        Endpoint("POST", "/classify", classify, InputBody),
        Endpoint("POST", "/pooling", pooling, PoolingBody),
        *(Endpoint("POST", f"{v}/score", score, ScoreBody) for v in ("", "/v1")),
        *(Endpoint("POST", f"{v}/rerank", rerank, RerankBody) for v in ("", "/v1", "/v2")),
        Endpoint("POST", "/v1/embed", embed_v1, CohereEmbedBody),
        Endpoint("POST", "/v2/embed", embed_v2, CohereEmbedBody),
        Endpoint("GET", "/health", health),
        Endpoint("GET", "/health/live", liveness),
        Endpoint("GET", "/version", show_version),
        *vllm_adapters.ENDPOINTS,
    ],
    error_response=error_response,
)
