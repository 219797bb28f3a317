"""The routes of text-embeddings-inference. They name no model, so the first that can do answers."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, Literal

from pydantic import Field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from tokenmill.core.budget import charge
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.pooling import WRONG_TASK, Pair, PoolingRequest, PoolingResult, pair_up
from tokenmill.core.request import TokenIds
from tokenmill.core.workers import NUM_THREADS
from tokenmill.pipeline.pipeline import Pipeline
from tokenmill.server.api.dialect import Dialect, Endpoint
from tokenmill.server.api.failures import Failure, renaming
from tokenmill.server.api.http import catalog_of, find_model, json_response, server_config
from tokenmill.server.api.pooling.rerank import best_first, echoed
from tokenmill.server.api.pooling.run import pool, respond
from tokenmill.server.api.wire import Json, WireList, WireModel

_EMPTY = "empty_input"
_POOLING_NAMES = {"first": "cls", "last": "last_token"}
_LISTED_LABEL_BYTES = 300
_NO_LIMIT = 2**31 - 1
# A status and an `error_type`, by the failure's code, or else by its status.
_ERRORS: dict[str | int | None, tuple[int, str]] = {
    _EMPTY: (400, "Empty"),
    WRONG_TASK: (424, "Backend"),
    400: (413, "Validation"),
    429: (429, "Overloaded"),
    500: (424, "Backend"),
    503: (503, "Unhealthy"),
}


class TeiFields(WireModel):
    model: str | None = None  # ours, for a server with several
    truncate: bool = True
    truncation_direction: Literal["Left", "Right", "left", "right"] = "right"

    def request(self, inputs: Sequence[str | Pair | TokenIds], **options: Any) -> PoolingRequest:
        if not inputs:
            raise InvalidRequestError("There are no inputs. Send at least one.", "inputs", _EMPTY)
        is_left = self.truncation_direction.lower() == "left"
        side: Literal["left", "right"] = "left" if is_left else "right"
        return PoolingRequest(
            inputs=inputs, truncate=self.truncate, truncation_side=side, **options
        )


class EmbedFields(TeiFields):
    prompt_name: str | None = None
    normalize: bool = True
    dimensions: int | None = None
    encoding_format: Literal["float"] = "float"


class EmbedBody(EmbedFields):
    inputs: str | WireList[str]


class Sentences(WireModel):
    source_sentence: str
    sentences: WireList[str]


class PipelineParameters(WireModel):
    function_to_apply: Literal["none"] | None = None
    top_k: int | None = Field(default=None, ge=1)


class PipelineBody(EmbedFields):
    inputs: str | WireList[str] | Sentences
    parameters: PipelineParameters = Field(default_factory=PipelineParameters)


class ScoreFields(TeiFields):
    raw_scores: bool = False

    def request(self, inputs: Sequence[str | Pair | TokenIds], **options: Any) -> PoolingRequest:
        return super().request(inputs, activation="none" if self.raw_scores else "probability")


class TeiRerankBody(ScoreFields):
    query: str
    texts: WireList[str]
    return_text: bool = False


class PredictBody(ScoreFields):
    inputs: str | WireList[str] | WireList[WireList[str]]


async def embed(body: EmbedBody, http: HttpRequest) -> Response:
    model = await find_model(http, body.model, "embed")
    return await _embed(model, body, [body.inputs] if isinstance(body.inputs, str) else body.inputs)


async def rerank(body: TeiRerankBody, http: HttpRequest) -> Response:
    model = await find_model(http, body.model, "rerank")
    result = await pool(model, body.request(pair_up([body.query], body.texts)))

    def render() -> list[Json]:
        return [
            {"index": index, "score": float(result.rows[index, 0])}
            | ({"text": echoed(body.texts[index], "texts")} if body.return_text else {})
            for index in best_first(result.rows[:, 0])
        ]

    return await respond(result, render)


async def predict(body: PredictBody, http: HttpRequest) -> Response:
    """`[a, b]` is one pair. A batch is a list of lists."""
    model, given = await find_model(http, body.model, "classify"), body.inputs
    is_batch = not isinstance(given, str) and all(isinstance(each, list) for each in given)
    batch: Sequence[Any] = given if is_batch else [[given] if isinstance(given, str) else given]
    if any(len(texts) not in (1, 2) for texts in batch):
        raise InvalidRequestError(
            "An input is one text or a pair. Send a batch as [[text], [text], ...].", "inputs"
        )
    with renaming({"input": "inputs"}):
        result = await pool(model, body.request([Pair(*t) if t[1:] else t[0] for t in batch]))

    def render() -> object:
        lists = _list_labels(model, result)
        return lists if is_batch else lists[0]

    return await respond(result, render)


async def similarity(body: PipelineBody, http: HttpRequest) -> Response:
    if not isinstance(given := body.inputs, Sentences):
        raise InvalidRequestError("inputs needs a source_sentence and sentences.", "inputs")
    model = await find_model(http, body.model, "rerank")
    result = await pool(model, body.request(pair_up([given.source_sentence], given.sentences)))
    return await respond(result, result.rows[:, 0].tolist)


async def run_as_pipeline(body: PipelineBody, http: HttpRequest) -> Response:
    """Where `InferenceClient` posts, if it is given the server's address alone."""
    if isinstance(body.inputs, Sentences):
        return await similarity(body, http)
    texts = [body.inputs] if isinstance(body.inputs, str) else body.inputs
    if "embed" in (model := await find_model(http, body.model, None)).tasks:
        return await _embed(model, body, texts)
    model, given = await find_model(http, body.model, "classify"), body.parameters
    activation = "none" if given.function_to_apply == "none" else "probability"
    result = await pool(model, body.request(texts, activation=activation))
    return await respond(
        result, lambda: [own[: given.top_k] for own in _list_labels(model, result)]
    )


