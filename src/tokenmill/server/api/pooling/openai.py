"""OpenAI's /v1/embeddings, and the routes that vLLM builds on its body: /classify and /pooling."""

import secrets
import time
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.pooling import Pair, PoolingRequest, PoolingResult
from tokenmill.core.request import TokenIds
from tokenmill.pipeline.pipeline import Pipeline
from tokenmill.server.api.failures import renaming
from tokenmill.server.api.http import find_model
from tokenmill.server.api.pooling.run import Encoding, encode_values, pool, respond
from tokenmill.server.api.wire import Json, Unsupported, WireList, WireModel


class PoolingFields(WireModel):
    """vLLM's, and `truncate`, `prompt_name` and `instruction`, which all our routes take."""

    ignored_fields: ClassVar = frozenset({"user", "request_id", "cache_salt"})

    model: str | None = None
    truncate: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "right"
    prompt_name: str | None = None
    instruction: str | None = None
    use_activation: bool | None = None
    priority: int = Field(0, ge=-(2**63), lt=2**63)
    messages: Unsupported = None
    chat_template: Unsupported = None

    sent_as: ClassVar[Mapping[str, str]] = {"max_tokens": "truncate_prompt_tokens"}

    def request(self, inputs: Sequence[str | Pair | TokenIds], **options: Any) -> PoolingRequest:
        """`options` are the route's own, and its defaults for these fields."""
        if self.truncate is not None or self.truncate_prompt_tokens is not None:
            options["truncate"] = self.truncate is not False
        if self.use_activation is False:
            options["activation"] = "none"
        return PoolingRequest(
            inputs=inputs,
            prompt_name=self.prompt_name,
            prompt=self.instruction,
            max_tokens=None if self.truncate_prompt_tokens == -1 else self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            priority=self.priority,
            **options,
        )


class InputBody(PoolingFields):
    input: str | WireList[str] | WireList[int] | WireList[WireList[int]]
    add_special_tokens: bool | None = None

    def to_request(self, **options: Any) -> PoolingRequest:
        if self.input == []:
            raise InvalidRequestError("input is empty. Send at least one text.", "input")
        is_single = isinstance(self.input, str) or isinstance(self.input[0], int)
        given: Sequence[Any] = [self.input] if is_single else self.input
        if not isinstance(given[0], str):
            self._check_ids_are_meant()
            given = list(map(TokenIds, given))
        return self.request(given, add_special_tokens=self.add_special_tokens, **options)

    def _check_ids_are_meant(self) -> None:
        """Another vocabulary's ids can be valid in this one, and nothing would show it."""
        if self.add_special_tokens is None:
            raise InvalidRequestError(
                "input holds token ids, which may be those of OpenAI's vocabulary. Send text. In "
                "LangChain, that is OpenAIEmbeddings(check_embedding_ctx_length=False). If the ids "
                "are this model's own, say so by setting add_special_tokens to true or false.",
                "input",
            )


class EmbeddingsBody(InputBody):
    encoding_format: Encoding = "float"
    dimensions: int | None = None
    normalize: bool | None = None
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "native"

    def to_request(self, **options: Any) -> PoolingRequest:
        normalize = self.use_activation if self.normalize is None else self.normalize
        return super().to_request(dimensions=self.dimensions, normalize=normalize, **options)


class PoolingBody(EmbeddingsBody):
    task: Literal["embed", "classify", "token_embed", "token_classify"] | None = None


async def create_embeddings(body: EmbeddingsBody, http: HttpRequest) -> Response:
    model, encoding = await find_model(http, body.model, "embed"), body.encoding_format
    with renaming(body.sent_as):
        result = await pool(model, body.to_request())

    def render() -> Json:
        data = [
            {"index": index, "object": "embedding", "embedding": encode_values(row, encoding)}
            for index, row in enumerate(result.rows)
        ]
        return list_reply("embd", model, result, data)

    return await respond(result, render, encoding)


async def classify(body: InputBody, http: HttpRequest) -> Response:
    model = await find_model(http, body.model, "classify")
    with renaming(body.sent_as):
        result = await pool(model, body.to_request(activation="probability"))

    def render() -> Json:
        labels = model.labels
        data = [
            {
                "index": i,
                "label": labels[row.argmax()],
                "probs": row.tolist(),
                "num_classes": len(row),
            }
            for i, row in enumerate(result.rows)
        ]
        return list_reply("classify", model, result, data) | {"labels": labels}

    return await respond(result, render)


async def pooling(body: PoolingBody, http: HttpRequest) -> Response:
    """Any model has `token_embed`, its hidden states, unless it labels each token."""
    tasks: Mapping[str | None, Any] = {
        "embed": "embed",
        "classify": "classify",
        "token_classify": "classify",
    }
    model, encoding = await find_model(http, body.model, tasks.get(body.task)), body.encoding_format
    if model.pooler is None:
        model = await find_model(http, body.model, "embed")
    labels_tokens = bool(model.pooler and not model.pooler.model.pooling)
    if body.task and (body.task == "token_classify") != labels_tokens:
        own = "token_classify" if labels_tokens else "classify" if model.labels else "embed"
        raise InvalidRequestError(f"{model.name} cannot do {body.task}. Use {own}.", "task")
    is_per_token = labels_tokens or body.task == "token_embed"
    with renaming(body.sent_as):
        result = await pool(model, body.to_request(is_per_token=is_per_token))

    def render() -> Json:
        parts = np.split(result.rows, result.lengths.cumsum()[:-1]) if is_per_token else result.rows
        data = [
            {"index": index, "object": "pooling", "data": encode_values(part, encoding)}
            for index, part in enumerate(parts)
        ]
        return list_reply("pool", model, result, data)

    return await respond(result, render, encoding)


def list_reply(prefix: str, model: Pipeline, result: PoolingResult, data: list[Json]) -> Json:
    return {
        "id": f"{prefix}-{secrets.token_hex(16)}",
        "object": "list",
        "created": int(time.time()),
        "model": model.name,
        "data": data,
        "usage": {"prompt_tokens": result.num_tokens, "total_tokens": result.num_tokens},
    }
