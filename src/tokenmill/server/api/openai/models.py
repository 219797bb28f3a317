"""GET /v1/models."""

from starlette.requests import Request as HttpRequest

from tokenmill.server.api.catalog import ModelInfo
from tokenmill.server.api.http import catalog_of
from tokenmill.server.api.wire import Json

_INPUT_MODALITIES = {True: ["text", "image"], False: ["text"], None: None}


async def list_models(http: HttpRequest) -> Json:
    return {
        "object": "list",
        "data": [_model_object(info) for info in await catalog_of(http).list_models()],
    }


async def retrieve_model(http: HttpRequest) -> Json:
    return _model_object(await catalog_of(http).describe(http.path_params["name"]))


def _model_object(info: ModelInfo) -> Json:
    return {
        "id": info.name,
        "object": "model",
        "created": info.created_at,
        "owned_by": "tokenmill",
        "root": info.origin,
        "parent": info.parent,
        "revision": info.commit,
        "max_model_len": info.max_model_len,
        "input_modalities": _INPUT_MODALITIES[info.reads_images],
        "tasks": info.tasks,
        "aliases": info.aliases,
        "loaded": info.is_loaded,
    }
