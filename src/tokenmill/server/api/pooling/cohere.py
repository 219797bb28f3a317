"""Cohere's /v1/embed and /v2/embed. Its /rerank is the one that vLLM has too."""

import secrets
from collections.abc import Callable
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from tokenmill.core.pooling import PoolingRequest
from tokenmill.server.api.failures import renaming
from tokenmill.server.api.http import find_model
from tokenmill.server.api.pooling.rerank import echoed
from tokenmill.server.api.pooling.run import encode_values, pool, respond
from tokenmill.server.api.wire import Json, Unsupported, WireList, WireModel

# Cohere's int8 and uint8 need each dimension's range, which a checkpoint does not give.
EmbeddingType = Literal["float", "base64", "binary", "ubinary"]

_WRITERS: dict[EmbeddingType, Callable[[NDArray[np.float32]], object]] = {
    "float": lambda row: encode_values(row, "float"),
    "base64": lambda row: encode_values(row, "base64"),
    "binary": lambda row: (np.packbits(row > 0).astype(int) - 128).tolist(),
    "ubinary": lambda row: np.packbits(row > 0).tolist(),
}
_PROMPT_NAMES = {"search_query": "query", "search_document": "document"}
_SENT_AS = {"input": "texts", "dimensions": "output_dimension"}


class CohereEmbedBody(WireModel):
    model: str | None = None
    texts: WireList[str] = Field(min_length=1)
    input_type: (
        Literal["search_query", "search_document", "classification", "clustering"] | None
    ) = None
    embedding_types: WireList[EmbeddingType] | None = None
    output_dimension: int | None = None
    truncate: Literal["NONE", "START", "END"] = "END"
    max_tokens: int | None = None
    priority: int = Field(0, ge=-(2**63), lt=2**63)
    images: Unsupported = None
    inputs: Unsupported = None


async def embed_v1(body: CohereEmbedBody, http: HttpRequest) -> Response:
    return await _embed(body, http, is_by_type=bool(body.embedding_types))


async def embed_v2(body: CohereEmbedBody, http: HttpRequest) -> Response:
    return await _embed(body, http, is_by_type=True)


async def _embed(body: CohereEmbedBody, http: HttpRequest, is_by_type: bool) -> Response:
    model = await find_model(http, body.model, "embed")
    request = PoolingRequest(
        inputs=body.texts,
        prompt_name=_PROMPT_NAMES.get(body.input_type or ""),
        truncate=body.truncate != "NONE",
        truncation_side="left" if body.truncate == "START" else "right",
        max_tokens=body.max_tokens,
        dimensions=body.output_dimension,
        priority=body.priority,
    )
    with renaming(_SENT_AS):
        result = await pool(model, request)

    def render() -> Json:
        kinds = body.embedding_types or ["float"]
        by_type = {k: list(map(write, result.rows)) for k, write in _WRITERS.items() if k in kinds}
        return {
            "id": f"embd-{secrets.token_hex(16)}",
            "response_type": "embeddings_by_type" if is_by_type else "embeddings_floats",
            "embeddings": by_type if is_by_type else by_type["float"],
            "texts": [echoed(text, "texts") for text in body.texts],
            "meta": {"billed_units": {"input_tokens": result.num_tokens}},
        }

    return await respond(result, render)
