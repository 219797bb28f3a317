"""vLLM's /score, and /rerank as Cohere's and Jina's clients call it."""

import secrets
from typing import ClassVar

import numpy as np
from pydantic import AliasChoices, Field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from tokenmill.core.budget import charge
from tokenmill.core.pooling import pair_up
from tokenmill.server.api.failures import renaming
from tokenmill.server.api.http import find_model
from tokenmill.server.api.pooling.openai import PoolingFields, list_reply
from tokenmill.server.api.pooling.run import pool, respond
from tokenmill.server.api.wire import Json, Unsupported, WireList, WireModel

_ECHO_BYTES_PER_CHARACTER = 6  # as JSON escapes it


class PairFields(PoolingFields):
    """0 is no limit."""

    max_tokens_per_query: int = Field(0, ge=0, lt=2**31)
    max_tokens_per_doc: int = Field(0, ge=0, lt=2**31)

    @property
    def max_pair_tokens(self) -> tuple[int | None, int | None]:
        return self.max_tokens_per_query or None, self.max_tokens_per_doc or None


class ScoreBody(PairFields):
    queries: str | WireList[str] = Field(
        validation_alias=AliasChoices("queries", "text_1", "data_1")
    )
    documents: str | WireList[str] = Field(
        validation_alias=AliasChoices("documents", "text_2", "data_2", "items")
    )


class Document(WireModel):
    reads_extra_fields: ClassVar = True  # they are the client's own, such as an id

    text: str


class RerankBody(PairFields):
    ignored_fields: ClassVar = frozenset({"max_chunks_per_doc"})

    query: str
    documents: WireList[str | Document]
    top_n: int = Field(0, ge=0)  # 0 is all
    return_documents: bool = True
    rank_fields: Unsupported = None


async def score(body: ScoreBody, http: HttpRequest) -> Response:
    model = await find_model(http, body.model, "rerank")
    pairs = pair_up(*([x] if isinstance(x, str) else x for x in (body.queries, body.documents)))
    with renaming({**body.sent_as, "input": "documents"}):
        result = await pool(model, body.request(pairs, max_pair_tokens=body.max_pair_tokens))

    def render() -> Json:
        scores = enumerate(result.rows[:, 0].tolist())
        data = [{"index": index, "object": "score", "score": value} for index, value in scores]
        return list_reply("score", model, result, data)

    return await respond(result, render)


async def rerank(body: RerankBody, http: HttpRequest) -> Response:
    """As Cohere and Jina do, it cuts long documents, and gives scores from 0 to 1."""
    model = await find_model(http, body.model, "rerank")
    texts = [each if isinstance(each, str) else each.text for each in body.documents]
    request = body.request(
        pair_up([body.query], texts),
        truncate=True,
        activation="probability",
        max_pair_tokens=body.max_pair_tokens,
    )
    with renaming({**body.sent_as, "input": "documents"}):
        result = await pool(model, request)

    def render() -> Json:
        scores, results = result.rows[:, 0], []
        for index in best_first(scores)[: body.top_n or None]:
            document = {"document": {"text": echoed(texts[index])}} if body.return_documents else {}
            results.append({"index": index, "relevance_score": float(scores[index]), **document})
        return {
            "id": f"rerank-{secrets.token_hex(16)}",
            "model": model.name,
            "results": results,
            "usage": {"prompt_tokens": result.num_tokens, "total_tokens": result.num_tokens},
            "meta": {"tokens": {"input_tokens": result.num_tokens}},
        }

    return await respond(result, render)


def best_first(scores: np.ndarray) -> list[int]:
    """Equal scores keep their order."""
    return [int(index) for index in np.argsort(-scores, kind="stable")]


def echoed(text: str, field: str = "documents") -> str:
    charge(_ECHO_BYTES_PER_CHARACTER * len(text), f"the {field} in the reply", field)
    return text
