"""POST /api/embed, and the older /api/embeddings."""

from pydantic import Field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from tokenmill.core.pooling import PoolingRequest
from tokenmill.server.api.failures import renaming
from tokenmill.server.api.http import json_response
from tokenmill.server.api.ollama.models import lease, load_or_unload
from tokenmill.server.api.ollama.options import ModelBody
from tokenmill.server.api.ollama.rendering import Stopwatch
from tokenmill.server.api.pooling.run import pool, respond
from tokenmill.server.api.wire import Json, WireList


class OllamaEmbedBody(ModelBody):
    input: str | WireList[str] = ""
    truncate: bool = True  # Ollama's clients count on this default
    dimensions: int = Field(0, ge=0)  # 0 keeps them all


class OllamaEmbeddingsBody(ModelBody):
    prompt: str = ""


async def embed(body: OllamaEmbedBody, http: HttpRequest) -> Response:
    if not body.input:
        await load_or_unload(http, body)
        return json_response({"model": body.model, "embeddings": []})
    stopwatch = Stopwatch()
    model = await lease(http, body, stopwatch, "embed")
    request = PoolingRequest(
        inputs=[body.input] if isinstance(body.input, str) else body.input,
        truncate=body.truncate,
        dimensions=body.dimensions or None,
        normalize=True,
    )
    result = await pool(model, request)

    def render() -> Json:
        counts = stopwatch.totals() | {"prompt_eval_count": result.num_tokens}
        return {"model": body.model, "embeddings": result.rows.tolist(), **counts}

    return await respond(result, render)


async def embed_one(body: OllamaEmbeddingsBody, http: HttpRequest) -> Response:
    """Its vector is not normalized, so that it compares with those that Ollama gave."""
    if not body.prompt:
        await load_or_unload(http, body)
        return json_response({"embedding": []})
    model = await lease(http, body, Stopwatch(), "embed")
    with renaming({"input": "prompt"}):
        request = PoolingRequest(inputs=[body.prompt], truncate=True, normalize=False)
        result = await pool(model, request)
    return await respond(result, lambda: {"embedding": result.rows[0].tolist()})