async def _embed(model: Pipeline, body: EmbedFields, texts: Sequence[str]) -> Response:
    request = body.request(
        texts, prompt_name=body.prompt_name, normalize=body.normalize, dimensions=body.dimensions
    )
    result = await pool(model, request)
    return await respond(result, result.rows.tolist)


def _list_labels(model: Pipeline, result: PoolingResult) -> list[list[Json]]:
    charge(_LISTED_LABEL_BYTES * result.rows.size, "the labels in the reply", "inputs")
    return [
        [{"score": float(row[id]), "label": model.labels[id]} for id in best_first(row)]
        for row in result.rows
    ]


def _is_for_pooling(http: HttpRequest, fields: Json) -> bool:
    """Otherwise it is TGI's, whose bodies look the same."""
    return "inputs" in fields and "chat" not in (catalog_of(http).default_tasks or ["chat"])


def describe_model(model: Pipeline, http: HttpRequest) -> Json:
    """For /info, which is TGI's for a model that generates."""
    assert model.pooler
    labels = model.labels
    kind: Json = {
        "reranker" if "rerank" in model.tasks else "classifier": {
            "id2label": dict(enumerate(labels)),
            "label2id": {label: id for id, label in enumerate(labels)},
        }
    }
    if not labels:
        mode = model.pooler.model.pooling[0]
        kind = {"embedding": {"pooling": _POOLING_NAMES.get(mode, mode)}}
    return {
        "model_id": model.name,
        "model_sha": model.commit,
        "model_dtype": model.pooler.weight_format,
        "model_type": kind,
        "max_concurrent_requests": server_config(http).max_concurrent_requests or _NO_LIMIT,
        "max_input_length": model.source.max_model_len,
        "max_batch_tokens": _NO_LIMIT,
        "max_batch_requests": None,
        "max_client_batch_size": _NO_LIMIT,
        "auto_truncate": True,
        "tokenization_workers": NUM_THREADS,
        "version": version("tokenmill"),
        "sha": None,
        "docker_label": None,
    }


def _error_response(failure: Failure) -> Response:
    usual = _ERRORS.get(failure.status, (failure.status, "Validation"))
    status, kind = _ERRORS.get(failure.code, usual)
    return json_response({"error": failure.message, "error_type": kind}, status)


DIALECT = Dialect(
    name="TEI",
    endpoints=[
        Endpoint("POST", "/embed", embed, EmbedBody),
        Endpoint("POST", "/predict", predict, PredictBody),
        Endpoint("POST", "/similarity", similarity, PipelineBody),
        Endpoint("POST", "/", run_as_pipeline, PipelineBody, when=_is_for_pooling),
        Endpoint("POST", "/rerank", rerank, TeiRerankBody, when=lambda _, body: "texts" in body),
    ],
    error_response=_error_response,
)
